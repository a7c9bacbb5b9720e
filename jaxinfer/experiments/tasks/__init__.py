"""The tasks, by their name in a config. A task decides what a run asks, and how it is scored."""

from typing import Any

from jaxinfer.experiments.tasks.base import Task
from jaxinfer.experiments.tasks.generate import Generate
from jaxinfer.experiments.tasks.infinitebench import InfiniteBench
from jaxinfer.experiments.tasks.perplexity import Perplexity
from jaxinfer.experiments.tasks.retrieval import KeyValueRetrieval, NumberString, Passkey
from jaxinfer.experiments.tasks.ruler import SUBSETS as RULER_SUBSETS
from jaxinfer.experiments.tasks.ruler import Ruler
from jaxinfer.utils.errors import brief, suggest

TASKS: dict[str, type[Task]] = {
    "generate": Generate,
    "passkey": Passkey,
    "number_string": NumberString,
    "kv_retrieval": KeyValueRetrieval,
    "ruler": Ruler,
    "infinitebench": InfiniteBench,
    "perplexity": Perplexity,
}


def make_task(values: Any) -> Task:
    if isinstance(values, Task):
        return values
    if not isinstance(values, dict) or not isinstance(name := values.get("name"), str):
        raise ValueError(f"should be a mapping with a `name`, one of {', '.join(TASKS)}")
    if name in RULER_SUBSETS:
        raise ValueError(f"{name} is a part of RULER; write {{name: ruler, subset: {name}}}")
    if name not in TASKS:
        raise ValueError(f"the name {brief(name)} is not known; {suggest(name, TASKS)}")
    return TASKS[name](**{str(key): value for key, value in values.items()})
