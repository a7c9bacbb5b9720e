"""Continuous batching on the host: which tokens each step computes, and in which pages.

Start with `scheduler.py`. Nothing here imports JAX.
"""
