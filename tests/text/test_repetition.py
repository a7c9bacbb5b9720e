import math
import random

import pytest

from jaxinfer.text.repetition import LoopDetector

pytestmark = pytest.mark.quick

SENTENCES = "The grass is green . The sky is blue . The sun is yellow . "
PARAGRAPHS = "\n\n".join(
    f"Part {n} begins . " + SENTENCES * 2 + f"So ends part {n} ." for n in "abc"
)


def first_flag(tokens):
    """How many tokens it takes until they are looping."""
    detector = LoopDetector(seen := [])
    ids = {}
    for count, token in enumerate(tokens, start=1):
        seen.append(ids.setdefault(token, 55000 + 100 * len(ids)))
        if detector.looping():
            return count
    return None


@pytest.mark.parametrize(
    ("cycle", "repeats"), [([""], 48), (SENTENCES.split(), 4), (PARAGRAPHS.split(), 4)]
)
def test_a_cycle_is_flagged_as_soon_as_it_qualifies(cycle, repeats):
    assert first_flag(["Key", "71432", *cycle * 60]) == 2 + len(cycle) * repeats


@pytest.mark.parametrize(
    "text",
    [
        "| a | b | c | \n | --- | --- | --- | \n "
        + "".join(f"| {n} | yes | 0 | 0 | 0 | \n " for n in range(100)),
        "".join(f"{n} . Stir well and wait for one minute . \n " for n in range(100)),
        PARAGRAPHS * 3,
    ],
    ids=["table", "list", "three repeats"],
)
def test_regular_text_is_left_alone(text):
    assert first_flag(text.split(" ")) is None


def test_detector_agrees_with_the_definition():
    def by_definition(tokens):
        return any(
            tokens[-size * repeats :] == tokens[-size:] * repeats
            for size in range(1, len(tokens) // 4 + 1)
            for repeats in [max(4, math.ceil(48 / size))]
        )

    rng = random.Random(0)
    flagged = 0
    for _ in range(100):
        detector = LoopDetector(tokens := [])
        inner = rng.choices([0, 1], k=rng.randint(1, 13))
        for token in (inner * rng.randint(1, 9) + [2]) * 5:
            tokens.append(token)
            assert detector.looping() == by_definition(tokens)
            flagged += detector.looping()
    assert flagged > 1000
