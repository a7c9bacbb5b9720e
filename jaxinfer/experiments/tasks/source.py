"""Where records come from: the config itself, a file, or a data set on the hub."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from jaxinfer.config.base import Name, Settings
from jaxinfer.config.paths import is_hub_data
from jaxinfer.experiments.records import read_records
from jaxinfer.experiments.records.fields import Records
from jaxinfer.experiments.records.hub import HubDataset

HUB_KEYS = ("subset", "split", "revision")


class Source(Settings):
    """A task's rows and its few-shot examples are both named by these keys."""

    prompts: list[Any] | None = None
    input: Name | None = None
    subset: Name | None = None
    split: Name | None = None
    revision: Name | None = None

    def check_source(self) -> None:
        if (self.prompts is None) == (self.input is None):
            raise ValueError("give either `prompts` or `input`")
        for key in HUB_KEYS:
            if getattr(self, key) and not self._dataset:
                raise ValueError(
                    f"`{key}` is for a hub data set, but the `input` is not "
                    "hf://datasets/OWNER/NAME; remove it, or name an `input` beside it"
                )

    def records(self, section: str, needed: Collection[str], optional: Collection[str]) -> Records:
        """`section` is the config's name for this source. The columns identify a table's header."""
        if self._dataset:
            return self._dataset.records()
        if self.input:
            return read_records(Path(self.input), needed, optional)
        return ((f"{section}.prompts.{n}", item) for n, item in enumerate(self.prompts or ()))

    def at_commit(self) -> Self:
        return self.model_copy(update={"revision": self._dataset.commit}) if self._dataset else self

    @property
    def _dataset(self) -> HubDataset | None:
        if not is_hub_data(self.input):
            return None
        return HubDataset(str(self.input), self.subset, self.split, self.revision)
