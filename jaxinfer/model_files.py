"""Finding a model's files, in a folder or on the Hugging Face hub."""

import logging
import re
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, snapshot_download
from tqdm import tqdm

from jaxinfer.text_files import read_json
from jaxinfer.validation import closest, first_line, similar_path

logger = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
# Suggested for a mistyped name, along with whatever is already downloaded.
KNOWN_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
SHIPPED_SHAPES = Path(__file__).parent / "configs" / "shapes"
_CHECK_ACCESS = "check the spelling, the network and, for a private model, `hf auth login`"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


class ModelFiles:
    """Settings and tokenizer are fetched at once; weights only after the model is accepted."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision: str | None = None  # the hub's commit
        self.folder = Path(name).expanduser()
        if self.folder.is_dir():
            return
        if self.folder.exists():
            raise ValueError(f"'{name}' is a file; name the folder that holds config.json")
        if not _HUB_NAME.fullmatch(name):
            raise ValueError(f"there is no folder '{name}'; {self._advice()}")
        if name in _shipped_shapes():
            self.folder = SHIPPED_SHAPES / name
            return
        self.folder = self._download(SMALL_FILES, revision, tqdm_class=_NoProgressBar)
        self.revision = self.folder.name

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.folder / filename
        return read_json(path) if path.exists() else None

    def fetch(self, patterns: list[str]) -> None:
        """Downloads more of a hub model's files."""
        if self.revision:
            logger.info("downloading the weights of %s", self.name)
            self._download(patterns, self.revision)

    def weight_files(self) -> list[Path]:
        index = self.read_json("model.safetensors.index.json")
        names = ["model.safetensors"]
        if index and not (self.folder / names[0]).exists():
            names = sorted(set(index.get("weight_map", {}).values()))
        if not all((self.folder / name).exists() for name in names):
            self.fetch(names)
        missing = [name for name in names if not (self.folder / name).is_file()]
        if not missing:
            return [self.folder / name for name in names]
        if index:
            raise ValueError(f"{self.name} lacks {missing[0]}, which its index lists")
        self.fetch(["*.safetensors"])  # AutoGPTQ names the file after its settings
        if others := sorted(self.folder.glob("*.safetensors")):
            return others
        if self.revision or any(self.folder.glob("*.bin")) or any(self.folder.glob("*.pt*")):
            offline = " in the cache (or else the hub is out of reach)" if self.revision else ""
            raise ValueError(
                f"{self.name} has no safetensors weights{offline}, and pickled .bin weights can "
                "run code, so they are not read; convert them with transformers: "
                f"AutoModelForCausalLM.from_pretrained({self.name!r}).save_pretrained(FOLDER)"
            )
        raise ValueError(f"{self.name} has no weights; load_format='dummy' makes random ones")

    def _download(self, patterns: list[str], revision: str | None, **options: Any) -> Path:
        try:
            return Path(
                snapshot_download(self.name, revision=revision, allow_patterns=patterns, **options)
            )
        except Exception as error:  # the hub's HTTP client has classes of its own
            # Offline, what transformers downloaded is enough, though it left some small files out.
            cached = getattr(error, "snapshot_path", None)
            if patterns is SMALL_FILES and cached and Path(cached, "config.json").exists():
                return Path(cached)
            raise ValueError(f"model '{self.name}' {self._problem(error, revision)}") from None

    def _problem(self, error: Exception, revision: str | None) -> str:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        cause = cause or error
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if isinstance(cause, errors.GatedRepoError):
            return "is gated; accept its licence on the hub, then run `hf auth login`"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"has no revision {revision!r}; give a branch, tag or commit"
        if constants.HF_HUB_OFFLINE and not self.revision:
            advice = self._advice("unset HF_HUB_OFFLINE to download it")
            return f"is not a folder or in the download cache; {advice}"
        if status == 429 or status >= 500:
            return f"could not be downloaded: the hub answered {status}; try again later"
        if self.revision:
            return f"has weights that could not be downloaded ({first_line(cause)}); try again"
        if status or isinstance(cause, errors.HFValidationError):
            at = f" at revision {revision!r}" if revision else ""
            return f"is not a folder, and the hub did not supply it{at}; {self._advice()}"
        return (
            "is not a folder or in the download cache, and the hub cannot be reached "
            f"({first_line(cause)}); {self._advice()}"
        )

    def _advice(self, if_well_spelt: str = _CHECK_ACCESS) -> str:
        downloaded = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots")
        names = [
            path.parent.name.removeprefix("models--").replace("--", "/") for path in downloaded
        ]
        names += KNOWN_MODELS + _shipped_shapes()
        by_ending = {name.rpartition("/")[2]: name for name in names}
        match = (
            similar_path(self.folder)
            or closest(self.name, names, cutoff=0.8)
            or by_ending.get(closest(self.name, by_ending, cutoff=0.8) or "")
        )
        if match and match != self.name:
            return f"did you mean '{match}'?"
        if not _HUB_NAME.fullmatch(self.name):
            return "check the path"
        return if_well_spelt


def _shipped_shapes() -> list[str]:
    return [path.parent.name for path in SHIPPED_SHAPES.glob("*/config.json")]
