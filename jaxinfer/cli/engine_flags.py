"""`LLM`'s arguments as flags and as a `--config` file, for `serve`, `bench` and `verify`."""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxinfer.cli.parser import Parser, add_field, field_name, flag
from jaxinfer.config import EngineConfig, vllm_arguments
from jaxinfer.config.base import Settings
from jaxinfer.config.merging import merged
from jaxinfer.config.paths import with_absolute_paths
from jaxinfer.server.settings import lora_modules_in_folder
from jaxinfer.utils.dotted_keys import Values, nested
from jaxinfer.utils.errors import brief, closest
from jaxinfer.utils.yaml_text import parse_yaml, read_yaml

# These are vLLM's older flags and LMDeploy's, each with the setting that it stands for.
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
_SERVER_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")
# These flags take a mapping, as JSON or YAML.
_MAPPINGS: dict[str, dict[str, Any]] = {
    "hf_overrides": {"metavar": "JSON"},
    "default_chat_template_kwargs": {"metavar": "JSON"},
    "speculative_config": {"metavar": "JSON"},
    "sparse_attention": {"metavar": "JSON"},
    "kv_compression": {"metavar": "JSON"},
    "sparse_decode": {"metavar": "JSON"},
    "distributed": {"metavar": "JSON", "nargs": "?", "const": "true"},
}


@dataclass(frozen=True)
class EngineFlags:
    """The arguments of a command that starts an engine."""

    command: str
    description: str
    command_settings: type[Settings]  # what the command takes beside `LLM`'s arguments
    model_help: str = "a hub name or a folder"
    # Where MODEL may name something else, this returns the arguments of `LLM` that it stands for.
    expand_model: Callable[[str], Values | None] = lambda _: None

    def read(self, arguments: list[str]) -> tuple[EngineConfig, Values]:
        """Returns the engine's config and the command's settings. Flags outrank the file."""
        flags = self._parser().read(arguments, self._names)
        model = flags.pop("MODEL", None)
        values = (model and self.expand_model(model)) or {}
        if model and not values and flags.setdefault("model", model) != model:
            raise ValueError(f"two models are named: {brief(model)} and {brief(flags['model'])}")
        if file := flags.pop("config", None):
            values = merged(values, self._read_file(Path(file).expanduser()))
        values = merged(values, self._as_settings(flags))
        _use_token(values.pop("hf_token", None))
        if "model" not in values:
            raise ValueError(f"name a model: jaxinfer {self.command} MODEL")
        command_keys = [key for key in self.command_settings.model_fields if key in values]
        command_values = {key: values.pop(key) for key in command_keys}
        return EngineConfig(**values), command_values

    @property
    def _names(self) -> list[str]:
        """Lists the fields, and the aliases of those that this command has."""
        fields = [*EngineConfig.model_fields, *self.command_settings.model_fields]
        aliases = [name for name, target in _ALIASES.items() if target.split(".")[0] in fields]
        return fields + aliases

    @cached_property
    def _vllm_flags(self) -> vllm_arguments.Table:
        own = {*self._names, "hf_token"}
        return {name: entry for name, entry in vllm_arguments.FLAGS.items() if name not in own}

    def _parser(self) -> Parser:
        description = f"{self.description} Flags take dashes or underscores."
        parser = Parser(self.command, description, usage="%(prog)s MODEL [flags]")
        parser.add_argument("MODEL", nargs="?", help=self.model_help)
        parser.add_argument("--config", metavar="FILE", help="YAML whose keys are these flags")

        parser.add_argument(
            "--hf-token", metavar="TOKEN", nargs="?", const=True, help="for a private model"
        )

        group = parser.add_argument_group(self.command)
        for name, field in self.command_settings.model_fields.items():
            add_field(group, name, field)

        group = parser.add_argument_group("the arguments of LLM")
        for name, field in EngineConfig.model_fields.items():
            if name not in self.command_settings.model_fields:
                add_field(group, name, field, **_MAPPINGS.get(name, {}))

        group = parser.add_argument_group("other spellings")
        for name in self._names:
            if name in _ALIASES:
                group.add_argument(flag(name), metavar="VALUE", help=_ALIASES[name])
        for name, argument in self._vllm_flags.items():
            action: Any = argparse.BooleanOptionalAction if argument.is_switch else "store"
            group.add_argument(flag(name), action=action, help=argparse.SUPPRESS)
        parser.epilog = "Flags of vLLM's that change nothing here are accepted too."
        return parser

    def _read_file(self, path: Path) -> Values:
        """`LLM`'s arguments may also stand under `engine`, as in a run's config."""
        content = read_yaml(path)
        if not isinstance(content, dict) or not isinstance(content.get("engine", {}), dict):
            raise ValueError(f"{path} should map flags to values, like 'dtype: float16'")
        flags: Values = {}
        try:
            for key, given in (*content.pop("engine", {}).items(), *content.items()):
                name, value = self._read_entry(key, given)
                if name in flags:
                    raise ValueError(f"{name} appears twice")
                if value is not None or name == "seed":  # A null seed asks for a random one.
                    flags[name] = value
            settings = self._as_settings(flags)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        folder = path.parent.absolute()
        for name in _SERVER_FILES:
            if isinstance(file := settings.get(name), str) and file:
                settings[name] = str(folder / Path(file).expanduser())
        if "lora_modules" in settings:
            settings["lora_modules"] = lora_modules_in_folder(settings["lora_modules"], folder)
        return with_absolute_paths("engine", settings, folder)

    def _read_entry(self, key: object, value: Any) -> tuple[str, Any]:
        name = field_name(str(key))
        if name.startswith("no_") and isinstance(value, bool):
            name = name.removeprefix("no_")
            value = not value
        if name not in self._names and name not in (*self._vllm_flags, "hf_token"):
            match = closest(name, self._names, cutoff=0.85)
            hint = f"did you mean {flag(match)[2:]}?" if match else f"see {self.command} --help"
            raise ValueError(f"unknown key {brief(key)}; {hint}")
        # A template whose variable was not set leaves the key empty, which must not open a server.
        if name in ("api_key", *_SERVER_FILES) and value is None:
            raise ValueError(f"{name} is empty")
        return name, value

    def _as_settings(self, flags: Values) -> Values:
        """Parses mappings, replaces aliases by their settings, and drops flags with no effect."""
        values: Values = {}
        for name, value in flags.items():
            if argument := self._vllm_flags.get(name):
                is_word = isinstance(value, str) and argument.accepted is not None
                argument.check(name, parse_yaml(value, flag(name)) if is_word else value)
                continue
            target = _ALIASES.get(name, name)
            if target != name and target in flags:
                raise ValueError(f"{flag(name)} and {flag(target)} are one setting; give it once")
            if name in _MAPPINGS and isinstance(value, str):
                value = parse_yaml(value, flag(name))
            values = merged(values, nested(target, value))
        return values


def _use_token(token: object) -> None:
    """The token is no setting, since settings are logged and stored. True means the stored one."""
    if isinstance(token, str) and token:
        os.environ["HF_TOKEN"] = token
