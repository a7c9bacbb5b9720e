"""The date that a chat template writes into a run's prompts. It must outlast midnight."""

import datetime
from collections.abc import Iterable

from jaxinfer.config import EngineConfig
from jaxinfer.experiments.manifest import Manifest
from jaxinfer.tasks import Model
from jaxinfer.text.template_date import writes_date


def date_of(stored: Iterable[Manifest]) -> str:
    """Returns the date that a run, or any part of its sweep, began with, or else today's."""
    return min(filter(None, (manifest.prompt_date for manifest in stored)), default=today())


def today() -> str:
    return datetime.date.today().isoformat()


def with_date(engine: EngineConfig, date: str) -> EngineConfig:
    """A date that the config sets outranks this one."""
    return engine.model_copy(update={"chat_template_date": engine.chat_template_date or date})


def as_recorded(model: Model, requested: EngineConfig) -> EngineConfig:
    """Leaves out a date that no prompt has, so that runs of different days do not differ in it."""
    if writes_date(model.get_tokenizer().chat_template):
        return model.config
    return model.config.model_copy(update={"chat_template_date": requested.chat_template_date})
