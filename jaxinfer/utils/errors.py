"""Turning bad input into one line that names the cause."""

import difflib
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

_brief = reprlib.Repr()
_brief.maxstring = 60
_brief.maxother = 60
brief = _brief.repr  # This `repr` shortens long values, so that a message stays one line.
Checked = TypeVar("Checked")


class InputError(ValueError):
    """One of a call's prompts, or its parameters, cannot be served."""

    def __init__(self, position: int, count: int, problem: str) -> None:
        super().__init__(f"input {position}: {problem}" if count > 1 else problem)
        self.position = position
        self.problem = problem
        self._count = count

    def __reduce__(self) -> tuple[type, tuple[int, int, str]]:
        return InputError, (self.position, self._count, self.problem)


def check_each(check: Callable[..., Checked], *columns: Sequence[Any]) -> list[Checked]:
    """Works like `map`, but turns a ValueError into an InputError that says which input failed."""
    checked = []
    for position, row in enumerate(zip(*columns, strict=True)):
        try:
            checked.append(check(*row))
        except ValueError as error:
            raise InputError(position, len(columns[0]), str(error)) from None
    return checked


@contextmanager
def prefixing_errors(subject: str) -> Iterator[None]:
    """Starts the message of a ValueError with what it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from None


def closest(word: object, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    folded = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).lower()[:200], folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest(word: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    match = closest(word, choices)
    return f"did you mean {match!r}?" if match else f"choose from {', '.join(choices)}"


def similar_path(path: Path) -> Path | None:
    """Returns an existing path in the same folder with nearly the same name."""
    try:
        match = closest(path.name, (entry.name for entry in path.parent.iterdir()), cutoff=0.75)
    except OSError:
        return None
    return path.parent / match if match and match != path.name else None


def first_line(error: BaseException) -> str:
    """Returns the first paragraph of an error's message, on one line."""
    return " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__


def is_deeper(value: Any, levels: int) -> bool:
    """Whether parsed JSON nests arrays and objects more than `levels` deep. It never recurses."""
    level = [value] if type(value) in (dict, list) else []
    for _ in range(levels):
        groups = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    return bool(level)


def missing_file(path: Path) -> ValueError:
    similar = similar_path(path)
    hint = f"did you mean '{similar}'?" if similar else "check the path"
    return ValueError(f"there is no file '{path}'; {hint}")
