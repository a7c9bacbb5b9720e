"""The OpenAI-compatible server. `settings` must import without the `serve` extra."""
