# What rounding the weights costs in perplexity, on your text: add task.input=FILE.
engine:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
task:
  name: perplexity
  length: 1k
  samples: 6
sweep:
  engine.quantization: [null, int8, int4]
