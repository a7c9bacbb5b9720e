"""Helpers for files, YAML, nested mappings and error messages. None of them knows about models."""
