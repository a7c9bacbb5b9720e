"""Turning logits into tokens, with pure functions. `chain.py` puts the stages in order.

No row affects another, and nothing sorts the vocabulary.
"""
