"""Writing a model's folder so that it appears only once it is whole."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxinfer.checkpoint.hub import SMALL_FILES, ModelFiles


def require_empty_folder(folder: Path) -> None:
    """Raises unless the folder is missing or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"'{folder}' exists and is not an empty folder; choose another")


@contextmanager
def staging_folder(
    folder: Path, files: ModelFiles, config: dict[str, Any], dtype: str
) -> Iterator[Path]:
    """Yields a temporary folder for the weights, which becomes `folder` if the block succeeds.

    It already holds the config and the model's other small files.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        staging = Path(scratch, "staging")
        staging.mkdir()
        for pattern in SMALL_FILES:
            for path in files.folder.glob(pattern):
                if not path.name.endswith(".index.json"):  # An index lists the old weight files.
                    shutil.copyfile(path, staging / path.name)
        config = {key: value for key, value in config.items() if key != "torch_dtype"}
        write_json(staging / "config.json", config | {"dtype": dtype})
        yield staging
        staging.replace(folder)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")
