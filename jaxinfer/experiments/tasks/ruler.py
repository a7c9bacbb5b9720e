"""RULER's needle, variable-tracking and word-frequency tasks."""

import dataclasses
import functools
import hashlib
import math
import random
import string
from collections.abc import Callable, Iterator
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import field_validator, model_validator

from jaxinfer.config.base import Name
from jaxinfer.experiments.tasks.base import OneOrMore
from jaxinfer.experiments.tasks.retrieval import random_uuid
from jaxinfer.experiments.tasks.synthetic import FILLER, Puzzle, Synthetic, bury
from jaxinfer.experiments.tasks.words import made_up_words, read_sentences, word_pair
from jaxinfer.scoring import benchmarks
from jaxinfer.tasks import Row
from jaxinfer.utils.errors import brief, suggest

Draw = Callable[[random.Random], str]


def _number(rng: random.Random) -> str:
    return str(rng.randrange(10**6, 10**7))


class Needles(NamedTuple):
    haystack: str  # filler, essays or needles
    key: Draw = word_pair
    value: Draw = _number
    keys: int = 1
    values: int = 1  # for each key
    queries: int = 1


NEEDLES = {
    "niah_single_1": Needles("filler"),
    "niah_single_2": Needles("essays"),
    "niah_single_3": Needles("essays", value=random_uuid),
    "niah_multikey_1": Needles("essays", keys=4),
    "niah_multikey_2": Needles("needles"),
    "niah_multikey_3": Needles("needles", random_uuid, random_uuid),
    "niah_multivalue": Needles("essays", values=4),
    "niah_multiquery": Needles("essays", keys=4, queries=4),
}
# Each subset has this cap on the tokens of an answer.
SUBSETS = dict.fromkeys(NEEDLES, 128) | {"vt": 64, "cwe": 160, "fwe": 64}
HOPS = 4
COMMON_WORDS = 10


class Ruler(Synthetic):
    subset: OneOrMore[str]
    haystack: Name | None = None

    leads_in_a_chat: ClassVar[bool] = True

    @field_validator("subset")
    @classmethod
    def _known_subsets(cls, names: list[str]) -> list[str]:
        for name in names:
            if name not in (*SUBSETS, "all"):
                raise ValueError(f"{brief(name)} is not known; {suggest(name, SUBSETS)}")
        return list(SUBSETS) if "all" in names else names

    @model_validator(mode="after")
    def _check_haystack(self) -> Self:
        for name in self.subset:
            if name in NEEDLES and NEEDLES[name].haystack == "essays" and not self.haystack:
                raise ValueError(f"{name} hides in essays; name a text file with task.haystack")
        return self

    @functools.cached_property
    def _sentences(self) -> list[str]:
        return read_sentences(Path(self.haystack)) if self.haystack else []

    def token_cap(self) -> int | None:
        caps = {SUBSETS[name] for name in self.subset}
        return caps.pop() if len(caps) == 1 else None

    def read(self) -> Iterator[Row]:
        # Changing the essays changes the rows, and so the experiment.
        essays = hashlib.sha256(" ".join(self._sentences).encode()).hexdigest()
        for name in self.subset:
            needles = NEEDLES.get(name)
            has_depth = needles is not None and needles.values * needles.queries == 1
            for row in self.grid(f"{name}-", {"subset": name}, SUBSETS[name], has_depth):
                yield dataclasses.replace(row, content=essays)

    def puzzle(self, row: Row, rng: random.Random) -> Puzzle:
        match name := row.labels["subset"]:
            case "vt":
                return _variable_tracking(rng)
            case "cwe":
                return _common_words(rng, row.labels["length"])
            case "fwe":
                return _frequent_words(rng, row.labels["length"])
        return _needles(NEEDLES[name], rng, row.labels.get("depth"), self._sentences)

    def score(self, row: Row, text: str) -> float:
        return benchmarks.share_found(text, row.ground_truth)


def _needles(kind: Needles, rng: random.Random, depth: float | None, essays: list[str]) -> Puzzle:
    noun = "number" if kind.value is _number else "code"
    keys = _distinct(kind.key, rng, kind.keys)
    values = _distinct(kind.value, rng, kind.keys * kind.values)
    pairs = list(zip(cycle(keys), values))
    depths = [rng.random() for _ in pairs]
    depths[0] = depths[0] if depth is None else depth
    others_seed = rng.random()

    def needle(key: str, value: str) -> str:
        return f"A secret {noun} for {key} is {value}."

    def distractors() -> Iterator[str]:
        others = random.Random(others_seed)
        while True:
            if (key := kind.key(others)) not in keys:
                yield needle(key, kind.value(others))

    def context(count: int) -> str:
        units: Any = {"filler": cycle([FILLER]), "essays": cycle(essays), "needles": distractors()}
        needles = [(at, needle(*pair)) for at, pair in zip(depths, pairs, strict=True)]
        separator = " " if kind.haystack == "essays" else "\n"
        return separator.join(bury(list(islice(units[kind.haystack], count)), needles))

    asked = keys[: kind.queries]
    answers = [value for key, value in pairs if key in asked]
    query = " and ".join(filter(None, [", ".join(asked[:-1]), asked[-1]]))
    what, verb = (f"secret {noun}s", "are") if len(answers) > 1 else (f"secret {noun}", "is")
    return Puzzle(
        f"Secret {noun}s are hidden in the text below. Note them, because you will be asked.",
        context,
        f"According to the text, what {verb} the {what} for {query}?",
        f"The {what} for {query} {verb}",
        query,
        answers,
    )


def _variable_tracking(rng: random.Random) -> Puzzle:
    def name(rng: random.Random) -> str:
        return "".join(rng.choices(string.ascii_uppercase, k=5))

    def chain(names: list[str], value: int) -> list[str]:
        return [f"LET {new} = {old}" for old, new in pairwise([value, *names])]

    all_names = _distinct(name, rng, 2 * (HOPS + 1))
    names = all_names[: HOPS + 1]
    shown_names = all_names[HOPS + 1 :]  # These are for the worked example.
    value, shown_value = rng.sample(range(10**4, 10**5), 2)
    places = sorted(rng.random() for _ in names)
    needles = list(zip(places, chain(names, value), strict=True))
    example = "\n".join(chain(shown_names, shown_value))
    return Puzzle(
        "The text below assigns values to variables. Follow the assignments.\n\n"
        f"Example:\n{example}\nThe variables that hold {shown_value} are "
        f"{', '.join(shown_names)}.\n\nNow the text:",
        lambda count: "\n".join(bury([FILLER] * count, needles)),
        f"Which variables hold the value {value}?",
        f"The {len(names)} variables that hold {value} are",
        str(value),
        names,
    )


def _common_words(rng: random.Random, length: int) -> Puzzle:
    common_repeats = 30 if length >= 4096 else 6
    rare_repeats = 3 if length >= 4096 else 1
    seed = rng.random()
    words = list(islice(made_up_words(random.Random(seed)), COMMON_WORDS + 4))
    common = words[:COMMON_WORDS]
    shown = words[COMMON_WORDS:]

    def numbered(items: list[str]) -> str:
        return " ".join(f"{number}. {word}" for number, word in enumerate(items, start=1))

    def context(count: int) -> str:
        others = islice(made_up_words(random.Random(seed)), len(words), len(words) + count)
        items = common * common_repeats + list(others) * rare_repeats
        random.Random(seed).shuffle(items)
        return numbered(items)

    example = numbered([shown[index] for index in (0, 1, 2, 1, 0, 3, 0, 1)])
    return Puzzle(
        "In the numbered list below, some words come up far more often than the rest.\n\n"
        f"Example: {example}\nThe 2 most common words are {shown[0]}, {shown[1]}.\n\nNow the list:",
        context,
        f"Which {COMMON_WORDS} words are the most common in the list?",
        f"The {COMMON_WORDS} most common words are",
        "",
        common,
    )


def _frequent_words(rng: random.Random, length: int) -> Puzzle:
    """The word of rank k takes a share of 1 / (k² ζ(2)). The commonest is mere dots."""
    words = ["...", *islice(made_up_words(rng), max(length // 50, 5) - 1)]
    seed = rng.random()

    def context(count: int) -> str:
        total = (count + 128) * 6 / math.pi**2  # With fewer, ranks 4 and 5 would tie.
        items = [word for k, word in enumerate(words, start=1) for _ in range(int(total / k**2))]
        random.Random(seed).shuffle(items)
        return " ".join(items)

    return Puzzle(
        "The text below is in a code. Count how often each word occurs, and ignore the dots.",
        context,
        "Which three words occur most often, apart from the dots?",
        "The three most frequent words are",
        "",
        words[1:4],
    )


def _distinct(draw: Draw, rng: random.Random, count: int) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < count:
        found[draw(rng)] = None
    return list(found)
