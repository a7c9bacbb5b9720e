"""MInference's per-head files: for each layer, a head's number maps to [type, a, b, score]."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxinfer.config.sparse import PATTERNS
from jaxinfer.sparse.selector import Budget, Kind
from jaxinfer.utils.errors import brief, suggest
from jaxinfer.utils.text_files import read_text

logger = logging.getLogger(__name__)

MAX_BYTES = 16 << 20
KINDS = {
    "vertical_and_slash": Kind.VERTICAL_SLASH,
    "stream_llm": Kind.A_SHAPE,
    "block_sparse": Kind.BLOCK_SPARSE,
}
UNLISTED_HEAD = Budget(Kind.VERTICAL_SLASH, *PATTERNS["vertical_slash"].values())
BLOCK_SPARSE_HEAD = Budget(Kind.BLOCK_SPARSE, *PATTERNS["block_sparse"].values())


def read_budgets(path: Path, layers: int, heads: int) -> list[list[Budget]]:
    try:
        content = json.loads(read_text(path, MAX_BYTES), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for a per-head file") from None
    except KeyError as error:
        raise ValueError(f"{path} has the head {brief(error.args[0])} twice in a layer") from None
    if not isinstance(content, list) or not all(isinstance(layer, dict) for layer in content):
        raise ValueError(
            f'{path} should list layers like [{{"0": ["vertical_and_slash", 500, 700, 1]}}]'
        )
    if len(content) != layers:
        raise ValueError(f"{path} is for {len(content)} layer(s), and this model has {layers}")

    numbers = [str(number) for number in range(heads)]
    for number, layer in enumerate(content):
        for key, entry in layer.items():
            try:
                if key not in numbers:
                    raise ValueError(f"this model's query heads are 0 to {heads - 1}")
                layer[key] = _budget(entry)
            except ValueError as error:
                raise ValueError(f"{path}, layer {number}, head {brief(key)}: {error}") from None
    if unlisted := layers * heads - sum(map(len, content)):
        logger.warning("%s leaves %d of %d heads to the default", path, unlisted, layers * heads)
    return [[layer.get(key, UNLISTED_HEAD) for key in numbers] for layer in content]


def format_budgets(budgets: Sequence[Sequence[Budget]], scores: Sequence[Sequence[float]]) -> str:
    names = {kind: name for name, kind in KINDS.items()}
    layers = (
        {
            str(head): [names[kind], first, second, round(score, 4)]
            for head, ((kind, first, second), score) in enumerate(zip(*layer, strict=True))
        }
        for layer in zip(budgets, scores, strict=True)
    )
    return "[\n" + ",\n".join(map(json.dumps, layers)) + "\n]\n"


def _budget(entry: Any) -> Budget:
    if not isinstance(entry, list) or len(entry) not in (3, 4) or not isinstance(entry[0], str):
        raise ValueError(f"should be [type, a, b, score], not {brief(entry)}")
    if entry[0] not in KINDS:
        raise ValueError(f"the type {brief(entry[0])} is not known; {suggest(entry[0], KINDS)}")
    if KINDS[entry[0]] == Kind.BLOCK_SPARSE:
        return BLOCK_SPARSE_HEAD
    for size in entry[1:3]:
        if type(size) not in (int, float) or not 0 <= size < 2**30 or size % 1:
            raise ValueError(f"a budget is a whole number below 2**30, not {brief(size)}")
    return Budget(KINDS[entry[0]], int(entry[1]), int(entry[2]))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise KeyError(key)
        found[key] = value
    return found
