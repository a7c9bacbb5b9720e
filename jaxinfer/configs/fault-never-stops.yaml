# MInference #90: the right key, and then filler without end, at four times the declared length.
# That length must be asked for, every answer is bounded, and the report flags those that loop.
engine:
  model: Qwen/Qwen2.5-7B-Instruct
  hf_overrides:
    max_position_embeddings: 131072
    rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
  sparse_attention: {pattern: vertical_slash}
sampling: {max_tokens: 256, stop_on_repetition: true}
task:
  name: passkey
  lengths: [120k]
  samples: 5
