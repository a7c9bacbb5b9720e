"""Writing a model's folder so that it appears only once it is whole."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxinfer.checkpoint.hub import SMALL_FILES, ModelFiles
from jaxinfer.utils.text_files import read_json

# It lists what a save wrote. Its name has no ".json", so that copies of a model leave it behind.
SAVE_RECORD = ".jaxinfer-save"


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


@contextmanager
def replacing_folder(folder: Path, kind: str) -> Iterator[Path]:
    """Yields an empty temporary folder, which takes the place of `folder` if the block succeeds.

    An earlier save of the same kind is replaced, and what others have put beside it is kept.
    """
    folder = folder.resolve()
    _files_of_earlier_save(folder, kind)  # A bad folder is refused before the slow part.
    folder.parent.mkdir(parents=True, exist_ok=True)
    # It is not a TemporaryDirectory, since for a moment it holds the user's files.
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    staging = scratch / "new"
    old = scratch / "old"
    earlier: set[str] = set()
    try:
        staging.mkdir()
        yield staging
        earlier = _files_of_earlier_save(folder, kind)
        written = sorted(path.name for path in staging.iterdir())
        if taken := [name for name in written if name not in earlier and (folder / name).exists()]:
            raise ValueError(f"'{folder / taken[0]}' is not from the earlier save; move it away")
        write_json(staging / SAVE_RECORD, {"kind": kind, "files": written})
        if folder.exists():
            shutil.copymode(folder, staging)
            folder.rename(old)
        staging.rename(folder)
    finally:
        if old.exists() and staging.exists():
            old.rename(folder)
        elif old.exists():
            for path in list(old.iterdir()):
                if path.name in earlier:
                    path.unlink()
                else:
                    path.rename(folder / path.name)
            old.rmdir()
        shutil.rmtree(staging, ignore_errors=True)
        scratch.rmdir()


def _files_of_earlier_save(folder: Path, kind: str) -> set[str]:
    """Raises unless the folder is missing, is empty, or holds a save of this kind."""
    if folder == Path.cwd().resolve() or folder.is_mount():
        raise ValueError(
            f"'{folder}' is the working directory or a mount point, and a save replaces its "
            "folder whole; name a subfolder"
        )
    if not (folder / SAVE_RECORD).is_file():
        require_empty_folder(folder)
        return set()
    record = read_json(folder / SAVE_RECORD)
    if record.get("kind") != kind:
        raise ValueError(
            f"'{folder}' holds a saved {record.get('kind')}, which this {kind} must not replace; "
            "choose another folder"
        )
    return {SAVE_RECORD, *record.get("files", ())}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")
