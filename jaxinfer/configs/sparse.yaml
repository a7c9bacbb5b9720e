# Dense and sparse prefill on the same prompts. The report plots score and time against density.
extends: passkey
engine:
  enable_prefix_caching: false # dense prompts would share their filler, and seem faster
  deterministic: false # it would cut dense steps short on a GPU, and flatter the sparse ones
task:
  lengths: [4k]
  samples: 10
  # Decoding is dense, and finds the key even after a broken prefill. With this prefix and its
  # final space, the sparse prefill itself must give the key's first digit.
  answer_prefix: "The pass key is "
sweep:
  engine.sparse_attention:
    - null
    - {vertical: 500, slash: 160, min_tokens: 1k}
    - {pattern: xattention, threshold: 0.9, min_tokens: 1k}
    # This one cannot see the key. If it scores well, the test does not detect damage.
    - {pattern: a_shape, sinks: 64, local: 256, min_tokens: 1k}
