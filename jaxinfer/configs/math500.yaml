# 500 competition problems from MATH. math-verify compares the boxed answer with the reference.
engine:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
sampling:
  temperature: 0
  max_answer_tokens: 2k
task:
  name: generate
  input: hf://datasets/HuggingFaceH4/MATH-500
  split: test
  prompt_template: "{problem}\n\nWork it out step by step, and put the final answer in \\boxed{{}}."
  reference_field: answer
  extract: boxed
  metric: math
  group_by: [subject, level]
