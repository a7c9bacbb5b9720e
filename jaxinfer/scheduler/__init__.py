"""Sequences, pages and the prefix cache: what each step computes. Never imports JAX."""
