# Every method for long contexts, on the same prompts. The report plots score against the memory
# that a prompt keeps, and against the time of an output token.
extends: passkey
engine:
  max_model_len: 2k
  max_num_seqs: 1 # every decode step then has the same batch, and is timed alone
  deterministic: false # one sequence at a time needs none, and it would slow the timed steps
task:
  lengths: [1k]
  samples: 10
sweep:
  engine:
    - {kv_cache_dtype: auto}
    - {kv_cache_dtype: fp8}
    - {kv_compression: {method: snapkv, budget: 256}}
    - {kv_compression: {method: snapkv, budget: 256, kernel: 21}}
    - {kv_compression: {method: pyramidkv, budget: 256, beta: 4}}
    - {kv_compression: {method: streaming_llm, budget: 256}}
    - {sparse_decode: {method: quest, budget: 256}}
    - {sparse_attention: {pattern: tri_shape, sinks: 64, local: 192, min_tokens: 512}}
    - {sparse_attention: {pattern: flexprefill, min_budget: 256, min_tokens: 512}}
