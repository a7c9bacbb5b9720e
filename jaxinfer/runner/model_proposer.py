"""Drafts from a smaller model, which samples with the target's settings and noise.

It has a pool of its own under the page numbers of the target's widest pool, so prefix hits and
preemption need nothing new. It computes prompts with the target, and output only when it is asked
for drafts, so it costs nothing while speculation has backed off.
"""

import dataclasses
from dataclasses import dataclass, field

from jaxtyping import Array

from jaxinfer.config import adjusts_logits
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.runner import LaunchedStep, Runner
from jaxinfer.scheduler.plan import ON_DEVICE, Chunk, History
from jaxinfer.speculation.proposer import Proposer


@dataclass
class _Followed:
    tokens: list[int]
    computed: int
    guessed: list[int] = field(default_factory=list)  # computed after those, but maybe wrong


def within_sight(draft: ModelSpec, target: ModelSpec) -> ModelSpec:
    """The draft cannot look further back than the target keeps pages."""
    if (limit := target.widest_window) is None:
        return draft
    layers = [dataclasses.replace(x, window=min(x.window or limit, limit)) for x in draft.layers]
    return dataclasses.replace(draft, layers=tuple(layers))


class ModelProposer(Proposer):
    def __init__(self, runner: Runner, target: ModelSpec) -> None:
        self._runner, self._window = runner, target.widest_window
        self._pool = target.windows.index(self._window)
        self._slots: dict[int, _Followed] = {}

    def allocate(self, pages: int) -> None:
        if hasattr(self._runner, "state"):
            self._runner.reset()
        else:
            self._runner.allocate(dict.fromkeys(self._runner.spec.windows, pages))

    def hear(self, chunk: Chunk) -> None:
        if news := chunk.news:
            if not news.start:
                self._slots[chunk.slot] = _Followed([], computed=chunk.start)
            self._slots[chunk.slot].tokens += news.tokens

    def propose(self, chunks: list[Chunk], count: int) -> list[list[int]]:
        firsts = [self._missing(chunk) for chunk in chunks]
        for first, chunk in zip(firsts, chunks, strict=True):
            assert chunk.draw
            first.params = chunk.params.model_copy(update={"logprobs": None})
            first.draw = chunk.draw
            if adjusts_logits(chunk.params):  # the last drafts were counted, right or wrong
                tokens, cut = self._slots[chunk.slot].tokens, chunk.end - chunk.draw.output_position
                first.history = History(tokens[:cut], tokens[cut:])
        steps = self._launch(firsts)
        for ahead in range(1, count):
            steps += self._launch([_following(first, ahead) for first in firsts])

        drafts: dict[int, list[int]] = {chunk.slot: [] for chunk in chunks}
        for step in steps:
            for chunk, result in zip(step.chunks, step.wait().chunks, strict=True):
                if chunk.draw:  # any token will do where the draft model has overflowed
                    drafts[chunk.slot].append(result.drawn.token if result.drawn else 0)
        for slot, tokens in drafts.items():
            self._slots[slot].guessed = tokens[:-1]
        return list(drafts.values())

    def observe(self, chunks: list[Chunk], hidden: Array, extra: int) -> None:
        self._launch([self._missing(chunk) for chunk in chunks if not chunk.decoding])

    def warm_up(self, hidden: Array) -> None:
        self._runner.warm_up()

    @property
    def device_bytes(self) -> int:
        return self._runner.own_bytes

    def _missing(self, chunk: Chunk) -> Chunk:
        """What the draft model has yet to compute, up to the chunk's end."""
        followed = self._slots[chunk.slot]
        start = followed.computed
        for guess in followed.guessed:
            if start == chunk.start or followed.tokens[start] != guess:
                break
            start += 1
        if self._window:  # the pages before it may be someone else's by now
            start = max(start, chunk.start - self._window + 1)
        followed.computed, followed.guessed = chunk.end, []
        tables = [chunk.page_tables[self._pool]] * len(self._runner.spec.windows)
        return Chunk(chunk.slot, start, followed.tokens[start : chunk.end], tables, chunk.params)

    def _launch(self, chunks: list[Chunk]) -> list[LaunchedStep]:
        """In as many steps as their tokens need."""
        steps: list[list[Chunk]] = []
        room = 0
        for whole in chunks:
            done = 0
            while done < len(whole.tokens):
                if not room:
                    steps.append([])
                    room = self._runner.shapes.max_tokens
                tokens = whole.tokens[done : done + room]
                part = dataclasses.replace(
                    whole, start=whole.start + done, tokens=tokens, decoding=len(tokens) == 1
                )
                done, room = done + len(tokens), room - len(tokens)
                if done < len(whole.tokens):
                    part.draw = part.history = None
                steps[-1].append(part)
        return [self._runner.launch_with(step) for step in steps]


def _following(chunk: Chunk, ahead: int) -> Chunk:
    draw = chunk.draw and chunk.draw.ahead(ahead, chunk.params.min_tokens)
    start = chunk.end + ahead - 1
    return dataclasses.replace(chunk, start=start, tokens=[ON_DEVICE], draw=draw, history=None)
