"""Benchmarks of speed and memory. Run each as `python -m scripts.benchmarks.NAME`."""
