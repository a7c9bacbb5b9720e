"""A type for arrays in results, which travel between hosts as JSON."""

import base64
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import PlainSerializer, PlainValidator


def _to_json(array: Any) -> tuple[tuple[int, ...], str]:
    return array.shape, base64.b64encode(array.tobytes()).decode()


def _from_json(value: Any) -> Any:
    import numpy as np  # `jaxinfer --help` must not wait for it.

    shape, data = value
    return np.frombuffer(base64.b64decode(data), np.float32).reshape(shape).copy()


if TYPE_CHECKING:
    import numpy as np

    Float32Array: TypeAlias = np.ndarray
else:
    Float32Array = Annotated[Any, PlainValidator(_from_json), PlainSerializer(_to_json)]
