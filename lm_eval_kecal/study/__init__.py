"""A grid of models, editors and settings, run as one job."""
