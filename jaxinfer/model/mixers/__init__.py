"""Mixers move information between tokens. Each follows the `Mixer` protocol of `model/spec.py`."""
