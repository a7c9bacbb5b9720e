"""Checking the kernels: compiled for a described GPU, emulated on a CPU, or on a real card."""
