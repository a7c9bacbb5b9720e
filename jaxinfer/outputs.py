"""What the engine returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxinfer.utils.float_arrays import Float32Array

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]
# By layer, a row for each token, or one vector if they are pooled.
LayerStates = dict[int, Float32Array]


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt, which `generate` and `stream` take as it is."""

    token_ids: list[int]
    text: str | None = None
    # What ends the assistant's turn, for a conversation.
    stop_ids: frozenset[int] = frozenset()
    stop_words: tuple[str, ...] = ()
    cache_salt: str | None = None  # Only prompts with equal salts share the prefix cache.
    # Tool calls need these special tokens to stay in the text, and this Lark grammar forces one.
    visible_ids: frozenset[int] = frozenset()
    call_grammar: str | None = None


@dataclass(frozen=True)
class Logprob:
    """A token's log probability, as `logprobs_mode` defines it. The likeliest has rank 1."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    """One sample. In a stream, its texts, `token_ids` and `logprobs` hold only what is new."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float = 0.0
    reasoning: str | None = None  # The thought, without its markers.
    answer: str = ""  # The text without its thought, and without Harmony's headers.
    num_reasoning_tokens: int = 0  # So far, with the markers.
    reasoning_is_open: bool = False  # In a finished sample, this means that it never ended.
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    looping: bool = False
    error: str | None = None
    hidden_states: LayerStates | None = None  # Those from which its tokens were sampled.

    def finished(self) -> bool:
        return self.finish_reason is not None


class CacheUse(NamedTuple):
    """The last fields of a `RequestOutput`."""

    tokens_kept: float | None = None
    bytes_kept: int | None = None
    share_read: float | None = None


@dataclass
class RequestOutput:
    """A prompt and its samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    # The share of dense attention's (query, key) pairs in the prompt; None if it failed midway.
    attention_density: float | None = 1.0
    attention_mass: list[list[float]] | None = None  # By layer and head, with `measure_mass`.
    prompt_hidden_states: LayerStates | None = None
    # What the KV cache holds after the prompt: a KV head's tokens, as a mean over the layers, and
    # the bytes of all keys and values.
    kv_tokens_kept: float | None = None
    kv_bytes_kept: int | None = None
    kv_share_read: float | None = None  # By the next token, of what dense attention would read.


@dataclass
class BeamSearchSequence:
    """As in vLLM, `tokens` and `text` begin with the prompt."""

    tokens: list[int]
    text: str
    output_text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    score: float  # `cum_logprob` over the output's length to the power of `length_penalty`.
    finish_reason: FinishReason
    error: str | None = None
    reasoning: str | None = None
    answer: str = ""


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # The best is first.


@dataclass(frozen=True)
class Stats:
    """The engine's state, and its counts since it started."""

    attention_backend: Literal["pallas", "xla"]
    matmul_backend: Literal[
        "pallas", "xla"
    ]  # Of experts, quantized weights and deterministic steps.
    devices: tuple[str, ...]  # The kind of each device.
    weight_bytes_per_device: int
    pages_total: int
    pages_in_use: int
    computed_tokens: int
    prefill_seconds: float  # The time in steps that held prompt tokens, without compilation.
    preemptions: int
    compilations: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prefilled_tokens: int = 0  # Prompt tokens, without those found in the prefix cache.
    generated_tokens: int = 0
    decode_seconds: float = 0  # The time in steps that held only decodes, without compilation.
    decoded_tokens: int = 0  # The tokens that those steps generated.
    running_sequences: int = 0
    waiting_sequences: int = 0
    original_rope_length: int | None = None  # A longer sequence gets the extended frequencies.
    # This has "activations" and "kv_cache" if the checkpoint asks to quantize them.
    left_unquantized: tuple[str, ...] = ()


def finished_samples(
    deltas: Iterable[RequestOutput],
) -> Iterator[tuple[RequestOutput, CompletionOutput]]:
    """Joins a stream's pieces, and yields each sample as it finishes, with its last delta."""
    unfinished: dict[tuple[str, int], CompletionOutput] = {}
    # Joining the hidden states at every token would copy all of the earlier ones each time.
    states: dict[tuple[str, int], list[LayerStates]] = {}
    for delta in deltas:
        for piece in delta.outputs:
            key = delta.request_id, piece.index
            if piece.hidden_states:
                states.setdefault(key, []).append(piece.hidden_states)
                piece.hidden_states = None
            sample = join(unfinished.pop(key, None), piece)
            if sample.finished():
                sample.hidden_states = _join_states(*states.pop(key, ()))
                yield delta, sample
            else:
                unfinished[key] = sample


def join(earlier: CompletionOutput | None, later: CompletionOutput) -> CompletionOutput:
    """Two pieces of a sample as one. It uses up both."""
    if earlier:
        earlier.token_ids += later.token_ids
        if earlier.logprobs is not None:
            earlier.logprobs += later.logprobs or ()
        is_all_answer = earlier.answer == earlier.text and later.answer == later.text
        later.text = earlier.text + later.text
        later.answer = later.text if is_all_answer else earlier.answer + later.answer
        if later.reasoning is not None:
            later.reasoning = (earlier.reasoning or "") + later.reasoning
        later.token_ids = earlier.token_ids
        later.logprobs = earlier.logprobs
        later.hidden_states = _join_states(earlier.hidden_states, later.hidden_states)
    return later


def _join_states(*pieces: LayerStates | None) -> LayerStates | None:
    present = [piece for piece in pieces if piece]
    if len(present) < 2:
        return present[0] if present else None
    import numpy as np  # `jaxinfer --help` must not wait for it.

    return {layer: np.concatenate([piece[layer] for piece in present]) for layer in present[0]}


def merge(earlier: RequestOutput | None, later: RequestOutput) -> RequestOutput:
    """Two deltas of a request as one. It uses up both."""
    if earlier:
        samples = {sample.index: sample for sample in earlier.outputs}
        samples |= {piece.index: join(samples.get(piece.index), piece) for piece in later.outputs}
        later.outputs = [samples[index] for index in sorted(samples)]
    return later
