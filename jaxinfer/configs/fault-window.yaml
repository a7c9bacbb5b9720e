# LMDeploy #1896: garbage beyond 10,000 tokens, from a model whose 4,096-token window was ignored.
# A key outside the window may be missed, but each answer should be fluent and should stop.
engine:
  model: HuggingFaceH4/zephyr-7b-beta
task:
  name: passkey
  lengths: [3k, 13k]
  samples: 5
