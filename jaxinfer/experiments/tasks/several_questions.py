"""Several questions about one context, as in SCBench's multi-request mode.

A method that evicts by the last queries looks good when those are the question. Here the context
ends before the question, so every question meets the same cache, which was cut without it.
"""

import dataclasses
import random
import string
from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from jaxinfer.config.base import Positive
from jaxinfer.experiments.tasks.base import shared_length
from jaxinfer.experiments.tasks.synthetic import FILLER, Puzzle, Synthetic, bury, require_room
from jaxinfer.experiments.tasks.words import nouns
from jaxinfer.outputs import Prompt
from jaxinfer.scoring import benchmarks
from jaxinfer.tasks import Encoder, Row


class SeveralQuestions(Synthetic):
    """A context hides a code at each of `depths`, and a row asks for one of them."""

    samples: Positive = Field(default=4)  # contexts for each length
    # It lets the methods see the question, to show how much that flatters them.
    question_in_context: bool = False

    leads_in_a_chat: ClassVar[bool] = True

    def token_cap(self) -> int:
        return 16

    def read(self) -> Iterator[Row]:
        for context in self.grid("", {}, self.token_cap(), has_depth=False):
            for number, depth in enumerate(self.depths):
                labels = context.labels | {"depth": depth}
                yield dataclasses.replace(context, id=f"{context.id}-{number}", labels=labels)

    def puzzle(self, row: Row, rng: random.Random) -> Puzzle:
        return self._puzzles(rng)[self.depths.index(row.labels["depth"])]

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        """The first question's prompt has the exact length, and the others have its context."""
        context_id, _, number = str(row.id).rpartition("-")
        puzzles = self._puzzles(self._rng(context_id, seed))
        puzzle = puzzles[int(number)]
        require_room(row.labels["length"], row.max_tokens or 1, encoder)
        first = self._prompt_of_length(puzzles[0], row.labels["length"], encoder)
        context = first.token_ids[: -len(self._after_context(puzzles[0], encoder))]
        token_ids = context + self._after_context(puzzle, encoder)
        require_room(len(token_ids), row.max_tokens or 1, encoder)
        context_tokens = None if self.question_in_context else len(context)
        row = dataclasses.replace(row, ground_truth=puzzle.answers, context_tokens=context_tokens)
        return row, dataclasses.replace(first, token_ids=token_ids, text=None)

    def score(self, row: Row, text: str) -> float:
        return benchmarks.first_digits(text, row.ground_truth)

    def _puzzles(self, rng: random.Random) -> list[Puzzle]:
        codes = {
            noun: "".join(rng.choices(string.digits, k=5)) for noun in nouns(rng, len(self.depths))
        }
        sentences = [f"The code of the {noun} is {code}." for noun, code in codes.items()]
        needles = list(zip(self.depths, sentences, strict=True))
        return [
            Puzzle(
                "The long text below gives the codes of several things. You will be asked for one.",
                lambda count: "\n".join(bury([FILLER] * count, needles)),
                f"What is the code of the {noun}?",
                f"The code of the {noun} is",
                noun,
                [code],
            )
            for noun, code in codes.items()
        ]

    def _after_context(self, puzzle: Puzzle, encoder: Encoder) -> list[int]:
        """The tokens of the question and of what follows it, whatever the haystack's size."""
        unasked = dataclasses.replace(puzzle, question="", query="", lead_in="")
        context, asked = self._context_and_prompt(puzzle, encoder, 0)
        _, blank = self._context_and_prompt(unasked, encoder, 0)
        text = asked.text or ""
        if shared_length(text, blank.text or "") < text.find(context) + len(context):
            raise ValueError("task.prompt_template must put the question after {context}")
        if not (after := asked.token_ids[shared_length(asked.token_ids, blank.token_ids) :]):
            raise ValueError("task.prompt_template must hold the question, as {question}")
        return after
