# vLLM #2294: a quantized Yi in float16 streamed empty tokens, or talked past the end of its turn,
# which only the chat template marks.
engine:
  model: 01-ai/Yi-34B-Chat-4bits
  dtype: float16
sampling: {temperature: 0, max_tokens: 512}
task:
  name: generate
  prompts: [Hello, What is the capital of France?]
