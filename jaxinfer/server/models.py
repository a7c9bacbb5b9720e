"""The names that a request's `model` can have: the model's own, and those of its adapters."""

from typing import NamedTuple

from jaxinfer.config import EngineConfig
from jaxinfer.config.lora import LoRARequest
from jaxinfer.engine.background_engine import (
    DEFAULT_MAX_RANK,
    Adapter,
    BackgroundEngine,
    own_adapter_rank,
    rank_needed_by,
)
from jaxinfer.server.errors import ApiError
from jaxinfer.server.settings import LoraModule, ServerSettings
from jaxinfer.utils.errors import brief, prefixing_errors

DEFAULT_MAX_LORAS = 4  # Each takes device memory, whether or not it is in use.


class ServedModel(NamedTuple):
    name: str
    adapter: Adapter | None
    root: str
    parent: str | None = None


class ServedModels:
    """Each adapter is read once and then held, so a name stands for the same weights throughout."""

    def __init__(self, llm: BackgroundEngine, settings: ServerSettings) -> None:
        names = settings.served_model_name or [llm.config.model]
        default = llm.adapters.get(None)
        self._by_name = {name: ServedModel(name, default, names[0]) for name in names}
        for number, module in enumerate(settings.lora_modules, start=1):
            with prefixing_errors(f"--lora-modules {module.name}"):
                adapter = llm.adapters.get(LoRARequest(module.name, number, module.path))
            parent = module.base_model_name or names[0]
            self._by_name[module.name] = ServedModel(module.name, adapter, module.path, parent)
        self.names = list(self._by_name)

    def find(self, name: str | None) -> ServedModel:
        """Raises a 404 for a name that is not served. No name means the model's first."""
        if model := self._by_name.get(name or self.names[0]):
            return model
        message = f"model: {brief(name)} is not served here, only {', '.join(self.names)}"
        raise ApiError(404, message, "model", "model_not_found")


def with_room_for(modules: list[LoraModule], engine: EngineConfig) -> EngineConfig:
    """Fills in the LoRA settings that were not given, and refuses a bad adapter before the model
    loads."""
    if not modules:
        return engine
    if "enable_lora" in engine.model_fields_set and not engine.enable_lora:
        raise ValueError("--lora-modules contradicts --no-enable-lora")
    ranks = []
    for module in modules:
        with prefixing_errors(f"--lora-modules {module.name}"):
            ranks.append(rank_needed_by(module.path, engine))
            if engine.max_lora_rank is not None and ranks[-1] > engine.max_lora_rank:
                raise ValueError(f"it needs --max-lora-rank {ranks[-1]}")
    if own_rank := own_adapter_rank(engine):
        ranks.append(own_rank)
    changes = {
        "enable_lora": True,
        "max_lora_rank": engine.max_lora_rank or max(DEFAULT_MAX_RANK, *ranks),
    }
    if "max_loras" not in engine.model_fields_set:
        changes["max_loras"] = min(len(ranks), DEFAULT_MAX_LORAS)
    return engine.model_copy(update=changes)
