"""Needle-in-a-haystack tasks, modelled on InfiniteBench's three retrieval tasks."""

import json
import random
import string
import uuid

from jaxinfer.experiments.tasks.synthetic import FILLER, Puzzle, Synthetic, bury
from jaxinfer.scoring import benchmarks
from jaxinfer.tasks import Row


class Passkey(Synthetic):
    def token_cap(self) -> int:
        return 24

    def puzzle(self, row: Row, rng: random.Random) -> Puzzle:
        return _digits_in_filler("pass key", "".join(rng.choices(string.digits, k=5)), row)

    def score(self, row: Row, text: str) -> float:
        return benchmarks.first_digits(text, row.ground_truth)


class NumberString(Passkey):
    """The needle has ten digits with runs of equal ones, which are harder to copy."""

    def token_cap(self) -> int:
        return 32

    def puzzle(self, row: Row, rng: random.Random) -> Puzzle:
        digits = rng.choices(string.digits, k=5)
        for _ in range(5):
            place = rng.randrange(len(digits))
            digits.insert(place, digits[place])
        return _digits_in_filler("secret number", "".join(digits), row)


class KeyValueRetrieval(Synthetic):
    def token_cap(self) -> int:
        return 112  # An answer often repeats the key, and a UUID can take a token a character.

    def puzzle(self, row: Row, rng: random.Random) -> Puzzle:
        key = random_uuid(rng)
        value = random_uuid(rng)
        others_seed = rng.random()

        def context(count: int) -> str:
            others = random.Random(others_seed)
            pairs = [_pair(random_uuid(others), random_uuid(others)) for _ in range(count)]
            return "{" + ", ".join(bury(pairs, [(row.labels["depth"], _pair(key, value))])) + "}"

        return Puzzle(
            "Below is a JSON object. You will be asked for the value of one of its keys.",
            context,
            f'What is the value of the key "{key}"? Answer with the value only.',
            f'The value of the key "{key}" is',
            key,
            [value],
        )

    def score(self, row: Row, text: str) -> float:
        return benchmarks.whole_words(text, row.ground_truth)


def random_uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _pair(key: str, value: str) -> str:
    return json.dumps({key: value})[1:-1]


def _digits_in_filler(name: str, digits: str, row: Row) -> Puzzle:
    needle = f"The {name} is {digits}. Note this down: {digits} is the {name}."
    size = {5: "five", 10: "ten"}[len(digits)]
    return Puzzle(
        f"A {size}-digit {name} is hidden somewhere in the long text below. Find it, because you "
        "will be asked.",
        lambda count: "\n".join(bury([FILLER] * count, [(row.labels["depth"], needle)])),
        f"Which number is the {name}? Answer with the number only.",
        f"The {name} is",
        name,
        [digits],
    )
