"""The settings of the methods that keep less of the KV cache, or read less of it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from jaxinfer.config.base import Settings, Size, known_name_or_code, name_of_code

# Each method has these options. The defaults are its authors'.
METHODS: dict[str, dict[str, Any]] = {
    "snapkv": {"window": 32, "kernel": 5, "sinks": 0},
    "pyramidkv": {"window": 32, "kernel": 5, "beta": 20},
    "streaming_llm": {"sinks": 4},
}
OWN_METHOD = {"window": 32, "sinks": 0}
METHOD_OPTIONS = ("window", "kernel", "sinks", "beta")
MAX_WINDOW = 1024


def _refuse_ratio(value: Any) -> Any:
    if isinstance(value, float) and 0 < value < 1:
        raise ValueError(f"it counts tokens, and is no ratio like {value}")
    return value


Tokens = Annotated[Size, Field(gt=0, lt=2**30), BeforeValidator(_refuse_ratio)]


def options_of(method: Any) -> dict[str, Any]:
    return METHODS.get(method, OWN_METHOD) if isinstance(method, str) else OWN_METHOD


class KVCompression(Settings):
    """Eviction: each KV head keeps `budget` tokens, the window and the sinks included."""

    method: Any = "snapkv"  # a name, a scoring function, or a function's "module:name"
    budget: Tokens
    window: Annotated[Size, Field(ge=0, le=MAX_WINDOW)] | None = None
    kernel: Annotated[int, Field(ge=1, le=1023)] | None = None
    sinks: Annotated[Size, Field(ge=0)] | None = None
    beta: Annotated[float, Field(ge=1)] | None = None
    every: Tokens | None = None

    @field_validator("method")
    @classmethod
    def _check_method(cls, value: Any) -> Any:
        if value == "quest":
            raise ValueError("quest evicts nothing, so it is a method of sparse_decode")
        return known_name_or_code(value, METHODS)

    @field_serializer("method", when_used="json")
    def _name_method(self, value: Any) -> str:
        return name_of_code(value)

    @model_validator(mode="after")
    def _fill_in_and_check_options(self) -> Self:
        values = self.__dict__  # Assigning to a field would run this validator again.
        defaults = options_of(self.method)
        for key in METHOD_OPTIONS:
            if values[key] is None:
                values[key] = defaults.get(key)
            elif key not in defaults:
                raise ValueError(f"`{key}` does not apply to {name_of_code(self.method)}")
        window = self.window or 0
        if self.kernel and not window:
            raise ValueError(f"{self.method} needs a window of at least one query")
        if self.kernel and self.kernel % 2 == 0:
            raise ValueError(f"kernel should be odd, not {self.kernel}")
        if self.budget < (always_kept := window + (self.sinks or 0)):
            raise ValueError(
                f"the budget of {self.budget} cannot hold the window and the sinks, which are "
                f"{always_kept} tokens"
            )
        if self.every and self.every < window:
            raise ValueError(
                f"every is {self.every}, and must be at least the window of {window}, so that "
                "each cut has a window of new queries"
            )
        return self


class SparseDecode(Settings):
    """Quest: each output token reads the `budget` tokens of each KV head's likeliest pages."""

    method: Literal["quest"] = "quest"
    budget: Tokens
    dense_layers: Annotated[int, Field(ge=0)] = 0  # So many of the first layers read every page.
