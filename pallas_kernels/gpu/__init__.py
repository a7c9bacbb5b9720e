"""What the Mosaic GPU kernels share, on every architecture."""
