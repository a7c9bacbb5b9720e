"""The adapters that an engine has read, on the host. Any thread may ask for one."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakValueDictionary

from jaxinfer.checkpoint.adapters.adapter import Adapter, fit_adapter
from jaxinfer.checkpoint.adapters.base_weights import BaseWeights
from jaxinfer.checkpoint.adapters.modules import LoraModule, read_modules
from jaxinfer.checkpoint.adapters.peft_files import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    PeftAdapter,
    read_adapter,
)
from jaxinfer.checkpoint.adapters.targets import find_targets
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import EngineConfig
from jaxinfer.config.lora import LoRARequest
from jaxinfer.runner.extras.adapter_slots import AdapterSource
from jaxinfer.utils.errors import brief, prefixing_errors

DEFAULT_MAX_RANK = 16
DEFAULT_CPU_LORAS = 16


class Adapters:
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, files: ModelFiles | None
    ) -> None:
        """`files` are those of the adapter that `model` named, which is the default one."""
        self.files = files
        self.default: Adapter | None = None  # Requests that name no adapter get it.
        self.source: AdapterSource | None = None
        self._download_dir = config.download_dir
        self._base = BaseWeights(checkpoint)
        self._by_digest: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        # By the state of their files, with the one that was used last at the end.
        self._recent: OrderedDict[Hashable, Adapter] = OrderedDict()
        self._capacity = max(config.max_cpu_loras or DEFAULT_CPU_LORAS, config.max_loras)
        self._hub_files: dict[str, ModelFiles] = {}  # The hub is asked for each commit only once.
        self._lock = threading.Lock()
        if not config.enable_lora:
            return
        with _naming(files.name if files else ""):
            modules = read_modules(read_adapter(files)) if files else {}
            ranks = (module.rank for module in modules.values())
            max_rank = config.max_lora_rank or max(DEFAULT_MAX_RANK, *ranks, 0)
            targets = find_targets(checkpoint.spec, checkpoint.family)
            self.source = AdapterSource(targets, max_rank, self._by_digest)
            if files:
                self.default = self._fit(modules)

    def get(self, request: LoRARequest | None) -> Adapter | None:
        """The engine can use an adapter for as long as anybody holds the result."""
        if request is None:
            return self.default
        if not isinstance(request, LoRARequest):
            raise ValueError(f"lora_request should be a LoRARequest or None, not {brief(request)}")
        with _naming(request.lora_name):
            return self.from_folder(request.lora_path)

    def from_folder(self, name: str) -> Adapter:
        """A folder whose files have changed is read again, so no name can stand for old weights."""
        self._require_enabled()
        with self._lock:
            files = self._hub_files.get(name) or ModelFiles(name, None, self._download_dir)
            if files.revision:
                self._hub_files[name] = files
            state = _state_of(files)
            if state not in self._recent:
                self._recent[state] = self._fit(read_modules(read_adapter(files)))
            self._recent.move_to_end(state)
            if len(self._recent) > self._capacity:
                self._recent.popitem(last=False)
            return self._recent[state]

    def from_arrays(self, adapter: PeftAdapter) -> Adapter:
        self._require_enabled()
        with self._lock:
            return self._fit(read_modules(adapter))

    def check_update(self, names: Collection[str], default: Adapter | None) -> None:
        """`default` is the default adapter that the engine would have afterwards."""
        if default and (used := default.base_names.intersection(names)):
            raise ValueError(
                f"the engine's adapter is computed from the checkpoint's {min(used)}, as DoRA and "
                "adapted embeddings are, so that weight cannot be updated"
            )

    def on_update(self, names: Collection[str]) -> None:
        """The base model's weights of these names are no longer the checkpoint's."""
        with self._lock:
            self._base.updated.update(names)
            for state, adapter in list(self._recent.items()):
                if not adapter.base_names.isdisjoint(names):
                    del self._recent[state]

    def _require_enabled(self) -> None:
        if not self.source:
            raise ValueError("adapters need an engine with enable_lora=True")

    def _fit(self, modules: Mapping[str, LoraModule]) -> Adapter:
        assert self.source
        adapter = fit_adapter(modules, self.source.targets, self._base, self.source.max_rank)
        return self._by_digest.setdefault(adapter.digest, adapter)


def _state_of(files: ModelFiles) -> Hashable:
    """It changes whenever a file does. What the hub has at a commit never changes."""
    if files.revision:
        return files.folder
    paths = (files.folder / name for name in (CONFIG_FILE, WEIGHTS_FILE))
    states = (path.stat() for path in paths if path.exists())
    return tuple((own.st_dev, own.st_ino, own.st_size, own.st_ctime_ns) for own in states)


def _naming(name: str) -> AbstractContextManager[None]:
    return prefixing_errors(f"adapter {name!r}") if name else nullcontext()
