"""`jaxinfer convert`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from jaxinfer.cli.terminal import printable
from jaxinfer.config import EngineConfig


def convert(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    output: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "auto",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    quantize: Annotated[
        Literal["int4", "int8"] | None,
        typer.Option(help="Round the linear layers, and write compressed-tensors instead."),
    ] = None,
    group_size: Annotated[
        int | None, typer.Option(min=1, help="Inputs that share a scale. Default: up to 128.")
    ] = None,
) -> None:
    """Write a model as an Orbax checkpoint, or as a quantized one."""
    if group_size and not quantize:
        raise ValueError("--group-size needs --quantize")
    settings: dict[str, Any] = {"model": model, "dtype": dtype, "revision": revision}
    config = EngineConfig(**settings, quantization=quantize)
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # it needs no GPU, so it claims none
    from jaxinfer.engine.convert import convert as write

    # A job's time limit should not leave a half-written copy behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    write(config, output.expanduser(), group_size)
    print(printable(f"wrote {output}; use that folder as the model"))
