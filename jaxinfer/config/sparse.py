"""The settings of sparse prefill."""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from jaxinfer.config.base import Name, Settings, Size, known_name_or_code, name_of_code
from jaxinfer.utils.errors import brief, first_line

SEGMENT_MULTIPLE = 128
DEFAULT_SEGMENT = 8192
# Each pattern has these budgets, with the defaults that its authors published.
PATTERNS: dict[str, dict[str, Any]] = {
    "vertical_slash": {"vertical": 1000, "slash": 6096},
    "a_shape": {"sinks": 128, "local": 3968},
    "tri_shape": {"sinks": 128, "local": 3968, "last": 100},
    "block_sparse": {"blocks": 100},
    "xattention": {"threshold": 0.9, "stride": 8},
    "flexprefill": {"gamma": 0.9, "tau": 0.1, "min_budget": 1024},
}
BUDGET_KEYS = list(dict.fromkeys(key for budgets in PATTERNS.values() for key in budgets))

Count = Annotated[Size, Field(ge=0, lt=2**30)]


def budgets_of(pattern: Any) -> dict[str, Any]:
    return PATTERNS.get(pattern, {}) if isinstance(pattern, str) else {}


class SparseAttention(Settings):
    """`pattern` applies to every head. `config` names a MInference file with one for each head."""

    pattern: Any = None  # a name, a function, or a function's "module:name"
    config: Name | None = None
    vertical: Count | None = None
    slash: Count | None = None
    sinks: Count | None = None
    local: Count | None = None
    last: Count | None = None
    blocks: Count | None = None
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    stride: Literal[4, 8, 16] | None = None
    gamma: Annotated[float, Field(gt=0, le=1)] | None = None
    tau: Annotated[float, Field(ge=0, le=1)] | None = None
    min_budget: Count | None = None
    min_tokens: Count | None = None  # by default, where sparse starts to win on the device
    segment: Annotated[Count, Field(gt=0, multiple_of=SEGMENT_MULTIPLE)] = DEFAULT_SEGMENT
    measure_mass: bool = False

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, value: Any) -> Any:
        return None if value is None else known_name_or_code(value, PATTERNS)

    @field_serializer("pattern", when_used="json-unless-none")
    def _name_pattern(self, value: Any) -> str:
        return name_of_code(value)

    @model_validator(mode="after")
    def _fill_in_default_budgets(self) -> Self:
        if self.pattern is not None and self.config:
            raise ValueError("give `pattern` or `config`, not both")
        values = self.__dict__  # Assigning to a field would run this validator again.
        if self.pattern is None and not self.config:
            values["pattern"] = "vertical_slash"
        defaults = budgets_of(self.pattern)
        for key in BUDGET_KEYS:
            if values[key] is None:
                values[key] = defaults.get(key)
            elif key not in defaults:
                owners = " or ".join(repr(name) for name in PATTERNS if key in PATTERNS[name])
                raise ValueError(f"`{key}` applies only with pattern {owners}")
        return self

    def applies_to(self, prompt_length: int) -> bool:
        return prompt_length >= (self.min_tokens or 0)

    def custom_pattern(self) -> Callable[..., Any] | None:
        """Returns the user's pattern function, imported if need be, or None for a built-in one."""
        if not isinstance(self.pattern, str):
            return self.pattern
        if self.pattern in PATTERNS:
            return None
        try:
            return pkgutil.resolve_name(self.pattern)
        except Exception as error:  # Importing runs the user's module, which may raise anything.
            raise ValueError(
                f"sparse_attention: cannot import {brief(self.pattern)} ({first_line(error)}); "
                "write it as module:function, with the module installed or on PYTHONPATH"
            ) from error

    def custom_pattern_hash(self) -> str | None:
        """Hashes the source file of the user's pattern."""
        if not (pattern := self.custom_pattern()):
            return None
        module = inspect.getmodule(pattern)
        if isinstance(self.pattern, str):
            # The named module is preferred, since that of a `partial` is the standard library's.
            module = sys.modules[self.pattern.partition(":")[0]]
        path = Path(getattr(module, "__file__", None) or "")
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
