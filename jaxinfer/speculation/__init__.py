"""Guessing the next few tokens, for the target to check."""
