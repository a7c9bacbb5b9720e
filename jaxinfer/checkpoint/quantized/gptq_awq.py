"""The settings of GPTQ and AWQ, which share the names of their tensors."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from jaxinfer.checkpoint.quantized.fields import (
    GroupSize,
    Names,
    Unsupported,
    integer_coding,
    matches,
    one_of,
    refuse,
    shared_inputs,
)
from jaxinfer.checkpoint.quantized.methods import LM_HEAD, Layout, Quantization, Scheme


class Gptq(Quantization):
    bits: Annotated[int, one_of(4, 8)] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    desc_act: bool = False
    sym: bool = False  # Without this key, the stored zero points are used.
    format: Annotated[str, one_of("gptq", "gptq_v2")] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    # A config may have both keys, and then `format` must be a supported one too.
    second_format: Annotated[str, one_of("gptq", "gptq_v2")] = Field("gptq", alias="format")
    pack_dtype: Annotated[str, one_of("int32")] = "int32"
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None
    meta: dict[str, Any] | None = None
    is_marlin_format: Unsupported = None
    adapter: Unsupported = None
    rotation: Unsupported = None

    def scheme(self, module: str) -> Scheme | None:
        if module.endswith(LM_HEAD) and not self.lm_head:
            return None
        settings = self._with_dynamic_rule(module)
        if settings is None:
            return None
        layout: Layout = "gptq_v2"
        if settings.format == "gptq":
            by_gptqmodel = "gptqmodel" in str((self.meta or {}).get("quantizer"))
            layout = "gptq" if by_gptqmodel else "autogptq"
        coding = integer_coding(settings.bits)
        return Scheme(
            layout, coding, shared_inputs(settings.group_size), settings.sym, settings.desc_act
        )

    def _with_dynamic_rule(self, module: str) -> "Gptq | None":
        """Applies the first `dynamic` rule that matches. Returns None if it excludes the module."""
        for pattern, changes in (self.dynamic or {}).items():
            if not matches(pattern.removeprefix("+:").removeprefix("-:"), module):
                continue
            if pattern.startswith("-:") or changes is False:
                return None
            try:
                return Gptq(**self.model_dump() | (changes if isinstance(changes, dict) else {}))
            except ValueError as error:
                raise ValueError(f"the `dynamic` rule for {module}: {error}") from None
        return self


def _refuse_llm_awq(backend: Any) -> None:
    """llm-awq packs its weights in another way. Any other backend only names a kernel."""
    if backend == "llm-awq":
        refuse(backend)


class Awq(Quantization):
    bits: Annotated[int, one_of(4)] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[str, one_of("gemm")] = Field(
        "gemm", validation_alias=AliasChoices("version", "format")
    )
    backend: Annotated[None, BeforeValidator(_refuse_llm_awq)] = None
    modules_to_not_convert: Names = Field(default=[])

    def scheme(self, module: str) -> Scheme | None:
        if module.endswith(LM_HEAD) or any(name in module for name in self.modules_to_not_convert):
            return None
        return Scheme("awq", "int4", shared_inputs(self.group_size), symmetric=False)
