"""`jaxinfer convert`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from jaxinfer.cli.parser import POSITIONAL, parse
from jaxinfer.cli.terminal import printable
from jaxinfer.config import EngineConfig
from jaxinfer.config.base import Positive, Settings


class ConvertArguments(Settings):
    """Write a model as an Orbax checkpoint, or as a quantized one."""

    model: Annotated[str, POSITIONAL] = Field(description="a hub name or a folder")
    output: Annotated[Path, POSITIONAL] = Field(description="a new or empty folder")
    dtype: str = Field("auto", description="bfloat16, float16 or float32")
    revision: str | None = Field(None, description="a branch, tag or commit")
    quantize: Literal["int4", "int8"] | None = Field(
        None, description="round the linear layers, and write compressed-tensors instead"
    )
    group_size: Positive | None = Field(
        None, description="inputs that share a scale; by default up to 128"
    )


def main(arguments: list[str]) -> None:
    args = parse("convert", ConvertArguments, arguments)
    if args.group_size and not args.quantize:
        raise ValueError("--group-size needs --quantize")
    engine = args.model_dump(include={"model", "dtype", "revision"})
    config = EngineConfig(**engine, quantization=args.quantize)
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Converting needs no GPU, so it claims none.
    from jaxinfer.engine.convert import convert

    # A job's time limit should not leave a half-written copy behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    convert(config, args.output.expanduser(), args.group_size)
    print(printable(f"wrote {args.output}; use that folder as the model"))
