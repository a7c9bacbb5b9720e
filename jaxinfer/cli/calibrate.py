"""`jaxinfer calibrate`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import Field

from jaxinfer.cli.terminal import printable, require_writable
from jaxinfer.config import EngineConfig
from jaxinfer.config.base import Positive, Settings
from jaxinfer.config.sparse import DEFAULT_SEGMENT
from jaxinfer.utils.sample_text import python_manual
from jaxinfer.utils.text_files import read_text

DEFAULT_MASS = 0.9

Share = Annotated[float, Field(gt=0, le=1)]


class _Search(Settings):
    mass: Share | None
    density: Share | None
    tokens: Positive | None


def calibrate(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new file.")] = Path(
        "heads.json"
    ),
    text: Annotated[
        Path | None, typer.Option(help="A text like your prompts; by default, Python's manual.")
    ] = None,
    mass: Annotated[
        float | None,
        typer.Option(help=f"The attention mass that every head keeps; by default {DEFAULT_MASS}."),
    ] = None,
    density: Annotated[
        float | None, typer.Option(help="Instead: keep the most mass within this density.")
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(help="How much of the text; by default the context, up to 32k.")
    ] = None,
    segment: Annotated[str, typer.Option(help="As in sparse_attention.")] = str(DEFAULT_SEGMENT),
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "auto",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    tensor_parallel_size: Annotated[int, typer.Option(help="Devices to spread it over.")] = 1,
) -> None:
    """Search each head's sparse pattern and budget, and write them in MInference's format."""
    if mass is not None and density is not None:
        raise ValueError("give --mass or --density, not both")
    given: dict[str, Any] = {"mass": mass, "density": density, "tokens": tokens}
    search = _Search(**given)
    given = {"model": model, "dtype": dtype, "revision": revision}
    given |= {
        "tensor_parallel_size": tensor_parallel_size,
        "sparse_attention": {"segment": segment},
    }
    config, output = EngineConfig(**given), output.expanduser()
    if os.path.lexists(output):
        raise ValueError(f"'{output}' exists already; remove it, or choose another --output")
    require_writable(output)
    sample = read_text(text.expanduser()) if text else python_manual()

    from jaxinfer.engine.calibrate import calibrate as run

    found = run(config, sample, search.tokens, mass or DEFAULT_MASS, density)
    with output.open("x") as file:
        file.write(found.file_text)
    print(
        f"on {found.tokens:,} tokens: density {found.density:.3f}; attention mass kept "
        f"{found.mass.mean():.3f} on average, {found.mass.min():.3f} in the worst head"
    )
    print(printable(f"wrote {output}; use it as sparse_attention's `config`"))
