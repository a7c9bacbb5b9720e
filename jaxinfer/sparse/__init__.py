"""Sparse prefill. A pattern of your own is a pure function from a `Head` to a `Selection`.

A long prompt is prefilled in segments, one in each step. `plan.py` turns the settings into a
pattern and a budget for every head. In each layer, `attention.py` then has `selector.py` run the
patterns of `patterns.py`, and attends only the blocks and columns that they select.
"""

from jaxinfer.sparse.head import Head, Selection
from pallas_kernels import BLOCK

__all__ = ["BLOCK", "Head", "Selection"]
