"""`jaxinfer verify`: checks a set-up against a reference, and finds the cause of a mismatch."""
