# Dense and sparse prefill on the same prompts. The report plots score and time against density.
extends: passkey
engine:
  enable_prefix_caching: false # dense prompts would share their filler, and seem faster
task:
  lengths: [4k, 7.5k]
sweep:
  engine.sparse_attention:
    - null
    - {vertical: 500, slash: 160, min_tokens: 1k}
    - {pattern: xattention, threshold: 0.9, min_tokens: 1k}
