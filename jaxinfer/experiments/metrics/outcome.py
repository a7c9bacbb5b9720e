"""Reads from a line of predictions.jsonl how its sample turned out."""

import math
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.tasks import Prediction

FAILURES = ("error", "abort")
CACHE_FIGURES = ("kv_tokens_kept", "kv_bytes_kept", "kv_share_read")  # fields of `RequestOutput`
FIRST_POSITIONS = 32  # After these, each range of positions is twice as long as the last.


class Loss(NamedTuple):
    total: float
    tokens: int


class Outcome(NamedTuple):
    """The part of a prediction that the metrics need."""

    row: str
    score: float | None
    score_error: dict[str, Any] | None  # the sample's id and index, and the scorer's message
    vote: str | None  # None if the sample gave no answer
    finish_reason: str
    flags: dict[str, bool]
    reasoning_tokens: int
    truncated_tokens: int
    subset: str | None
    length: int
    depth: float | None
    groups: dict[str, Any]
    losses: dict[int, Loss] | None  # by the end of a range of positions, if a text was scored
    density: float | None
    mass: np.ndarray | None  # by layer and head
    cache: dict[str, float]  # CACHE_FIGURES, which older runs lack

    @classmethod
    def of(cls, prediction: Prediction) -> "Outcome":
        flags = flags_of(prediction)
        truncated = prediction.get("truncated_tokens", 0)
        logprobs = prediction.get("token_logprobs")
        mass = prediction.get("attention_mass")
        total_tokens = prediction["prompt_tokens"] + truncated
        return cls(
            row=str(prediction["id"]),
            score=prediction.get("score"),
            score_error=_score_error(prediction) if flags["scorer_failed"] else None,
            vote=_vote(prediction, flags),
            finish_reason=prediction["finish_reason"],
            flags=flags,
            reasoning_tokens=prediction.get("reasoning_tokens", 0),
            truncated_tokens=truncated,
            subset=prediction.get("subset"),
            length=prediction.get("length") or _power_of_two(total_tokens),
            depth=prediction.get("depth"),
            groups=prediction.get("groups", {}),
            losses=None if logprobs is None else _losses_by_position(logprobs),
            density=prediction.get("attention_density", 1.0),
            mass=np.array(mass, np.float32) if mass else None,
            cache={name: prediction[name] for name in CACHE_FIGURES if name in prediction},
        )

    @property
    def stopped(self) -> bool:
        return self.finish_reason == "stop"

    @property
    def loss(self) -> Loss:
        parts = (self.losses or {}).values()
        return Loss(math.fsum(part.total for part in parts), sum(part.tokens for part in parts))


def flags_of(prediction: Prediction) -> dict[str, bool]:
    """Says what went wrong with a sample. A flag that cannot apply to the sample is left out.

    The metric of a flag's name is the share of true ones among the samples that it applies to.
    """
    finish_reason = prediction["finish_reason"]
    flags = {
        "failed": finish_reason in FAILURES,
        "scorer_failed": prediction.get("score_error") is not None,
        "truncated": prediction.get("truncated_tokens", 0) > 0,
    }
    if prediction.get("token_logprobs") is None:
        flags["capped"] = finish_reason == "length"
        flags["looped"] = prediction["looping"]
        flags["empty"] = "prediction" in prediction and _is_blank(prediction["prediction"])
        flags["ran_on"] = bool(prediction.get("score")) and finish_reason != "stop"
    if "extracted" in prediction:
        flags["no_answer"] = prediction["extracted"] is None
    if "reasoning_ended" in prediction:
        flags["unfinished_thought"] = not prediction["reasoning_ended"]
    return flags


def _score_error(prediction: Prediction) -> dict[str, Any]:
    return {key: prediction[key] for key in ("id", "index", "score_error")}


def _vote(prediction: Prediction, flags: dict[str, bool]) -> str | None:
    if flags["failed"] or flags.get("empty") or flags.get("no_answer"):
        return None
    return prediction.get("vote") or prediction.get("extracted") or prediction.get("prediction")


def _losses_by_position(logprobs: Sequence[float]) -> dict[int, Loss]:
    """The first logprob is that of position 1."""
    losses = {}
    start = 1
    end = FIRST_POSITIONS
    while part := logprobs[start - 1 : end - 1]:
        losses[end] = Loss(-math.fsum(part), len(part))
        start = end
        end *= 2
    return losses


def _is_blank(text: str) -> bool:
    """Spaces, control characters and zero-width characters show nothing."""
    return all(char.isspace() or unicodedata.category(char) in ("Cc", "Cf") for char in text)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
