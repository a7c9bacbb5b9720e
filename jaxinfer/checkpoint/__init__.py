"""Files on disk to a model's spec and a sharded tree of weights."""
