# Grade-school word problems, after five worked examples. The last number of an output is its answer.
engine:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
sampling:
  temperature: 0
  max_answer_tokens: 512
  stop: ["Question:"]
task:
  name: generate
  input: hf://datasets/openai/gsm8k
  subset: main
  split: test
  prompt_template: "Question: {question}\nAnswer:"
  few_shot: {split: train, count: 5}
  reference_field: answer
  reference_extract: last_number
  extract: last_number
  metric: number
