"""The OpenAI-compatible server. Only `settings` can be imported without the `serve` extra."""
