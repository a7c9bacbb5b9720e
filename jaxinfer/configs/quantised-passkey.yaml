# What rounding the weights costs in retrieval. `null` is the checkpoint's own bf16.
extends: passkey
task:
  lengths: [1k, 2k]
sweep:
  engine.quantization: [null, int8, int4]
