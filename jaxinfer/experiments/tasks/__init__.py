"""The tasks, by their name in a config. A task decides what a run asks, and how it is scored."""

import inspect
from typing import Any

from jaxinfer.experiments.other_names import lm_eval_advice, shipped_configs
from jaxinfer.experiments.tasks.generate import Generate
from jaxinfer.experiments.tasks.infinitebench import InfiniteBench
from jaxinfer.experiments.tasks.multiple_choice import MultipleChoice
from jaxinfer.experiments.tasks.perplexity import Perplexity
from jaxinfer.experiments.tasks.retrieval import KeyValueRetrieval, NumberString, Passkey
from jaxinfer.experiments.tasks.ruler import SUBSETS as RULER_SUBSETS
from jaxinfer.experiments.tasks.ruler import Ruler
from jaxinfer.experiments.tasks.several_questions import SeveralQuestions
from jaxinfer.scoring.user_code import import_code, is_code
from jaxinfer.tasks import CODE_KEYS, Task
from jaxinfer.utils.errors import brief, closest

TASKS: dict[str, type[Task]] = {
    "generate": Generate,
    "multiple_choice": MultipleChoice,
    "passkey": Passkey,
    "number_string": NumberString,
    "kv_retrieval": KeyValueRetrieval,
    "several_questions": SeveralQuestions,
    "ruler": Ruler,
    "infinitebench": InfiniteBench,
    "perplexity": Perplexity,
}


def make_task(values: Any, trust_code: bool = False) -> Task:
    """Values that name the user's code are refused unless the caller vouches for them."""
    if isinstance(values, Task):
        return values
    if not isinstance(values, dict) or not isinstance(name := values.get("name"), str):
        raise ValueError(f"should be a mapping with a `name`, one of {', '.join(TASKS)}")
    for key in CODE_KEYS:
        if is_code(values.get(key)) and not trust_code:
            raise ValueError(f"task.{key} would import {brief(values[key])}, which is not trusted")
    kind = _users_task(name) if is_code(name) else TASKS.get(name)
    if kind is None:
        raise ValueError(_why_unknown(name))
    return kind(**{str(key): value for key, value in values.items()})


def _users_task(name: str) -> type[Task]:
    kind = import_code(name)
    if not (isinstance(kind, type) and issubclass(kind, Task)) or inspect.isabstract(kind):
        raise ValueError(f"{brief(name)} should be a subclass of jaxinfer.tasks.Task with `read`")
    return kind


def _why_unknown(name: str) -> str:
    if name in RULER_SUBSETS:
        return f"{name} is a part of RULER; write {{name: ruler, subset: {name}}}"
    if name in shipped_configs():
        return f"{name} is a shipped config; write `extends: {name}`, or `jaxinfer run {name}`"
    match = closest(name, TASKS)
    hint = f"choose from {', '.join(TASKS)} and module:Class, or use `jaxinfer lm-eval`"
    if match:
        hint = f"did you mean {match!r}?"
    return f"the name {brief(name)} is not known; {lm_eval_advice(name) or hint}"
