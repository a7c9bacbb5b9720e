# A small chat model looks for a five-digit key in filler, at three lengths and five depths.
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: passkey
  lengths: [1k, 4k, 7.5k]
  samples: 5 # for each length
