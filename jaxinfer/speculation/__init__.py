"""Speculative decoding: a proposer drafts the next few tokens, and the target model checks them.

- This package has the proposers: `ngram.py`, `draft_model.py` and `mlp_proposer.py`.
  `from_config.py` builds one from `speculative_config`.
- `runner/proposer.py` is their interface, through which a runner asks for drafts.
- `scheduler/policies/speculation.py` decides which steps have drafts, and reserves their pages.
- `runner/sampling_step.py` accepts a draft only if the target samples the same token.
"""
