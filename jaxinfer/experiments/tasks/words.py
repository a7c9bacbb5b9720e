"""Words and sentences for RULER's haystacks."""

import random
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from jaxinfer.utils.text_files import read_text

MAX_SENTENCE_CHARACTERS = 400

_ADJECTIVES = (  # noqa: SIM905
    "able ancient bitter bold brave bright brisk calm careful clever cloudy crisp curious distant "
    "dusty eager early faint famous fierce fresh gentle golden grand hollow honest humble jolly "
    "keen lively lonely loyal lucky merry modest narrow nimble noble patient plain polite proud "
    "quiet rapid rough rusty shiny silent sleepy smooth steady stormy sunny swift tender tidy "
    "vast warm wild wise"
).split()
_NOUNS = (  # noqa: SIM905
    "anchor apple badger basket beacon bridge cabin candle canyon castle cellar comet cottage "
    "desert dolphin engine falcon feather forest fountain garden glacier hammer harbor helmet "
    "island jacket kettle ladder lantern lemon magnet meadow mirror orchard otter palace pebble "
    "pencil pillow planet rabbit ribbon rocket saddle shovel spider statue tailor temple thunder "
    "tiger tower tunnel valley violin wagon walnut window wizard"
).split()
_SYLLABLES = [consonant + vowel for consonant in "bcdfghjklmnprstvwz" for vowel in "aeiou"]


def nouns(rng: random.Random, count: int) -> list[str]:
    """They are distinct."""
    if count > len(_NOUNS):
        raise ValueError(f"the task has words for {len(_NOUNS)} questions, not for {count}")
    return rng.sample(_NOUNS, count)


def word_pair(rng: random.Random) -> str:
    return f"{rng.choice(_ADJECTIVES)}-{rng.choice(_NOUNS)}"


def made_up_words(rng: random.Random) -> Iterator[str]:
    """Yields distinct words of six letters each, so that none is found inside another."""
    seen: set[str] = set()
    while len(seen) < len(_SYLLABLES) ** 3 // 2:
        if (word := "".join(rng.choices(_SYLLABLES, k=3))) not in seen:
            seen.add(word)
            yield word


def read_sentences(path: Path) -> list[str]:
    sentences: list[str] = []
    text = " ".join(read_text(path).split())
    for sentence in re.split(r"(?<=[.!?]) |(?<=\u3002)", text):
        too_long = len(sentence) > MAX_SENTENCE_CHARACTERS
        sentences += textwrap.wrap(sentence, MAX_SENTENCE_CHARACTERS) if too_long else [sentence]
    if not any(sentences):
        raise ValueError(f"{path} has no text")
    return [sentence for sentence in sentences if sentence]
