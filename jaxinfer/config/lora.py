"""How a request names a LoRA adapter."""

from typing import Any

from pydantic import ConfigDict

from jaxinfer.config.base import Name, Settings

_IN_ORDER = ("lora_name", "lora_int_id", "lora_path")


class LoRARequest(Settings):
    """The names are vLLM's. An adapter is known by its content, so the name and id are labels."""

    model_config = ConfigDict(frozen=True)

    lora_name: Name
    lora_int_id: int
    lora_path: Name  # A folder that PEFT saved, or a hub name.
    base_model_name: str | None = None  # This has no effect.
    load_inplace: bool = False  # Nor has this, since a folder that has changed is read again.

    def __init__(self, *in_order: Any, **values: Any) -> None:
        if len(in_order) > len(_IN_ORDER):
            raise ValueError("name the arguments after lora_name, lora_int_id and lora_path")
        super().__init__(**dict(zip(_IN_ORDER, in_order, strict=False)), **values)
