"""Turning bad input into one line that names the cause."""

import difflib
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60
brief = _brief.repr
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([kmg])(?:i?b)?")


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _expand_size(value: Any) -> Any:
    """32k, 7.5K, 1M and 4GiB count in powers of 1024, as context lengths are quoted."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip().lower())):
        return round(float(size[1]) * 1024 ** ("kmg".index(size[2]) + 1))
    return value


Name = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Size = Annotated[int, BeforeValidator(_expand_size)]
ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Checked = TypeVar("Checked")


class InputError(ValueError):
    """One of a call's prompts, or its parameters, cannot be served."""

    def __init__(self, position: int, count: int, problem: str) -> None:
        super().__init__(f"input {position}: {problem}" if count > 1 else problem)
        self.position, self.problem = position, problem
        self._count = count

    def __reduce__(self) -> tuple[type, tuple[int, int, str]]:
        return InputError, (self.position, self._count, self.problem)


def check_each(check: Callable[..., Checked], *columns: Sequence[Any]) -> list[Checked]:
    """As `map`, and a refusal says which input it is about."""
    checked = []
    for position, row in enumerate(zip(*columns, strict=True)):
        try:
            checked.append(check(*row))
        except ValueError as error:
            raise InputError(position, len(columns[0]), str(error)) from None
    return checked


class Settings(BaseModel):
    """Keyword arguments or a section of a file, checked when made and when assigned to."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        with _one_line_errors():
            super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        type(self)(**self.__dict__ | {name: value})  # so that a refused value does not stick
        super().__setattr__(name, value)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        strict = cls.model_config["extra"] == "forbid"
        for key in values if strict and isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {brief(key)}; {suggest(key, cls.model_fields)}")
        return values


def closest(word: object, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    folded = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).lower()[:200], folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def suggest(word: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    match = closest(word, choices)
    return f"did you mean {match!r}?" if match else f"choose from {', '.join(choices)}"


def similar_path(path: Path) -> Path | None:
    """An existing neighbour with nearly the same name."""
    try:
        match = closest(path.name, (entry.name for entry in path.parent.iterdir()), cutoff=0.75)
    except OSError:
        return None
    return path.parent / match if match and match != path.name else None


def first_line(error: BaseException) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as failure:
        error = failure.errors()[0]
        if error["type"] == "value_error":
            problem = str(error["ctx"]["error"])
        elif error["type"] == "missing":
            problem = "a value is required"
        elif error["type"] == "literal_error":
            choices = re.split(", | or ", error["ctx"]["expected"].replace("'", ""))
            problem = f"{brief(error['input'])} is not known; {suggest(error['input'], choices)}"
        elif error["type"] == "model_type":
            problem = f"should be a mapping of keys to values, not {brief(error['input'])}"
        else:
            problem = f"{error['msg'].removeprefix('Input ')}, not {brief(error['input'])}"
        where = ".".join(map(str, error["loc"]))
        raise ValueError(f"{where}: {problem}" if where else problem) from None


def is_deeper(value: Any, levels: int) -> bool:
    """Whether parsed JSON has more levels of arrays and objects."""
    level = [value] if type(value) in (dict, list) else []
    for _ in range(levels):
        groups = (own.values() if type(own) is dict else own for own in level)
        level = [item for group in groups for item in group if type(item) in (dict, list)]
    return bool(level)
