"""Sparse prefill. A pattern of your own is a pure function from a `Head` to a `Selection`."""

from jaxinfer.sparse.head import Head, Selection
from pallas_kernels import BLOCK

__all__ = ["BLOCK", "Head", "Selection"]
