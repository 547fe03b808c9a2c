"""Writes a joint edit as a model, or as a LoRA adapter, that loads without this package."""
