"""Choosing the solved examples that go before a question."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from jaxinfer.config.base import Name, Seed, Size
from jaxinfer.experiments.tasks.source import Source
from jaxinfer.tasks import Content, as_text


class FewShot(Source):
    """Without an `input` or `prompts` of their own, the examples come from the task's input."""

    count: Annotated[Size, Field(ge=0)]
    seed: Seed = 0
    # With `random`, rows share their examples, which the prefix cache then computes once.
    select: Literal["random", "random_per_row", "first"] = "random"
    match: Name | None = None  # a column in which an example must equal the row
    format: Literal["text", "chat"] = "text"
    answer_template: Name | None = None  # By default, an example's answer is its reference.
    separator: str = "\n\n"

    def source(self, task: Source) -> Source:
        given = self.model_dump(include=set(Source.model_fields), exclude_none=True)
        if self.input is None and self.prompts is None:
            given = task.model_dump(include=set(Source.model_fields)) | given
        return Source(**given)


class Example(NamedTuple):
    question: Content
    answer: str
    group: str  # its value in the `match` column


class Examples:
    def __init__(self, settings: FewShot, examples: Iterable[Example]) -> None:
        self._settings = settings
        self._groups: dict[str, list[Example]] = defaultdict(list)
        for example in examples:
            self._groups[example.group].append(example)
        if settings.select == "random":
            for group in self._groups.values():
                random.Random(str(settings.seed)).shuffle(group)

    def before(self, question: Content, row_id: int | str, group: str) -> Content:
        """Returns the question with its examples before it."""
        examples = self._choose(question, row_id, group)
        if self._settings.format == "chat":
            return _as_turns(examples, question)
        questions = [question, *(example.question for example in examples)]
        if not all(isinstance(each, str) for each in questions):
            raise ValueError("examples for a conversation need task.few_shot.format: chat")
        solved = [spaced(str(example.question), example.answer) for example in examples]
        return self._settings.separator.join([*solved, str(question)])

    def _choose(self, question: Content, row_id: int | str, group: str) -> list[Example]:
        settings = self._settings
        pool = self._groups[group]
        candidates: Iterable[Example] = pool
        if settings.select == "random_per_row":
            candidates = _shuffled(pool, random.Random(f"{settings.seed} {row_id}"))
        # The text is compared and not the id, since a copy of the row would give its answer away.
        asked = _folded(question)
        others = (example for example in candidates if _folded(example.question) != asked)
        chosen = list(islice(others, settings.count))
        # MMLU has just five examples of a subject, so one that repeats a question costs an example.
        is_apart = bool(settings.input or settings.split)
        if (len(pool) if is_apart else len(chosen)) < settings.count:
            within = f" whose {settings.match} is {group!r}" if settings.match else ""
            raise ValueError(
                f"task.few_shot.count is {settings.count}, but there are only {len(chosen)} "
                f"examples{within} beside the row itself"
            )
        return chosen


def spaced(before: str, after: str) -> str:
    """Joins two texts with a space, unless they have one there already."""
    has_gap = not before or before[-1].isspace() or after[:1].isspace()
    return before + after if has_gap else f"{before} {after}"


def as_messages(content: Content) -> list[dict[str, str]]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _as_turns(examples: list[Example], question: Content) -> Content:
    messages = as_messages(question)
    system = messages[:1] if messages[0]["role"] == "system" else []
    turns = []
    for example in examples:
        turns += [turn for turn in as_messages(example.question) if turn["role"] != "system"]
        turns.append({"role": "assistant", "content": example.answer})
    return system + turns + messages[len(system) :]


def _shuffled(pool: list[Example], rng: random.Random) -> Iterator[Example]:
    """Shuffles only as far as it is read, so that a row's cost does not grow with the pool."""
    drawn: set[int] = set()
    while len(drawn) < len(pool):
        if (index := rng.randrange(len(pool))) not in drawn:
            drawn.add(index)
            yield pool[index]


def _folded(question: Content) -> list[str]:
    return as_text(question).casefold().split()
