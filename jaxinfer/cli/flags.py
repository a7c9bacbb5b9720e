"""The flags and config file of a command that starts an engine, from the settings' fields."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxinfer.config import EngineConfig
from jaxinfer.config.base import Settings
from jaxinfer.experiments.config_keys import Values, anchored, merged, nested
from jaxinfer.experiments.yaml_text import MAX_BYTES, parse_yaml
from jaxinfer.utils.errors import brief, closest
from jaxinfer.utils.text_files import read_text

# Other spellings: vLLM's older ones, and LMDeploy's.
_ALIASES = {
    "speculative_model": "speculative_config.model",
    "num_speculative_tokens": "speculative_config.num_speculative_tokens",
    "speculative_draft_tensor_parallel_size": "speculative_config.draft_tensor_parallel_size",
    "speculative_disable_by_batch_size": "speculative_config.disable_by_batch_size",
    "ngram_prompt_lookup_min": "speculative_config.prompt_lookup_min",
    "ngram_prompt_lookup_max": "speculative_config.prompt_lookup_max",
    "session_len": "max_model_len",
    "model_name": "served_model_name",
    "server_name": "host",
    "server_port": "port",
    "tp": "tensor_parallel_size",
}
_SHORT = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"], "quantization": ["-q"]}
_MAPPINGS = ("hf_overrides", "speculative_config", "sparse_attention", "distributed")
_METAVARS = dict.fromkeys(_MAPPINGS, "JSON") | {
    "input": "FILE",
    "output_json": "FILE",
    "profile": "FOLDER",
}
# These ask vLLM for what is always so here.
_ALWAYS_SO: dict[str, Any] = {
    "enable_auto_tool_choice": {"action": "store_true"},
    "enable_chunked_prefill": {"action": "store_true"},
    "disable_log_requests": {"action": "store_true"},
    "tool_call_parser": {"choices": ["hermes", "llama3_json"]},
    "pipeline_parallel_size": {"choices": ["1"]},
    "tokenizer_mode": {"choices": ["auto"]},
    "kv_cache_dtype": {"choices": ["auto"]},
}


@dataclass(frozen=True)
class Flags:
    """`LLM`'s arguments, and a command's own settings."""

    command: str
    about: str
    own: type[Settings]
    # Where MODEL may name something else, the arguments of `LLM` that it stands for.
    expand: Callable[[str], Values | None] = lambda _: None
    about_model: str = "a hub name or a folder"

    def read(self, arguments: list[str]) -> tuple[EngineConfig, Values]:
        """A flag outranks the file."""
        known, unknown = self._parser().parse_known_args(map(_with_dashes, arguments))
        if unknown:
            name = unknown[0].partition("=")[0]
            hint = self._hint(name.lstrip("-"), "--")
            raise ValueError(f"unknown argument {brief(name)}; {hint}")
        flags = vars(known)
        model = flags.pop("MODEL")
        base = (model and self.expand(model)) or {}
        if model and not base and flags.setdefault("model", model) != model:
            raise ValueError(f"two models are named: {brief(model)} and {brief(flags['model'])}")
        for name in flags.keys() & _MAPPINGS:
            flags[name] = parse_yaml(flags[name], _flag(name))
        file = flags.pop("config", None)
        values = merged(base, self._read_file(Path(file).expanduser()) if file else {})
        values = merged(values, _by_field(flags))
        if "model" not in values:
            raise ValueError(f"name a model: jaxinfer {self.command} MODEL")
        own = {key: values.pop(key) for key in self.own.model_fields if key in values}
        return EngineConfig(**values), own

    @property
    def _fields(self) -> dict[str, FieldInfo]:
        return EngineConfig.model_fields | self.own.model_fields

    @property
    def _aliases(self) -> dict[str, str]:
        return {name: to for name, to in _ALIASES.items() if to.partition(".")[0] in self._fields}

    def _parser(self) -> argparse.ArgumentParser:
        class Parser(argparse.ArgumentParser):
            def error(self, message: str) -> NoReturn:
                raise ValueError(f"{message}; see {self.prog} --help")

        parser = Parser(
            prog=f"jaxinfer {self.command}",
            usage="%(prog)s MODEL [flags]",
            description=f"{self.about} Flags take dashes or underscores.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        parser.add_argument("MODEL", nargs="?", default=None, help=self.about_model)
        parser.add_argument("--config", metavar="FILE", help="YAML whose keys are these flags")
        own, engine, others = map(
            parser.add_argument_group, (self.command, "the arguments of LLM", "other spellings")
        )
        for name, field in self._fields.items():
            group = own if name in self.own.model_fields else engine
            group.add_argument(_flag(name), *_SHORT.get(name, ()), **_options(name, field))
        for name, meaning in self._aliases.items():
            others.add_argument(_flag(name), metavar="VALUE", help=meaning)
        for name, options in _ALWAYS_SO.items():
            others.add_argument(_flag(name), help="accepted, with no effect", **options)
        return parser

    def _read_file(self, path: Path) -> Values:
        """`LLM`'s arguments may also stand under `engine`, as in a run's config."""
        values = parse_yaml(read_text(path, MAX_BYTES), str(path))
        if not isinstance(values, dict) or not isinstance(values.get("engine", {}), dict):
            raise ValueError(f"{path} should map flags to values, like 'dtype: float16'")
        flags: Values = {}
        for key, value in (*values.pop("engine", {}).items(), *values.items()):
            name = str(key).lstrip("-").replace("-", "_")
            if name.startswith("no_") and isinstance(value, bool):
                name, value = name.removeprefix("no_"), not value
            if str(value) not in (choices := _ALWAYS_SO.get(name, {}).get("choices", [str(value)])):
                raise ValueError(f"{path}: {key} can only be {' or '.join(choices)}")
            if name not in self._fields | self._aliases | _ALWAYS_SO:
                raise ValueError(f"{path}: unknown key {brief(key)}; {self._hint(name)}")
            if name in flags:
                raise ValueError(f"{path}: {name} appears twice")
            if value is None and name == "api_key":  # as from a variable that was not set
                raise ValueError(f"{path}: api_key is empty")
            is_json = name in _MAPPINGS and isinstance(value, str)
            if value is not None or name == "seed":
                flags[name] = parse_yaml(value, f"{path}: {key}") if is_json else value
        return anchored("engine", _by_field(flags), path.parent.absolute())

    def _hint(self, name: str, prefix: str = "") -> str:
        match = closest(name.replace("-", "_"), self._fields | self._aliases, cutoff=0.85)
        if not match:
            return f"see {self.command} --help"
        return f"did you mean {prefix}{match.replace('_', '-')}?"


def _options(name: str, field: FieldInfo) -> dict[str, Any]:
    about = field.description or ""
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": about}
    if isinstance(field.default, list):
        return {
            "nargs": "+",
            "action": "extend",
            "metavar": _metavar(field.annotation),
            "help": about,
        }
    if name == "distributed":
        return {"nargs": "?", "const": "true", "metavar": "JSON", "help": about}
    if get_origin(kind := _kind(field.annotation)) is Literal:
        about = ", ".join(get_args(kind))
    if not field.is_required() and field.default is not None:
        about += f" (default: {field.default})"
    return {
        "metavar": _METAVARS.get(name) or _metavar(field.annotation),
        "help": about.strip(),
    }


def _kind(annotation: Any) -> Any:
    """The first type inside a union, a list or an annotated type."""
    inner = get_args(annotation)
    return _kind(inner[0]) if inner and get_origin(annotation) is not Literal else annotation


def _metavar(annotation: Any) -> str:
    kind = _kind(annotation)
    return "CHOICE" if get_origin(kind) is Literal else {int: "N", float: "X"}.get(kind, "TEXT")


def _by_field(flags: Values) -> Values:
    values: Values = {}
    for name, value in flags.items():
        field = _ALIASES.get(name, name)
        if field != name and field in flags:
            raise ValueError(f"{_flag(name)} and {_flag(field)} are one setting; give it once")
        if name not in _ALWAYS_SO:
            values = merged(values, nested(field, value))
    return values


def _with_dashes(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
