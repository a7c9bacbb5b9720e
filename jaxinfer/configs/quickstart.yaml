# A small chat model answers three questions. It runs on a laptop.
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling:
  temperature: 0
  max_tokens: 256
task:
  name: generate
  prompts:
    - What is the capital of France?
    - In one sentence, what is gravity?
    - Write a Python function that adds two numbers.
output_dir: runs/quickstart
