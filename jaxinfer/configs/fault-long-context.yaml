# vLLM #9770: a 4-bit model with a speculator gave gibberish once decoding passed 8,192 tokens.
engine:
  model: hugging-quants/Meta-Llama-3.1-70B-Instruct-GPTQ-INT4
  tensor_parallel_size: 8
  deterministic: false # an all-reduce over eight GPUs may round by a row's place
  speculative_config: {model: ibm-fms/llama3-70b-accelerator, draft_tensor_parallel_size: 1}
task:
  name: passkey
  lengths: [4k, 8k, 16k, 32k]
  samples: 5
