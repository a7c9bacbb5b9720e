"""Reads GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 checkpoints.

1. `settings.py` finds the quantization settings. A class in `gptq_awq.py`, `compressed_tensors.py`,
   `fp8.py` or `mxfp4.py` says from them how each linear module is stored: its `Scheme`.
2. `matrices.py` unpacks a module's tensors into `Codes`, which are the same for every format.
3. `packing.py` fuses, shards and packs the codes for the matmul kernel.

`round_to_nearest.py` quantizes a dense checkpoint, which then takes the same path.
"""
