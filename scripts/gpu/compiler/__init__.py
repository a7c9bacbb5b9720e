"""Compiling for GPUs on a machine that has none."""
