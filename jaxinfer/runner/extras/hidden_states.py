"""Where a step is to put the hidden states that its rows want, and reading them back."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxinfer.scheduler.batch import Batch, Extras


class Span(NamedTuple):
    """Consecutive tokens of a step. Their states lie together, token by token."""

    tokens: range
    layers: tuple[int, ...]
    first_state: int

    @property
    def end(self) -> int:
        return self.first_state + len(self.tokens) * len(self.layers)


def wanted_spans(batch: Batch, tokens_per_decode: int, extras: Mapping[int, Extras]) -> list[Span]:
    """Any token that is sampled from is wanted, and the others only if their chunk says so."""
    spans: list[Span] = []
    for slot, tokens in _candidates(batch, tokens_per_decode):
        if tokens and slot in extras and (layers := extras[slot].hidden_layers):
            spans.append(Span(tokens, layers, spans[-1].end if spans else 0))
    return spans


def state_indices(
    spans: list[Span], num_layers: int, num_tokens: int, num_states: int
) -> np.ndarray:
    """See `InspectionInputs`."""
    assert not spans or spans[-1].end <= num_states
    indices = np.tile(
        np.arange(num_states, num_states + num_tokens, dtype=np.int32), (num_layers, 1)
    )
    for span in spans:
        own = np.arange(span.first_state, span.end).reshape(len(span.tokens), -1)
        indices[list(span.layers), span.tokens.start : span.tokens.stop] = own.T
    return indices


class PendingStates(NamedTuple):
    spans: list[Span]
    states: Float[Array, "states hidden"]

    def wait(self) -> dict[int, np.ndarray]:
        """By the index of a token in the step, its [layers, hidden] states.

        They are views of the whole step's array, so whoever keeps one copies it.
        """
        states = np.asarray(self.states)
        found: dict[int, np.ndarray] = {}
        for span in self.spans:
            own = states[span.first_state : span.end].reshape(
                len(span.tokens), len(span.layers), -1
            )
            found.update(zip(span.tokens, own, strict=True))
        return found


def _candidates(batch: Batch, tokens_per_decode: int) -> Iterator[tuple[int, range]]:
    end = 0
    for slot in batch.decodes.slots:
        end += tokens_per_decode
        yield slot, range(end - tokens_per_decode, end)
    for chunk in batch.chunks:
        end += len(chunk.token_ids)
        count = len(chunk.token_ids) if chunk.returns_states else int(chunk.samples)
        yield chunk.slot, range(end - count, end)
