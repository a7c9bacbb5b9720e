"""Shows a run's speed and the time left, as a bar in a terminal or as lines in a log."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

from tqdm import tqdm

from jaxinfer.outputs import RequestOutput

logger = logging.getLogger(__name__)

# These are fields of `Stats`.
ENGINE_COUNTS = (
    "prefill_seconds",
    "drafted_tokens",
    "accepted_tokens",
    "decode_seconds",
    "decoded_tokens",
)
LOG_SECONDS = 30
# One answer takes roughly as long as this many prompt tokens. Only the time left depends on it.
ANSWER_WEIGHT = 256


class Progress:
    def __init__(self, rows: int, samples_each: int, prompt_tokens: int) -> None:
        self._samples = rows * samples_each
        self._work = prompt_tokens + ANSWER_WEIGHT * self._samples
        self._finished = 0
        self._prompt_tokens = 0
        self._output_tokens = 0
        self._start = time.monotonic()
        self._logged = self._start
        self._bar = tqdm(
            total=self._work,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            disable=None if rows else True,
            miniters=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def watch(self, deltas: Iterable[RequestOutput]) -> Iterator[RequestOutput]:
        begun = set()
        for delta in deltas:
            if delta.request_id not in begun:
                begun.add(delta.request_id)
                self._prompt_tokens += len(delta.prompt_token_ids)
            self._output_tokens += sum(len(sample.token_ids) for sample in delta.outputs)
            self._finished += sum(sample.finished() for sample in delta.outputs)
            self._show()
            yield delta

    def speed(self, counts: Iterable[Any]) -> dict[str, Any]:
        """`counts` says how much each of ENGINE_COUNTS has grown."""
        seconds = time.monotonic() - self._start
        return speed_of(seconds, self._finished, self._prompt_tokens, self._output_tokens, *counts)

    def _show(self) -> None:
        now = time.monotonic()
        done = self._prompt_tokens + ANSWER_WEIGHT * self._finished
        if not self._samples or (self._bar.disable and now - self._logged < LOG_SECONDS):
            return
        seconds = max(now - self._start, 1e-9)
        line = (
            f"{self._finished}/{self._samples} samples, "
            f"{self._prompt_tokens / seconds:,.0f} prompt and "
            f"{self._output_tokens / seconds:,.1f} output tokens/s, "
            f"{tqdm.format_interval(seconds * (self._work - done) / done)} left"
        )
        if self._bar.disable:
            logger.info("%s", line)
            self._logged = now
        else:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(done - self._bar.n)


def speed_of(
    seconds: float,
    samples: int,
    prompt_tokens: int,
    output_tokens: int,
    prefill_seconds: float,
    drafted_tokens: int,
    accepted_tokens: int,
    decode_seconds: float,
    decoded_tokens: int,
) -> dict[str, Any]:
    return {
        "seconds": seconds,
        "prefill_seconds": prefill_seconds,
        "decode_seconds": decode_seconds,
        "decoded_tokens": decoded_tokens,
        "samples": samples,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "prompt_tokens_per_second": prompt_tokens / seconds if seconds else 0.0,
        "output_tokens_per_second": output_tokens / seconds if seconds else 0.0,
        "drafted_tokens": drafted_tokens,
        "accepted_tokens": accepted_tokens,
        "acceptance_rate": accepted_tokens / drafted_tokens if drafted_tokens else None,
    }
