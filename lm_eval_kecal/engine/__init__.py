"""Runs a transformers decoder on many short sequences without padding or repeated work."""
