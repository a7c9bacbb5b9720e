"""Field types and helpers that the methods' settings share."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt

from jaxinfer.config.base import Settings
from jaxinfer.utils.errors import brief
from pallas_kernels import Coding

GroupSize = Annotated[int, Field(ge=-1)]
Tile = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda tile: tile.split("x") if isinstance(tile, str) else tile),  # "128x128"
]


def one_of(*choices: Any) -> Any:
    def check(value: Any) -> Any:
        value = value.lower() if isinstance(value, str) else value
        if value not in choices:
            known = ", ".join(repr(choice) for choice in choices if choice is not None)
            raise ValueError(f"{brief(value)} is not supported; these are: {known}")
        return value

    return BeforeValidator(check)


def refuse(value: Any) -> None:
    if value:
        raise ValueError(f"{brief(value)} is not supported")


# A field of this type names a feature that is not implemented, so it must be empty.
Unsupported = Annotated[None, BeforeValidator(refuse)]
Names = Annotated[list[str], BeforeValidator(lambda names: names or [])]


class Section(Settings):
    """Settings that ignore unknown keys, since libraries also record how they calibrated."""

    model_config = ConfigDict(extra="ignore")


def matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(pattern, module))
    except re.error as error:
        raise ValueError(f"the quantization settings' pattern {brief(pattern)}: {error}") from None


def integer_coding(bits: int) -> Coding:
    return "int4" if bits == 4 else "int8"


def shared_inputs(size: int | None) -> int | None:
    """Libraries write -1 where all inputs share one scale."""
    return size if size and size > 0 else None
