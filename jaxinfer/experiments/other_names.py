"""Advice for a name that is no task or config, but that a user has reason to try."""

import importlib.util
from pathlib import Path

SHIPPED = Path(__file__).parent.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    return {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"))}


def lm_eval_advice(name: str) -> str | None:
    """Looks at the names of lm-eval's files, since importing it takes seconds."""
    spec = importlib.util.find_spec("lm_eval")
    if not spec or not spec.origin:
        return None
    tasks = Path(spec.origin).parent / "tasks"
    if not any(name in (path.stem, path.parent.name) for path in tasks.rglob("*.yaml")):
        return None
    return f"lm-eval has it: jaxinfer lm-eval --model_args pretrained=MODEL --tasks {name}"
