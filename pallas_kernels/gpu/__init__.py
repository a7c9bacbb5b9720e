"""Building blocks that the Mosaic GPU kernels share, on every architecture."""
