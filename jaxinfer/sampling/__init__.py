"""Logits to tokens, as pure functions of rows. No row affects another, and nothing is sorted."""
