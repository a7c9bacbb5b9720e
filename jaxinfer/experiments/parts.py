"""A run that is split by `shard`. Each part is a run of its own, in a folder under parts/."""

import functools
from pathlib import Path

from jaxinfer.experiments.folder_lock import FolderError
from jaxinfer.experiments.hashes import add_hashes
from jaxinfer.experiments.manifest import Experiment, Manifest
from jaxinfer.experiments.metrics import Metrics
from jaxinfer.experiments.model_hashes import MODEL_CONTENT
from jaxinfer.experiments.progress import ENGINE_COUNTS, speed_of
from jaxinfer.experiments.run_config import Shard
from jaxinfer.experiments.run_folder import METRICS, RunFolder

PARTS = "parts"


def part_folder(whole: Path, shard: Shard) -> RunFolder:
    return RunFolder(whole / PARTS / shard.folder_name)


class Parts:
    """The parts that a folder has so far. All must belong to this experiment and to one split."""

    def __init__(self, whole: Path, experiment: Experiment, count: int | None = None) -> None:
        self._whole = whole
        self.manifests: dict[Shard, Manifest] = {}
        for path in sorted((whole / PARTS).glob("*-of-*")):
            if manifest := RunFolder(path).manifest_of(experiment):
                shard = Shard.parse(manifest.config["shard"])
                count = count or shard.of
                if shard.of != count or path.name != shard.folder_name:
                    raise FolderError(whole, f"holds {path.name}, which is of another split")
                self.manifests[shard] = manifest
        self.shards = [Shard(number + 1, count or 0) for number in range(count or 0)]

    @functools.cached_property
    def _metrics(self) -> dict[Shard, Metrics | None]:
        return {
            shard: part_folder(self._whole, shard).final_metrics(self.manifests.get(shard))
            for shard in self.shards
        }

    def unfinished(self) -> list[Shard]:
        return [shard for shard, metrics in self._metrics.items() if not metrics]

    def merge(self, into: RunFolder, output_dir: str) -> tuple[Manifest, Metrics | None]:
        """Writes the manifest and the predictions, and returns the manifest and the speed."""
        first, *others = (self.manifests[shard] for shard in self.shards)
        whole = first.model_copy(deep=True)
        whole.config |= {"shard": None, "output_dir": output_dir}
        for other in others:
            if difference := first.difference_in_model(other):
                raise FolderError(self._whole, f"holds parts in which {difference} differs")
            if MODEL_CONTENT in other.experiment:  # The first part may be too old to have it.
                whole.experiment[MODEL_CONTENT] = other.experiment[MODEL_CONTENT]
            whole.prompts_hash = add_hashes(whole.prompts_hash, other.prompts_hash)
            whole.scoring_version = min(whole.scoring_version, other.scoring_version)
            whole.samples += other.samples
            whole.token_caps = list(dict.fromkeys(whole.token_caps + other.token_caps))
            whole.note_environment(other)
            whole.note_code(other)

        folders = [part_folder(self._whole, shard) for shard in self.shards]
        offsets = [list(folder.offsets().values()) for folder in folders]
        samples_per_row = whole.config["sampling"]["n"]
        for folder in folders:
            if missing := folder.missing_states():
                raise ValueError(
                    f"'{folder.path}' lacks the hidden states of {len(missing)} samples; copy its "
                    f"whole folder, or delete its {METRICS} and run that part again"
                )
        into.begin(whole)
        for folder in folders:
            into.take_states_of(folder)
        # Rows were dealt to the parts in turn, so taking one from each restores the input's order.
        into.write_predictions(
            folder.prediction_at(offset)
            for start in range(0, len(offsets[0]), samples_per_row)
            for folder, part_offsets in zip(folders, offsets, strict=True)
            for offset in part_offsets[start : start + samples_per_row]
        )
        speeds = [
            speed for metrics in self._metrics.values() if (speed := (metrics or {})["speed"])
        ]
        totals = ("seconds", "samples", "prompt_tokens", "output_tokens", *ENGINE_COUNTS)
        return whole, speed_of(*(sum(speed.get(name, 0) for speed in speeds) for name in totals))
