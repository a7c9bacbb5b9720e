"""Tasks that are made from a seed, with prompts of an exact number of tokens."""

import abc
import dataclasses
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from jaxinfer.config.base import Positive, Seed
from jaxinfer.experiments.tasks.base import OneOrMore, WordedTask, shared_length
from jaxinfer.experiments.tasks.template import fill, require_fields
from jaxinfer.outputs import Prompt
from jaxinfer.tasks import Encoder, Row

FILLER = "The road is long. The river is wide. The wind is cold. We walk on. We come back home."
# The haystack grows by whole units until at most this many tokens, or one unit, are left to pad.
MAX_PADDING = 24
Depth = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Puzzle:
    """One sample of a synthetic task, before its haystack is sized to the prompt's length."""

    instruction: str
    context: Callable[[int], str]  # It takes the haystack's size in units, and must be pure.
    question: str
    lead_in: str  # the opening words of the answer
    query: str  # what the question asks about
    answers: list[str]


class Synthetic(WordedTask):
    """A subclass defines `puzzle`, `token_cap` and `score`. This class sizes the haystack."""

    lengths: OneOrMore[Positive] = Field(default=[1024, 4096])
    samples: Positive = 10  # for each length
    depths: OneOrMore[Depth] = Field(default=[0.1, 0.3, 0.5, 0.7, 0.9])
    seed: Seed | None = None
    answer_prefix: str | None = None

    # Whether an answer opens with the puzzle's `lead_in` under a chat template too.
    leads_in_a_chat: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if self.prompt_template:
            known = ("context", "input", "question", "query", "instruction")
            require_fields(self.prompt_template, known, "context")
        return self

    @abc.abstractmethod
    def puzzle(self, row: Row, rng: random.Random) -> Puzzle: ...

    def read(self) -> Iterator[Row]:
        return self.grid("", {}, self.token_cap(), has_depth=True)

    def grid(
        self, prefix: str, labels: dict[str, Any], max_tokens: int | None, has_depth: bool
    ) -> Iterator[Row]:
        """Samples take the depths in turn, so more samples only add rows."""
        for length in self.lengths:
            for number in range(self.samples):
                depth = {"depth": self.depths[number % len(self.depths)]} if has_depth else {}
                row_labels = labels | {"length": length} | depth
                yield Row(f"{prefix}{length}-{number}", labels=row_labels, max_tokens=max_tokens)

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        length = row.labels["length"]
        require_room(length, row.max_tokens or 1, encoder)
        puzzle = self.puzzle(row, self._rng(row.id, seed))
        prompt = self._prompt_of_length(puzzle, length, encoder)
        return dataclasses.replace(row, ground_truth=puzzle.answers), prompt

    def describe(self, row: Row) -> str:
        return ""  # The prompt depends on the tokenizer.

    def _rng(self, puzzle_id: int | str, seed: int) -> random.Random:
        return random.Random(f"{self.name} {seed if self.seed is None else self.seed} {puzzle_id}")

    def _prompt_of_length(self, puzzle: Puzzle, length: int, encoder: Encoder) -> Prompt:
        build = partial(self._context_and_prompt, puzzle, encoder)
        return _pad(*_largest_within(build, length), length, encoder)

    def _context_and_prompt(
        self, puzzle: Puzzle, encoder: Encoder, units: int
    ) -> tuple[str, Prompt]:
        template, answer_prefix = self._wording(puzzle, encoder)
        context = puzzle.context(units).strip()
        fields = {"instruction": puzzle.instruction, "query": puzzle.query, "context": context}
        text = fill(template, fields | dict.fromkeys(("input", "question"), puzzle.question))
        return context, encoder.prompt(text, answer_prefix.replace("{query}", puzzle.query))

    def _wording(self, puzzle: Puzzle, encoder: Encoder) -> tuple[str, str]:
        is_chat = encoder.is_chat
        lead_in = ""
        # A lead-in would fall inside a thought, or keep the model from starting one.
        if not (self.prompt_template or encoder.thinks) and (self.leads_in_a_chat or not is_chat):
            lead_in = puzzle.lead_in if is_chat else f"\n{puzzle.lead_in}"
        template = self.prompt_template or "{instruction}\n\n{context}\n\n{input}"
        return template, lead_in if self.answer_prefix is None else self.answer_prefix


def require_room(length: int, room: int, encoder: Encoder) -> None:
    if length + room > encoder.max_length:
        raise ValueError(
            f"{length} tokens and {room} for the answer exceed max_model_len "
            f"({encoder.max_length}); use task.lengths up to {encoder.max_length - room}"
        )


def bury(units: list[str], needles: list[tuple[float, str]]) -> list[str]:
    """Puts each needle at its depth, from 0 at the start to 1 at the end."""
    mixed = list(units)
    for depth, needle in sorted(needles, reverse=True):
        mixed.insert(round(depth * len(units)), needle)
    return mixed


def _largest_within(build: Callable[[int], tuple[str, Prompt]], length: int) -> tuple[str, Prompt]:
    """Searches for the most units of haystack whose prompt has at most `length` tokens.

    Tokens grow almost in step with units, so interpolating takes only a few tries.
    """
    best = build(0)
    least = len(best[1].token_ids)
    if least > length:
        raise ValueError(f"the task needs task.lengths of at least {least} with this tokenizer")
    low = 0  # This many units fit, in `low_size` tokens.
    low_size = least
    high = length + 1  # This many do not fit.
    units = 8
    while length - low_size > MAX_PADDING and high - low > 1:
        units = min(max(units, low + 1), high - 1)
        built = build(units)
        size = len(built[1].token_ids)
        if size <= length:
            low = units
            low_size = size
            best = built
        else:
            high = units
        units += int((length - size) * units // max(size - least, units))
    return best


def _pad(context: str, prompt: Prompt, length: int, encoder: Encoder) -> Prompt:
    """Makes the length exact by inserting tokens of filler just before the context."""
    tokens = prompt.token_ids
    text = prompt.text or ""
    if not (missing := length - len(tokens)):
        return prompt
    before = encoder.text(text[: max(text.find(context), 0)])
    bos = encoder.tokenizer.bos_token_id
    unwritten = int(tokens[0] == bos and before[:1] != [bos])  # a BOS that the text does not show
    at = unwritten + shared_length(before, tokens[unwritten:])
    filler = encoder.text(f"{FILLER}\n" * (missing // 16 + 1))[-missing:]
    return dataclasses.replace(prompt, token_ids=tokens[:at] + filler + tokens[at:], text=None)
