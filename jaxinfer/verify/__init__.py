"""`jaxinfer verify`: checks an engine against a reference, and finds the cause of a mismatch.

Start at `verification.py`, which runs the checks in order. Three words recur:

- An *edge* is a length at which the engine changes how it works, such as the end of a page.
- A *probe* is a request whose logprobs are compared with the reference's.
- A *finding* is one line of the report.
"""
