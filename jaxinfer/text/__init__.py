"""Text on the host: templates, tokens, stops and loops. Never imports JAX."""
