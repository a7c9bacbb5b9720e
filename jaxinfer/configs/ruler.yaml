# The RULER tasks that need no essays, greedy and sampled. The model is loaded once.
extends: passkey
task:
  name: ruler
  subset: [niah_single_1, niah_multikey_2, vt, cwe, fwe]
  lengths: [1k]
sweep:
  sampling.temperature: [0, 0.7]
