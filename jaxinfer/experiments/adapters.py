"""A run whose `engine.model` is a LoRA adapter, which names the base model."""

from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import EngineConfig


def base_and_adapter(engine: EngineConfig) -> tuple[EngineConfig, ModelFiles | None]:
    """Returns the settings that load the base, and the adapter's files if there is an adapter."""
    files = ModelFiles(engine.model, engine.revision, engine.download_dir)
    if not (files.folder / "adapter_config.json").exists():
        return engine, None
    # It imports JAX, which other runs must not wait for while their input is checked.
    from jaxinfer.checkpoint.adapters.peft_files import split_off_adapter

    return split_off_adapter(engine)


def describe_base(engine: EngineConfig) -> dict[str, str | None] | None:
    """Returns the name and the hub's commit of an adapter's base, for the manifest."""
    base, adapter = base_and_adapter(engine)
    if not adapter:
        return None
    files = ModelFiles(base.model, base.revision, base.download_dir)
    return {"model": base.model, "revision": files.revision}
