"""Helpers for files, YAML, nested mappings and error messages. None of them knows about models."""

import time

# A source file that is newer than this may differ from the code that the process runs.
IMPORTED_AT_NS = time.time_ns()
