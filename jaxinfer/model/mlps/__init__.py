"""MLPs treat each token alone. Each follows the `MLP` protocol of `model/spec.py`."""
