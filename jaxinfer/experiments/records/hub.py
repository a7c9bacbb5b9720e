"""Reads a data set from the Hugging Face hub, at one commit."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.config.paths import HUB_DATA_PREFIX
from jaxinfer.experiments.records.arrow import BATCH_ROWS, batch_records, require_package
from jaxinfer.experiments.records.fields import Records
from jaxinfer.utils.errors import first_line, suggest


class HubDataset(NamedTuple):
    url: str
    subset: str | None
    split: str | None
    revision: str | None

    @property
    def repository(self) -> str:
        name = self.url.removeprefix(f"{HUB_DATA_PREFIX}datasets/")
        if name.count("/") != 1 or name == self.url or "@" in name:
            raise ValueError(
                f"{self.url}: write a hub data set as hf://datasets/OWNER/NAME, and choose within "
                "it with `subset`, `split` and `revision`"
            )
        return name

    @property
    def commit(self) -> str:
        return _resolve(self.repository, self.revision)

    def records(self) -> Records:
        require_package("datasets", self.url)
        splits = _load(self.repository, self.subset, self.commit)
        split = self.split or (next(iter(splits)) if len(splits) == 1 else None)
        if split not in splits:
            problem = f"has no split {split!r}" if split else "needs a `split`"
            raise ValueError(f"{self.url} {problem}; {suggest(split or '', splits)}")
        batches = splits[split].with_format("arrow").iter(BATCH_ROWS)
        return batch_records(f"{self.url}, split {split}", batches)


@functools.cache
def _resolve(repository: str, revision: str | None) -> str:
    """The answer is kept, so that a push during a run cannot change its rows.

    Downloading the card also notes the commit in the hub's cache, for use offline.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            folder = snapshot_download(
                repository, repo_type="dataset", revision=revision, allow_patterns="README.md"
            )
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise _not_supplied(repository, error) from None
    return Path(folder).name


@functools.lru_cache(maxsize=8)
def _load(repository: str, subset: str | None, commit: str) -> Any:
    import datasets

    try:
        splits = datasets.load_dataset(repository, subset, revision=commit)
    except Exception as error:
        raise _not_supplied(repository, error) from None
    # Offline, `datasets` takes its newest copy whatever the revision, and so does a local folder
    # that has the data set's name.
    files = [file["filename"] for split in splits.values() for file in split.cache_files]
    if not all(commit in Path(file).parts for file in files):
        raise _not_supplied(repository, ValueError(f"the local copy is not of commit {commit}"))
    return splits


def _not_supplied(repository: str, error: Exception) -> ValueError:
    return ValueError(
        f"the hub did not supply the data set {repository} ({first_line(error)[:300]}); check its "
        "name, `subset` and `revision`, or name a copy with task.input=FILE"
    )
