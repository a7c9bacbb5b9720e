"""What the scheduler has done since the engine started."""

from dataclasses import dataclass


@dataclass
class Counts:
    """The names are those of `Stats`."""

    preemptions: int = 0
    computed_tokens: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    decoded_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
