"""The files of a run. Whenever the process dies, they are in a state that the run resumes from."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxinfer.experiments.folder_lock import FolderError
from jaxinfer.experiments.hidden_states import HIDDEN_STATES, file_name
from jaxinfer.experiments.manifest import FORMAT_VERSION, Experiment, Manifest
from jaxinfer.tasks import Prediction
from jaxinfer.utils.text_files import read_text

MANIFEST = "manifest.json"
PREDICTIONS = "predictions.jsonl"
METRICS = "metrics.json"
REPORT = "report.html"
SWEEP = "sweep.json"
_REQUIRED = {"id", "index", "prediction", "token_ids", "finish_reason", "looping", "prompt_tokens"}

SampleKey = tuple[str, int]  # a row's id and a sample's index


def key_of(prediction: Prediction) -> SampleKey:
    return str(prediction["id"]), prediction["index"]


class RunFolder:
    """Reads and writes one run's files. A caller that writes must hold the folder's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def manifest_of(self, experiment: Experiment) -> Manifest | None:
        """Returns None if there is no run here. Refuses a folder that holds anything else."""
        if (self.path / SWEEP).exists() or self.swept_folders():
            raise FolderError(self.path, "holds a sweep")
        if not any(
            (self.path / name).exists() for name in (MANIFEST, PREDICTIONS, METRICS, REPORT)
        ):
            return None
        try:
            manifest = read_manifest(self.path / MANIFEST)
        except ValueError as error:
            raise FolderError(self.path, f"holds results of an unknown run ({error})") from None
        if key := manifest.first_difference(experiment):
            raise self.different(key)
        return manifest

    def swept_folders(self) -> list[Path]:
        patterns = (f"{section}*=*/" for section in ("engine", "sampling", "task"))
        return sorted(path for pattern in patterns for path in self.path.glob(pattern))

    def different(self, what: str) -> FolderError:
        is_scoring = what in ("task.metric", "task.extract", "task.reference_extract")
        hint = ", which `jaxinfer score` can change without generating" if is_scoring else ""
        return FolderError(self.path, f"holds a different experiment ({what} differs{hint})")

    def has_all_predictions(self, manifest: Manifest) -> bool:
        """The report is written once the predictions are in input order, so it vouches for that."""
        return (self.path / REPORT).exists() and len(self.offsets()) == manifest.samples

    def final_metrics(self, manifest: Manifest | None) -> dict[str, Any] | None:
        """Returns None unless the run is finished."""
        metrics = self.metrics()
        return metrics if metrics and manifest and self.has_all_predictions(manifest) else None

    def metrics(self) -> dict[str, Any] | None:
        try:
            return json.loads((self.path / METRICS).read_bytes())
        except (OSError, ValueError):
            return None

    def offsets(self) -> dict[SampleKey, int]:
        """Returns the byte at which each finished sample's line starts."""
        return {key_of(prediction): offset for offset, prediction in self._scan()}

    def whole_samples(self) -> set[SampleKey]:
        """Returns the samples that need not be generated again."""
        return self.offsets().keys() - self.missing_states()

    def missing_states(self) -> set[SampleKey]:
        """Returns the samples whose line names a file of hidden states that is gone."""
        return {key for key, name in self._state_files() if not (self.path / name).is_file()}

    def predictions(self) -> Iterator[Prediction]:
        return (prediction for _, prediction in self._scan())

    def prediction_at(self, offset: int) -> Prediction:
        with (self.path / PREDICTIONS).open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline())

    def begin(self, manifest: Manifest) -> None:
        """Marks the run as unfinished, and cuts off a line that a crash left half written."""
        self.remove_drafts()
        self.write_json(MANIFEST, manifest.model_dump())
        for name in (METRICS, REPORT):
            (self.path / name).unlink(missing_ok=True)
        with (self.path / PREDICTIONS).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

    def tidy(self) -> None:
        """Removes what a crash can leave beside complete predictions: drafts and damaged lines."""
        self.remove_drafts()
        self.put_in_order(self.offsets())

    def append(self, prediction: Prediction, states: bytes | None = None) -> None:
        """The hidden states are written first, so that a line vouches for its file."""
        if states:
            name = file_name(*key_of(prediction))
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            self._replace(name, [states])
            prediction = prediction | {HIDDEN_STATES: name}
        with (self.path / PREDICTIONS).open("ab") as file:
            file.write(_line(prediction))

    def take_states_of(self, source: "RunFolder") -> None:
        """Links the other folder's files of hidden states, or else copies them."""
        for _, name in source._state_files():
            original = source.path / name
            target = self.path / name
            if not original.is_file():
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            try:
                target.hardlink_to(original)
            except OSError:
                shutil.copyfile(original, target)

    def put_in_order(self, keys: Iterable[SampleKey]) -> None:
        offsets = self.offsets()
        self.write_predictions(self.prediction_at(offsets[key]) for key in keys)

    def write_predictions(self, predictions: Iterable[Prediction]) -> None:
        self._replace(PREDICTIONS, map(_line, predictions))

    def write_json(self, name: str, content: Any) -> None:
        self.write_text(name, json.dumps(content, indent=2, ensure_ascii=False) + "\n")

    def write_text(self, name: str, text: str) -> None:
        self.write_stream(name, [text])

    def write_stream(self, name: str, pieces: Iterable[str]) -> None:
        self._replace(name, map(_encoded, pieces))

    def drafts(self) -> list[Path]:
        """Returns the half-written files that a killed process left."""
        return list(self.path.glob(".*.draft"))

    def remove_drafts(self) -> None:
        for draft in self.drafts():
            draft.unlink()

    def _state_files(self) -> Iterator[tuple[SampleKey, str]]:
        """The names are made anew, since a shared folder's lines could name any path."""
        for prediction in self.predictions():
            if HIDDEN_STATES in prediction:
                yield key_of(prediction), file_name(*key_of(prediction))

    def _scan(self) -> Iterator[tuple[int, Prediction]]:
        """Passes over damaged lines, so that their samples count as still to do."""
        if not (self.path / PREDICTIONS).exists():
            return
        with (self.path / PREDICTIONS).open("rb") as file:
            offset = 0
            for line in file:
                if line.endswith(b"\n") and (prediction := _parse(line)):
                    yield offset, prediction
                offset += len(line)

    def _replace(self, name: str, content: Iterable[bytes]) -> None:
        """Writes a draft and renames it, so that a crash leaves the old file or the new one."""
        draft = self.path / f".{Path(name).name}.{uuid.uuid4().hex[:8]}.draft"
        try:
            with draft.open("wb") as file:
                file.writelines(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)


def read_manifest(path: Path) -> Manifest:
    text = read_text(path)
    try:
        content = json.loads(text)
        if (version := content["format_version"]) <= FORMAT_VERSION:
            manifest = Manifest(**content)
            if all(isinstance(manifest.config[name], dict) for name in ("engine", "task")):
                return manifest
            raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError(f"{path} is not the manifest of a run") from None
    raise ValueError(f"{path} has format version {version}, which needs a newer jaxinfer")


def _parse(line: bytes) -> Prediction | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and value.keys() >= _REQUIRED else None


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # A lone surrogate becomes a JSON escape.


def _line(prediction: Prediction) -> bytes:
    line = json.dumps(prediction, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # `str.splitlines` would break a row at these.
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return _encoded(line + "\n")
