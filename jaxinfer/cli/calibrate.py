"""`jaxinfer calibrate`."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from jaxinfer.cli.parser import POSITIONAL, parse
from jaxinfer.cli.terminal import printable, require_writable
from jaxinfer.config import EngineConfig
from jaxinfer.config.base import Positive, Settings, Size
from jaxinfer.config.sparse import DEFAULT_SEGMENT
from jaxinfer.utils.sample_text import python_manual
from jaxinfer.utils.text_files import read_text

DEFAULT_MASS = 0.9

Share = Annotated[float, Field(gt=0, le=1)]


class CalibrateArguments(Settings):
    """Search each head's sparse pattern and budget, and write them in MInference's format."""

    model: Annotated[str, POSITIONAL] = Field(description="a hub name or a folder")
    output: Path = Field(Path("heads.json"), description="a new file")
    text: Path | None = Field(
        None, description="a text like your prompts; by default, Python's manual"
    )
    mass: Share | None = Field(
        None, description=f"the attention mass that every head keeps; by default {DEFAULT_MASS}"
    )
    density: Share | None = Field(
        None, description="instead, keep the most mass within this density"
    )
    tokens: Positive | None = Field(
        None, description="how much of the text to use; by default the context, up to 32k"
    )
    segment: Size = Field(DEFAULT_SEGMENT, description="as in sparse_attention")
    dtype: str = Field("auto", description="bfloat16, float16 or float32")
    revision: str | None = Field(None, description="a branch, tag or commit")
    tensor_parallel_size: int = Field(1, description="devices to spread the model over")


def main(arguments: list[str]) -> None:
    args = parse("calibrate", CalibrateArguments, arguments)
    if args.mass is not None and args.density is not None:
        raise ValueError("give --mass or --density, not both")
    engine = args.model_dump(include={"model", "dtype", "revision", "tensor_parallel_size"})
    engine["sparse_attention"] = {"segment": args.segment}
    config = EngineConfig(**engine)
    output = args.output.expanduser()
    if os.path.lexists(output):
        raise ValueError(f"'{output}' exists already; remove it, or choose another --output")
    require_writable(output)
    text = read_text(args.text.expanduser()) if args.text else python_manual()

    from jaxinfer.engine.calibrate import calibrate

    found = calibrate(config, text, args.tokens, args.mass or DEFAULT_MASS, args.density)
    with output.open("x") as file:
        file.write(found.file_text)
    print(
        f"on {found.tokens:,} tokens: density {found.density:.3f}; attention mass kept "
        f"{found.mass.mean():.3f} on average, {found.mass.min():.3f} in the worst head"
    )
    print(printable(f"wrote {output}; use it as sparse_attention's `config`"))
