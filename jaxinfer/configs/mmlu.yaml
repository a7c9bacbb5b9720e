# Questions on 57 subjects, after five examples from the same one. The likeliest letter is the answer.
engine:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
task:
  name: multiple_choice
  input: hf://datasets/cais/mmlu
  subset: all
  split: test
  system: Answer these multiple-choice questions.
  prompt_template: "{question}\n{choices:letters}\nAnswer:"
  few_shot: {split: dev, count: 5, select: first, match: subject}
  continuation: letter
  reference_is: index_from_0
  group_by: subject
