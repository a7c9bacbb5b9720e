"""The server's own settings, and its fixed limits."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxinfer.config.base import ONE_OR_MANY, Name, Positive, Seed, Settings
from jaxinfer.config.paths import with_absolute_paths
from jaxinfer.config.sampling import MAX_LOGPROBS
from jaxinfer.utils.errors import brief
from jaxinfer.utils.yaml_text import parse_yaml

DEFAULT_BODY_BYTES = 8 << 20
MAX_HEADER_BYTES = 64 << 10
MAX_PIPELINED = 64  # requests sent ahead on one connection
MIN_UPLOAD_RATE = 4 << 10  # bytes a second
MAX_DEPTH = 64  # of a body's JSON
MAX_VALUES = 1 << 18  # in a body's JSON, beside token ids; and in its calls' arguments
MAX_KEYS = 1024  # of a message, a tool and the like
MAX_MESSAGES = 10_000
MAX_TOOL_CALLS = 10_000  # in all messages
MAX_TOOLS = 128
MAX_TOOL_VALUES = 1 << 16  # in all tools; a template indents each one
MAX_SALT_CHARACTERS = 1024
MAX_N = 128
MAX_SEQUENCES = 1024  # prompts times samples
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_ALLOWED_TOKENS = 1 << 16
MAX_BAD_WORDS = 256  # each as long as a stop string
MAX_STEERING_VECTORS = 128
MAX_STEERING_VALUES = 1 << 22  # numbers in those, times the prompts
MAX_HIDDEN_LAYERS = 256
MAX_HIDDEN_VALUES = 1 << 21  # numbers in a response's hidden states, at their longest
MAX_SCHEMA_CHARACTERS = 128 << 10
MAX_STRICT_REFERENCES = 40  # in one tool; each pair can double the time to check a call
MAX_STRICT_SECONDS = 0.2  # of CPU time to compile a request's strict tools, with the GIL held
MAX_PROMPT_LOGPROBS = 1 << 20
MAX_OUTPUT_LOGPROBS = 4 << 20

# YAML reads a key or a name of digits as a number.
_Word = Annotated[Name, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
_Words = Annotated[list[_Word], ONE_OR_MANY]


def _from_json_list(value: Any) -> Any:
    """vLLM takes these lists as one word of JSON, such as '["*"]'."""
    words = value if isinstance(value, list) else [value]
    is_json = len(words) == 1 and isinstance(words[0], str) and words[0].startswith("[")
    return parse_yaml(words[0], "the list") if is_json else words


_CorsList = Annotated[list[Name], BeforeValidator(_from_json_list)]


class LoraModule(Settings):
    """An adapter that is served under a name. The keys are vLLM's."""

    name: _Word
    path: Name  # A folder that PEFT saved, or a hub name.
    base_model_name: str | None = None  # /v1/models gives it as the adapter's parent.


def _read_lora_module(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return parse_yaml(value, "the adapter")
    name, equals, path = value.partition("=")
    if not equals:
        raise ValueError(f"write an adapter as NAME=FOLDER or as JSON, not {brief(value)}")
    return {"name": name, "path": path}


def lora_modules_in_folder(lora_modules: Any, folder: Path) -> list[LoraModule]:
    """Reads a config file's adapters, whose paths are relative to that file."""
    values = {"lora_modules": lora_modules}
    modules = ServerSettings(**values).lora_modules
    for module in modules:
        module.path = with_absolute_paths("engine.model", module.path, folder)
    return modules


class ServerSettings(Settings):
    host: Name = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="0 takes any free one")
    api_key: _Words = Field(
        [], description="required by every route but /health; also from JAXINFER_API_KEY"
    )
    metrics_key: _Word | None = Field(
        None, description="opens /metrics alone, with the figures that API keys do not see"
    )
    served_model_name: _Words = Field([], description="what requests call the model")
    lora_modules: Annotated[
        list[Annotated[LoraModule, BeforeValidator(_read_lora_module)]], ONE_OR_MANY
    ] = Field([], description="adapters to serve, each as NAME=FOLDER; it implies --enable-lora")
    seed: Seed | None = Field(None, description="for requests that have none (default: random)")
    max_body_bytes: Positive = Field(DEFAULT_BODY_BYTES, description="a larger request gets a 413")
    max_queued_requests: int = Field(
        2048, ge=0, description="samples of one API key that may wait; more get a 429"
    )
    max_logprobs: int = Field(
        MAX_LOGPROBS, ge=-1, description="top logprobs for a token; -1 allows the whole vocabulary"
    )
    stall_timeout: float = Field(
        30, ge=0.001, le=86400, description="seconds after which a client that stalls is dropped"
    )
    shutdown_timeout: float = Field(300, ge=0, description="seconds to drain for after SIGTERM")
    allowed_origins: _CorsList = Field([], description="web pages that may call it, or *")
    allowed_methods: _CorsList = Field(["*"], description="for those pages")
    allowed_headers: _CorsList = Field(["*"], description="for those pages")
    allow_credentials: bool = Field(False, description="those pages may send cookies")
    ssl_certfile: Name | None = Field(None, description="serve HTTPS with this certificate")
    ssl_keyfile: Name | None = Field(None, description="its key, if that is in another file")
    ssl_ca_certs: Name | None = Field(None, description="the authorities of clients' certificates")
    ssl_cert_reqs: int = Field(
        0, ge=0, le=2, description="a client's certificate is 0 ignored, 1 optional or 2 required"
    )
    ssl_ciphers: Name | None = Field(None, description="an OpenSSL cipher list, for TLS 1.2")
    enable_log_requests: bool = Field(False, description="log each prompt")
    disable_log_stats: bool = Field(False, description="no throughput line every few seconds")
    disable_uvicorn_access_log: bool = Field(False, description="no line for each request")

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        """Half a set of these flags must not start a server that is less safe than was meant."""
        if not self.ssl_certfile:
            for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
                if getattr(self, name):
                    raise ValueError(f"{name} needs ssl_certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ValueError("ssl_cert_reqs needs ssl_ca_certs")
        return self

    def require_distinct_names(self, model: str) -> None:
        taken = set(self.served_model_name or [model])
        for module in self.lora_modules:
            if module.name in taken:
                raise ValueError(f"lora_modules: the name {brief(module.name)} is served twice")
            taken.add(module.name)

    @property
    def has_several_clients(self) -> bool:
        return len(set(self.api_key)) > 1

    @property
    def max_prompt_tokens(self) -> int:
        """The limit on all of a request's prompts. A token takes about four bytes of JSON."""
        return max(self.max_body_bytes, DEFAULT_BODY_BYTES) // 4
