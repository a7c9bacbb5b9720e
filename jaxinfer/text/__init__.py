"""Text on the host, without JAX: templates, (de)tokenizing, stop strings and grammars."""
