"""The file in which runs collect their results."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

FORMAT_VERSION = 2

# A part is unfinished if the run ended before the part reached its limit.
Status = Literal["passed", "failed", "unfinished"]


class Machine(NamedTuple):
    """A card and a version of JAX, which together head a column of the table."""

    card: str
    jax: str


@dataclass(frozen=True)
class Result:
    """How one part ended on one machine."""

    part: str
    card: str
    jax: str
    ended_at: str  # It is in ISO format and UTC, so that later ones sort last.
    status: Status
    seconds: int
    error: str | None
    rows: list[dict[str, Any]]

    @property
    def machine(self) -> Machine:
        return Machine(self.card, self.jax)


class Results:
    """The latest result of each part on each machine. A file holds toy results or real ones."""

    def __init__(self, path: Path, toy: bool, others: Sequence[Path] = ()) -> None:
        self.path = path
        self.toy = toy
        self._latest: dict[tuple[Machine, str], Result] = {}
        sources = [path, *others] if path.exists() else others
        found = [result for source in sources for result in _read(source, toy)]
        # Writing at once shows a bad path before any part has taken its time.
        self.add(found)

    @property
    def machines(self) -> list[Machine]:
        return sorted({machine for machine, _ in self._latest})

    def get(self, machine: Machine, part: str) -> Result | None:
        return self._latest.get((machine, part))

    def add(self, results: Iterable[Result]) -> None:
        """Keep the results, and write the file, so that a run that is killed loses one part."""
        for result in results:
            earlier = self.get(result.machine, result.part) or result
            self._latest[result.machine, result.part] = max(result, earlier, key=_precedence)
        content = {
            "format_version": FORMAT_VERSION,
            "toy": self.toy,
            "results": [dataclasses.asdict(result) for result in self._latest.values()],
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.path.with_name(f"{self.path.name}.tmp")
        temporary.write_text(json.dumps(content, indent=1))
        temporary.replace(self.path)

    def still_to_run(self, parts: Iterable[str], machine: Machine) -> list[str]:
        """Returns the parts that have not passed.

        Failed parts come last, so that one that hangs cannot hold up the others in every run.
        """
        statuses = {name: getattr(self.get(machine, name), "status", None) for name in parts}
        left = [name for name, status in statuses.items() if status != "passed"]
        return sorted(left, key=lambda name: statuses[name] == "failed")


def _precedence(result: Result) -> tuple[bool, str]:
    return result.status != "unfinished", result.ended_at


def _read(path: Path, toy: bool) -> list[Result]:
    try:
        content = json.loads(path.read_text())
        if content["format_version"] != FORMAT_VERSION:
            raise ValueError("another format")
        is_toy = content["toy"]
        results = [Result(**entry) for entry in content["results"]]
        if not all(isinstance(row, dict) for result in results for row in result.rows):
            raise ValueError("damaged rows")
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} does not hold results of this version of gpu_check.py") from None
    if is_toy != toy:
        kind = "toy" if is_toy else "real"
        raise ValueError(f"{path} holds {kind} results, and toy ones never mix with real ones")
    return results
