"""A multiple-choice record's choices, and the letter of the one that its reference names."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, Literal

from jaxinfer.experiments.records.fields import unpacked
from jaxinfer.experiments.tasks.template import look_up
from jaxinfer.utils.errors import brief

ReferenceIs = Literal["letter", "text", "index_from_0", "index_from_1"]


def read_choices(fields: Mapping[str, Any], columns: Sequence[str]) -> list[str]:
    """One column holds a list of the choices, or several columns hold one each."""
    values = [look_up(fields, column) for column in columns]
    choices = unpacked(values[0], any_list=True) if len(columns) == 1 else values
    # A question may have fewer choices than the table has columns.
    while len(columns) > 1 and choices and choices[-1] in ("", None):
        choices.pop()
    is_list = isinstance(choices, list) and 2 <= len(choices) <= len(ascii_uppercase)
    if not is_list or not all(isinstance(choice, str | int | float) for choice in choices):
        raise ValueError(
            f"expected from 2 to 26 choices in {', '.join(map(repr, columns))}, not "
            f"{brief(choices)}; task.choices_field names a column with a list, or several columns"
        )
    return list(map(str, choices))


def letter_of(reference: str, choices: Sequence[str], reference_is: ReferenceIs | None) -> str:
    """A number may count from 0 or from 1, so it is an index only if the config says which."""
    letters = ascii_uppercase[: len(choices)]
    readings: dict[str, list[str]] = {
        "letter": [letter for letter in letters if letter == reference.strip("(). ").upper()],
        "text": [letters[n] for n, choice in enumerate(choices) if choice.strip() == reference],
    }
    for first in (0, 1):
        indices = enumerate(letters, start=first)
        readings[f"index_from_{first}"] = [
            letter for index, letter in indices if re.fullmatch(rf"{index}(\.0)?", reference)
        ]
    found = readings[reference_is] if reference_is else readings["letter"] + readings["text"]
    if not reference_is and readings["text"]:  # Among the choices 1, 2 and 3, "1" may be an index.
        found += readings["index_from_0"] + readings["index_from_1"]
    if len(set(found)) == 1:
        return found[0]
    problem = (
        f"could be the choice {' or '.join(sorted(set(found)))}" if found else "names no choice"
    )
    raise ValueError(
        f"the reference {brief(reference)} {problem} of {brief(choices)}; task.reference_is says "
        f"how to read it: {', '.join(readings)}"
    )
