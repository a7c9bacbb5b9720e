"""The files that a run writes."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

FORMAT_VERSION = 1
MANIFEST, PREDICTIONS = "manifest.json", "predictions.jsonl"
PREVIOUS = "predictions.previous.jsonl"


class RunFolder:
    """Held by one run at a time. It never overwrites the results of another experiment."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Self:
        self._created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._refusal(f"cannot be created ({error.strerror})") from None
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise self._refusal("is being written by another run") from None
        except OSError:
            pass  # some network file systems have no locks
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # only empty folders go
            for path in self._created:
                path.rmdir()
        os.close(self._lock)

    def require_same(self, experiment: dict[str, Any], **others: Any) -> None:
        """Refuses a folder whose manifest has another experiment, or other values for `others`."""
        if not (self.path / MANIFEST).exists() and not (self.path / PREDICTIONS).exists():
            return
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            found = manifest["experiment"] | {key: manifest[key] for key in others}
        except (OSError, ValueError, KeyError, TypeError):
            raise self._refusal("holds results without a readable manifest") from None
        expected = experiment | others
        if keys := [key for key in expected | found if expected.get(key) != found.get(key)]:
            raise self._refusal(f"holds a different experiment ({keys[0]} differs)")

    def begin(self, manifest: dict[str, Any]) -> None:
        content = {"format_version": FORMAT_VERSION, **manifest}
        self._replace(MANIFEST, [json.dumps(content, indent=2, ensure_ascii=False) + "\n"])
        # An earlier run's rows stay until this one has them all.
        if _size(self.path / PREDICTIONS) > _size(self.path / PREVIOUS):
            (self.path / PREDICTIONS).replace(self.path / PREVIOUS)
        self._replace(PREDICTIONS, [])

    def append(self, prediction: dict[str, Any]) -> None:
        with _open(self.path / PREDICTIONS, "a") as file:
            file.write(_line(prediction))

    def put_in_order(self, predictions: Iterable[dict[str, Any]]) -> None:
        self._replace(PREDICTIONS, map(_line, predictions))
        (self.path / PREVIOUS).unlink(missing_ok=True)

    def _replace(self, name: str, lines: Iterable[str]) -> None:
        """The old file stays whole until the new one is."""
        draft = self.path / f".{name}.draft"
        with _open(draft, "w") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(f"the folder '{self.path}' {problem}; choose another with output_dir=DIR")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _open(path: Path, mode: str) -> Any:
    # A lone surrogate in an id becomes a JSON escape.
    return path.open(mode, encoding="utf-8", errors="backslashreplace")


def _line(prediction: dict[str, Any]) -> str:
    line = json.dumps(prediction, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # `str.splitlines` would break a row at these
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return line + "\n"
