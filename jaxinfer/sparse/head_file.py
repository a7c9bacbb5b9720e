"""Reads and writes MInference's per-head files.

Such a file is a JSON list of layers. Each maps a head's number to [type, a, b, score], where a and
b are the sizes of its `Budget`.
"""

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


def read_budgets(path: Path, num_layers: int, num_heads: int) -> list[list[Budget]]:
    """Returns the budget of each layer and query head. Unlisted heads get MInference's default."""
    layers = _read_layers(path)
    if len(layers) != num_layers:
        raise ValueError(f"{path} is for {len(layers)} layer(s), and this model has {num_layers}")

    head_keys = [str(head) for head in range(num_heads)]
    budgets = []
    for layer, entries in enumerate(layers):
        listed = {}
        for key, entry in entries.items():
            try:
                if key not in head_keys:
                    raise ValueError(f"this model's query heads are 0 to {num_heads - 1}")
                listed[key] = _parse_budget(entry)
            except ValueError as error:
                raise ValueError(f"{path}, layer {layer}, head {brief(key)}: {error}") from None
        budgets.append([listed.get(key, UNLISTED_HEAD) for key in head_keys])

    total_heads = num_layers * num_heads
    num_unlisted = total_heads - sum(map(len, layers))
    if num_unlisted:
        logger.warning("%s leaves %d of %d heads to the default", path, num_unlisted, total_heads)
    return budgets


def format_budgets(budgets: Sequence[Sequence[Budget]], scores: Sequence[Sequence[float]]) -> str:
    """Returns the text of a per-head file, with a line for each layer."""
    names = {kind: name for name, kind in KINDS.items()}
    lines = []
    for layer_budgets, layer_scores in zip(budgets, scores, strict=True):
        entries = {
            str(head): [names[budget.kind], budget.first, budget.second, round(score, 4)]
            for head, (budget, score) in enumerate(zip(layer_budgets, layer_scores, strict=True))
        }
        lines.append(json.dumps(entries))
    return "[\n" + ",\n".join(lines) + "\n]\n"


def _read_layers(path: Path) -> list[dict[str, Any]]:
    try:
        content = json.loads(read_text(path, MAX_BYTES), object_pairs_hook=_refuse_repeated_keys)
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
    return content


def _parse_budget(entry: Any) -> Budget:
    if not isinstance(entry, list) or len(entry) not in (3, 4) or not isinstance(entry[0], str):
        raise ValueError(f"should be [type, a, b, score], not {brief(entry)}")
    name, first, second = entry[:3]
    if name not in KINDS:
        raise ValueError(f"the type {brief(name)} is not known; {suggest(name, KINDS)}")
    if KINDS[name] == Kind.BLOCK_SPARSE:
        return BLOCK_SPARSE_HEAD
    for size in (first, second):
        if type(size) not in (int, float) or not 0 <= size < 2**30 or size % 1:
            raise ValueError(f"a budget is a whole number below 2**30, not {brief(size)}")
    return Budget(KINDS[name], int(first), int(second))


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and raises KeyError for a repeated key, which `json` would accept."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise KeyError(key)
        found[key] = value
    return found
