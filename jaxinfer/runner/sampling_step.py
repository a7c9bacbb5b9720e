"""The sampler's programs: hidden states through the head and a chain of stages, to tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxinfer.model import decoder
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.sampling_rows import NO_DRAFT, unpack_rows
from jaxinfer.runner.slot_table import SlotTable, read_settings
from jaxinfer.runner.step_inputs import HostOrDevice
from jaxinfer.sampling import logprobs, penalties
from jaxinfer.sampling.chain import Stages, choose_token, processed_logits
from jaxinfer.sampling.rows import by_row, select
from jaxinfer.sampling.settings import SamplingSettings
from jaxinfer.scheduler.batch import REJECTED

Hidden = Float[Array, "tokens hidden"]


class SamplerState(NamedTuple):
    """Donated, and so updated in place."""

    last_tokens: Int[Array, " slots"]
    history: penalties.TokenHistory | None  # Only a chain that adjusts logits takes it.


class GivenLogits(NamedTuple):
    """The rows of requests with logits processors, whose logits have been to the host."""

    raw: logprobs.Logits
    finite: Bool[Array, " rows"]
    edited: HostOrDevice


def sample(
    spec: ModelSpec,
    stages: Stages,
    state: SamplerState,
    head: Array,
    hidden: Hidden,
    slot_table: SlotTable,
    is_real: Bool[Array, " vocab"],
    packed_rows: Int[Array, "_ rows"],
    banned: UInt8[Array, "rows vocab/8"] | None,
    given: GivenLogits | None = None,
    *,
    reports_processed: bool = False,
) -> tuple[SamplerState, logprobs.Logits, logprobs.Scores]:
    """Samples a token for each row, records it in its slot, and scores it.

    The logits that it returns are those of the scores, raw or processed.
    """
    hidden_indices, slots, positions, fork_offsets, drafts = map(
        jnp.asarray, unpack_rows(packed_rows)
    )
    logits, finite = given[:2] if given else logits_at(spec, head, hidden, hidden_indices)

    def sample_row(
        logits: Array,
        slot: Array,
        position: Array,
        drafts: Array,
        settings: SamplingSettings,
        banned: Array | None,
    ) -> tuple[Array, Array | None]:
        adjusted = logits
        if (history := state.history) is not None and banned is not None:
            adjusted = select(
                settings.adjusts_logits > 0,
                lambda: penalties.apply_penalties(logits, history, slot, drafts, settings),
                lambda: logits,
            )
            adjusted = penalties.ban(adjusted, banned)
        token = choose_token(stages, adjusted, is_real, settings, position)
        if not reports_processed:
            return token, None
        return token, processed_logits(stages, adjusted, is_real, settings, token)

    with jax.named_scope("sample"):
        settings = read_settings(slot_table, slots)
        settings = settings._replace(sample_index=settings.sample_index + fork_offsets)
        start = given.edited if given else logits
        token_ids, processed = by_row(
            sample_row, start, slots, positions, drafts.T, settings, banned
        )
        is_accepted, is_last = _accept_drafts(slots, drafts, token_ids)
        # A fork's token must not change the slot that it borrowed.
        is_recorded = is_accepted & (fork_offsets == 0)
        state = _record(state, slots, token_ids, is_recorded, is_last, len(drafts) > 0)
    with jax.named_scope("logprobs"):
        scores = logprobs.score(logits, token_ids, finite)
        if reports_processed:
            logits, scores = logprobs.score_processed(scores, processed)
        if len(drafts):
            holds_token_ids = jnp.arange(len(scores))[:, None] == 0
            scores = jnp.where(holds_token_ids & ~is_accepted, REJECTED, scores)
        return state, logits, scores


def score(
    spec: ModelSpec, head: Array, hidden: Hidden, targets: Int[Array, "2 rows"]
) -> tuple[logprobs.Logits, logprobs.Scores]:
    """`targets` has indices of hidden states, and the token to score at each."""
    logits, finite = logits_at(spec, head, hidden, targets[0])
    with jax.named_scope("logprobs"):
        return logits, logprobs.score(logits, targets[1], finite)


def logits_at(spec: ModelSpec, head: Array, hidden: Hidden, indices: Array) -> tuple[Array, Array]:
    """Also returns whether each row's hidden state is finite."""
    with jax.named_scope("lm_head"):
        rows = hidden[indices]
        return decoder.logits(spec, head, rows), jnp.isfinite(rows).all(axis=1)


def _accept_drafts(
    slots: Array, drafts: Int[Array, "drafts rows"], token_ids: Array
) -> tuple[Bool[Array, " rows"], Bool[Array, " rows"]]:
    """The one place that judges drafts. A draft is right if it is the very token that was sampled
    in its place, so speculation never changes an output.

    Returns whether all drafts before each row were right, and whether no such row follows it.
    """
    if not len(drafts):
        return jnp.ones(len(slots), bool), jnp.ones(len(slots), bool)
    depth = (drafts != NO_DRAFT).sum(axis=0)
    comes_before = (slots == slots[:, None]) & (depth < depth[:, None])  # [row, earlier row]
    draft_there = drafts[jnp.minimum(depth, len(drafts) - 1)].T
    is_accepted = ~(comes_before & (draft_there != token_ids)).any(axis=1)
    is_followed = (comes_before & is_accepted[:, None]).any(axis=0)
    return is_accepted, ~is_followed


def _record(
    state: SamplerState,
    slots: Array,
    token_ids: Array,
    is_recorded: Array,
    is_last: Array,
    may_repeat_slots: bool,
) -> SamplerState:
    """Keeps each slot's last token for the next step, and counts all tokens for the penalties."""
    num_slots = len(state.last_tokens)
    # Each dropped row has a place of its own, so that XLA need not sort to be deterministic.
    nowhere = num_slots + jnp.arange(len(slots))
    counted = jnp.where(is_recorded & (slots < num_slots), slots, nowhere)
    last = jnp.where(is_last, counted, nowhere)
    last_tokens = state.last_tokens.at[last].set(token_ids, mode="drop", unique_indices=True)
    if state.history is None:
        return SamplerState(last_tokens, None)
    history = penalties.count_tokens(state.history, counted, token_ids, not may_repeat_slots)
    return SamplerState(last_tokens, history)
