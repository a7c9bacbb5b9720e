"""The argument parser of every command. It is built from the fields of pydantic models.

argparse only splits the words. The values stay text until the model validates them, so a flag
accepts and refuses the same values as the setting does in Python or in a config file.
"""

import argparse
import re
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxinfer.config.base import Settings
from jaxinfer.utils.dotted_keys import Values
from jaxinfer.utils.errors import brief, closest

# A field of the type `Annotated[..., POSITIONAL]` is given without a flag.
POSITIONAL = object()

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
    "quantization": ["-q"],
    "output": ["-o"],
}
_METAVARS = {
    "input": "FILE",
    "output": "FILE",
    "output_json": "FILE",
    "text": "FILE",
    "profile": "FOLDER",
}

Arguments = TypeVar("Arguments", bound=Settings)


def parse(command: str, model: type[Arguments], arguments: list[str]) -> Arguments:
    """Parses the arguments of a command that one model describes. Its docstring is the help."""
    parser = Parser(command, model.__doc__ or "")
    fields = model.model_fields
    for name, field in fields.items():
        add_field(parser, name, field)
    flag_names = [name for name, field in fields.items() if POSITIONAL not in field.metadata]
    return model(**parser.read(arguments, flag_names))


class Parser(argparse.ArgumentParser):
    """Raises ValueError for a mistake, and returns only the arguments that were given."""

    def __init__(self, command: str, description: str, usage: str | None = None) -> None:
        super().__init__(
            prog=f"jaxinfer {command}",
            usage=usage,
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._command = command

    def format_help(self) -> str:
        return super().format_help().replace("usage:", "Usage:", 1)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see {self.prog} --help")

    def read(self, arguments: list[str], names: Iterable[str]) -> Values:
        """A mistyped flag gets the closest of `names` as a suggestion."""
        known, unknown = self.parse_known_intermixed_args(list(map(_with_dashes, arguments)))
        if not unknown:
            return vars(known)
        word = unknown[0].partition("=")[0]
        match = closest(field_name(word), names, cutoff=0.85)
        hint = f"did you mean {flag(match)}?" if match else f"see {self._command} --help"
        raise ValueError(f"unknown argument {brief(word)}; {hint}")


def add_field(
    group: argparse._ActionsContainer, name: str, field: FieldInfo, **options: Any
) -> None:
    """Adds the argument for one field. `options` replace what would go to `add_argument`."""
    is_list = isinstance(field.default, list)
    inferred: dict[str, Any] = {"help": _help(field), "default": argparse.SUPPRESS}
    if POSITIONAL in field.metadata:
        if not field.is_required():
            inferred["nargs"] = "*" if is_list else "?"
        group.add_argument(name, metavar=name.upper(), **inferred | options)
        return
    if field.annotation is bool:
        inferred["action"] = argparse.BooleanOptionalAction
    else:
        inferred["metavar"] = _METAVARS.get(name) or _metavar(field)
    if is_list:
        inferred |= {"nargs": "+", "action": "extend"}
    group.add_argument(flag(name), *_SHORT_FLAGS.get(name, ()), **inferred | options)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def field_name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _help(field: FieldInfo) -> str:
    value_type = _value_type(field.annotation)
    choices = get_args(value_type) if get_origin(value_type) is Literal else ()
    text = "; ".join(filter(None, [field.description, ", ".join(choices)]))
    if not field.is_required() and field.default not in (None, []) and value_type is not bool:
        text += f" (default: {field.default})"
    return text.strip().replace("%", "%%")


def _metavar(field: FieldInfo) -> str:
    value_type = _value_type(field.annotation)
    if get_origin(value_type) is Literal:
        return "CHOICE"
    return {int: "N", float: "X"}.get(value_type, "TEXT")


def _value_type(annotation: Any) -> Any:
    """Returns the first type inside a union, a list or an annotated type."""
    inner = get_args(annotation)
    return _value_type(inner[0]) if inner and get_origin(annotation) is not Literal else annotation


def _with_dashes(argument: str) -> str:
    """Flags may be written with underscores, as vLLM's may."""
    name, equals, value = argument.partition("=")
    if not re.fullmatch(r"--[\w-]+", name):
        return argument
    return name.replace("_", "-") + equals + value
