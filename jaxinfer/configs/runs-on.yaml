# Without its chat template, the model gives the right key and then goes on with the filler.
# A benchmark would give that full marks. The report flags it.
extends: passkey
sampling:
  max_tokens: 128
task:
  lengths: [1k]
  chat: false
  prompt_template: "{context}\nThe pass key is"
