"""Features that change scheduling. Each keeps its own state, behind the hooks of `policy.py`."""
