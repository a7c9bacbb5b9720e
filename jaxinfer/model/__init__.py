"""One decoder for every family: pure functions of a spec and a tree of weights."""
