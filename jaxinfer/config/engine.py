"""What a user can set for an engine."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from jaxinfer.config.base import Date, Name, Positive, Seed, Settings, Size, name_of_code
from jaxinfer.config.kv_cache import KVCompression, SparseDecode
from jaxinfer.config.paths import GENERATION_CONFIG_NAMES
from jaxinfer.config.sparse import SparseAttention
from jaxinfer.config.speculation import Speculation

_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}


# The first two round at load. The rest are vLLM's names, and only confirm what is stored.
Quantization = Literal[
    "int4", "int8", "gptq", "gptq_marlin", "awq", "awq_marlin", "compressed-tensors", "fp8",
    "fbgemm_fp8", "modelopt", "mxfp4",
]  # fmt: skip

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class Cluster(Settings):
    """Arguments of `jax.distributed.initialize`. JAX finds missing ones, from Slurm for example."""

    coordinator_address: Annotated[str, Field(pattern=r"^.+:\d+$")] | None = None
    num_processes: Positive | None = None
    process_id: Annotated[int, Field(ge=0)] | None = None
    local_device_ids: list[int] | None = None
    initialization_timeout: Positive = 300
    heartbeat_timeout_seconds: Positive = 30


class EngineConfig(Settings):
    """The arguments of `LLM`. Where the default is None, the model or the device decides."""

    model: Name = Field(description="a hub name or a folder")
    revision: str | None = Field(default=None, description="a branch, tag or commit on the hub")
    tokenizer: Name | None = Field(default=None, description="another hub name or folder")
    tokenizer_revision: str | None = Field(default=None, description="the tokenizer's, on the hub")
    download_dir: Name | None = Field(default=None, description="in place of the hub's cache")
    generation_config: Name = Field(
        default="auto",
        description="the default sampling: auto is the model's, vllm is none, or name a folder",
    )
    chat_template: Name | None = Field(
        default=None, description="Jinja or LMDeploy's JSON, as text or a file"
    )
    special_tokens_in_messages: bool = Field(
        default=False, description="parse special tokens in user, system and tool messages"
    )
    default_chat_template_kwargs: dict[str, Any] | None = Field(
        default=None, description="the template's variables, where a call does not set them"
    )
    chat_template_date: Date | None = Field(
        default=None, description="the date that a template writes as today's, like 2026-01-31"
    )
    reasoning_parser: Name = Field(
        default="auto", description="the markers of a thought: a name of vLLM's, or none"
    )
    tool_call_parser: Name = Field(
        default="auto", description="the format of tool calls, by vLLM's name for it"
    )
    family: str | None = Field(
        default=None, description="your own architecture, as module:NAME or FILE.py:NAME"
    )
    hf_overrides: dict[str, Any] | None = Field(
        default=None, description="values that replace config.json's"
    )
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Quantization | None = Field(
        default=None, description="int4 or int8 rounds the weights as they load"
    )
    max_model_len: Annotated[Size, Field(ge=2)] | None = Field(
        default=None, description="tokens of prompt and output together"
    )
    max_num_seqs: Positive | None = Field(default=None, description="sequences in a step")
    max_num_batched_tokens: Positive | None = Field(default=None, description="tokens in a step")
    block_size: Positive | None = Field(default=None, description="tokens in a KV page")
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="the share of each card"
    )
    kv_cache_memory_bytes: Positive | None = Field(
        default=None, description="the KV pool's size on each device"
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        default="auto", description="fp8 stores each key and value in one byte"
    )
    kv_compression: KVCompression | None = Field(
        default=None, description="evict tokens from the KV cache after the prompt"
    )
    enable_prefix_caching: bool = Field(
        default=True, description="reuse the pages of earlier requests"
    )
    tensor_parallel_size: Positive = Field(
        default=1, description="devices that share one copy of the model"
    )
    enable_expert_parallel: bool = Field(
        default=False, description="give each of those devices whole experts"
    )
    data_parallel_size: Positive = Field(default=1, description="copies of the model")
    distributed: Cluster | Literal[False] | None = Field(
        default=None, description="join several hosts"
    )
    attention_backend: Literal["auto", "pallas", "xla"] = "auto"
    sparse_attention: SparseAttention | None = Field(
        default=None, description="compute part of a long prompt's attention"
    )
    sparse_decode: SparseDecode | None = Field(
        default=None, description="read part of the KV cache for each output token"
    )
    speculative_config: Speculation | None = Field(
        default=None, description="check drafts of several tokens in a step"
    )
    enable_lora: bool = Field(default=False, description="let requests name LoRA adapters")
    max_loras: Annotated[int, Field(ge=1, le=256)] = Field(
        default=1, description="adapters in a step"
    )
    max_lora_rank: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        default=None, description="the largest rank of an adapter"
    )
    max_cpu_loras: Positive | None = Field(
        default=None, description="adapters that stay in the host's memory while not in use"
    )
    max_loras_with_embeddings: Annotated[int, Field(ge=1, le=256)] | None = Field(
        default=None, description="adapters in a step that change the embedding or the head"
    )
    layer_hook: Any = Field(
        default=None, description="a function of each layer's output, as module:NAME"
    )
    logprobs_mode: LogprobsMode = Field(
        default="raw_logprobs", description="what an output's logprobs hold"
    )
    deterministic: bool = Field(default=False, description="the same bits in any batch")
    enforce_eager: bool = Field(default=False, description="no CUDA graphs")
    seed: Seed | None = Field(default=0, description="for requests that have none")
    # These two are accepted so that scripts written for vLLM run.
    trust_remote_code: bool = Field(
        default=False, description="no effect: a model's own code never runs"
    )
    disable_log_stats: bool = Field(default=True, description="no effect")

    @field_validator("distributed", mode="wrap")
    @classmethod
    def _true_detects_the_cluster(cls, value: Any, validate: Any) -> Any:
        if value is True:
            value = {}
        return validate(Cluster(**value) if isinstance(value, dict) else value)

    @field_validator("family", mode="before")
    @classmethod
    def _family_names_code(cls, value: Any) -> Any:
        if value is not None and not (isinstance(value, str) and ":" in value):
            raise ValueError(
                "write it as module:NAME or FILE.py:NAME, or pass a Family to "
                "jaxinfer.register_family"
            )
        return value

    @field_validator("layer_hook")
    @classmethod
    def _hook_is_code(cls, value: Any) -> Any:
        if value is None or callable(value) or (isinstance(value, str) and ":" in value):
            return value
        raise ValueError("should be a function, or name one as module:NAME or FILE.py:NAME")

    @field_serializer("layer_hook", when_used="json-unless-none")
    def _name_hook(self, value: Any) -> str:
        return name_of_code(value)

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _auto_is_the_default(cls, value: Any) -> Any:
        """Without a limit, a sequence already gets as much of the model's length as fits."""
        return None if value in ("auto", -1, "-1") else value

    @field_validator("dtype", mode="before")
    @classmethod
    def _spell_out_dtype(cls, value: Any) -> str:
        name = str(getattr(value, "__name__", value)).removeprefix("torch.")
        return _DTYPE_ALIASES.get(name, name)

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _fp8_is_e4m3(cls, value: Any) -> Any:
        if value == "fp8_e5m2":
            raise ValueError("fp8_e5m2 is not implemented; 'fp8' is e4m3")
        return "fp8" if value == "fp8_e4m3" else value

    @property
    def own_tokenizer(self) -> str | None:
        """The tokenizer's hub name or folder, unless it comes with the model's other files."""
        return self.tokenizer or (self.model if self.tokenizer_revision else None)

    @property
    def generation_config_folder(self) -> str | None:
        return None if self.generation_config in GENERATION_CONFIG_NAMES else self.generation_config

    @model_validator(mode="after")
    def _refuse_drafts_over_part_of_the_cache(self) -> Self:
        for name in ("kv_compression", "sparse_decode"):
            if self.speculative_config and getattr(self, name):
                raise ValueError(f"{name} is not implemented with speculative_config; unset one")
        return self

    @model_validator(mode="after")
    def _check_room_for_a_segment(self) -> Self:
        if not self.sparse_attention:
            return self
        segment = self.sparse_attention.segment
        budget = self.max_num_batched_tokens
        if budget and budget < segment:
            raise ValueError(
                f"max_num_batched_tokens {budget} cannot hold sparse_attention's segment of "
                f"{segment} tokens, which is never split; raise one or lower the other"
            )
        if segment % (self.block_size or 1):
            raise ValueError(
                f"sparse_attention's segment {segment} is not a multiple of block_size "
                f"{self.block_size}"
            )
        return self
