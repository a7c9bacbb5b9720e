"""Vectors that a request adds to the outputs of decoder layers."""

from array import array
from functools import cached_property
from math import isfinite
from typing import Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from jaxinfer.config.base import Settings
from jaxinfer.utils.errors import brief


class SteeringVector(Settings):
    """It cannot be changed, so that all copies of a request's parameters can share it."""

    model_config = ConfigDict(frozen=True)

    layer: int
    vector: tuple[float, ...] = Field(min_length=1, repr=False)
    scale: float = 1.0

    @field_validator("vector", mode="before")
    @classmethod
    def _accept_any_array(cls, value: Any) -> Any:
        shape = tuple(getattr(value, "shape", (0,)))
        if len(shape) != 1:
            raise ValueError(f"should have one axis, not the shape {brief(shape)}")
        return value.tolist() if hasattr(value, "tolist") else value

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if not all(map(isfinite, array("f", self.scaled))):
            raise ValueError("the vector times its scale is too large for float32")
        return self

    @cached_property
    def scaled(self) -> bytes:
        """What is added, in float32."""
        return array("f", [self.scale * value for value in self.vector]).tobytes()
