"""Quantized checkpoints: their settings, their tensors, and the way to the packed form."""
