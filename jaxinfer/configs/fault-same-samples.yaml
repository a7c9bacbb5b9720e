# vLLM #11898: with a seed, a request's samples all came out the same.
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling: {n: 4, seed: 7, temperature: 1, max_tokens: 48}
task:
  name: generate
  prompts: [Write the first line of a story.]
