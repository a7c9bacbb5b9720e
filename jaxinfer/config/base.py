"""The base class of all settings, and the kinds of value that they share."""

import datetime
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from jaxinfer.config import vllm_arguments
from jaxinfer.utils.errors import brief, suggest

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


def _date_as_text(value: Any) -> str:
    """Takes a `date` too. Settings hold text, since they are stored and sent as JSON."""
    try:
        return datetime.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError(f"should be a date like 2026-01-31, not {brief(value)}") from None


def known_name_or_code(value: Any, names: Collection[str]) -> Any:
    """Accepts one of `names`, or a user's function, itself or as `module:function`."""
    if isinstance(value, str) and ":" not in value and value not in names:
        raise ValueError(
            f"{brief(value)} is not known; {suggest(value, [*names, 'module:function'])}"
        )
    if not (isinstance(value, str) or callable(value)):
        raise ValueError(f"should be a name or a function, not {brief(value)}")
    return value


def name_of_code(value: Any) -> str:
    """A function as `module:name`, since settings are stored and sent as JSON."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return value if isinstance(value, str) else f"{named.__module__}:{named.__qualname__}"


Date = Annotated[str, BeforeValidator(_date_as_text)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Size = Annotated[int, BeforeValidator(_expand_size)]
ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Positive = Annotated[Size, Field(gt=0)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]


class Settings(BaseModel):
    """Validates keyword arguments or a section of a file, on creation and on assignment."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        with _one_line_errors():
            super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        # A copy is validated first, since pydantic keeps a value that a model validator refuses.
        if not name.startswith("_"):
            fields = {key: self.__dict__[key] for key in type(self).model_fields}
            type(self)(**fields | {name: value})
            if name not in fields and name in vllm_arguments.SETTINGS.get(type(self).__name__, ()):
                return
        super().__setattr__(name, value)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        """An argument of vLLM's that changes nothing is dropped, so it is never stored."""
        if cls.model_config["extra"] != "forbid" or not isinstance(values, dict):
            return values
        from_vllm = vllm_arguments.SETTINGS.get(cls.__name__, {})
        fields = cls.model_fields
        for key, value in values.items():
            if key in fields:
                continue
            if key not in from_vllm:
                raise ValueError(f"unknown key {brief(key)}; {suggest(key, fields)}")
            from_vllm[key].check(key, value)
        return {key: value for key, value in values.items() if key in fields}


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """Rewords pydantic's report as one line, with the key, the value and what is wrong."""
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
