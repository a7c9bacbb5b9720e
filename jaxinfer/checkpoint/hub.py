"""Finding a model's files, in a folder or on the Hugging Face hub."""

import logging
import re
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, constants, errors, snapshot_download
from tqdm import tqdm

from jaxinfer.utils.errors import brief, closest, first_line, similar_path
from jaxinfer.utils.text_files import read_json

logger = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
# These are suggested for a mistyped name, along with whatever is already downloaded.
KNOWN_MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
SHIPPED_SHAPES = Path(__file__).parent.parent / "configs" / "shapes"
RETRY_SECONDS = (1, 2, 4)  # The wait before each further attempt.
# These errors are matched by name, since the hub's HTTP library differs between its versions. A hub
# that cannot be reached at all is not tried again, so that an offline machine fails at once.
_BROKEN_CONNECTION = ("ReadError", "ReadTimeout", "RemoteProtocolError")
_CHECK_ACCESS = "check the spelling, the network and, for a private model, `hf auth login`"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


class ModelFiles:
    """The local folder of a model, which may be the download cache's copy of a hub model.

    The config and the tokenizer are downloaded at once, and the weights only when they are needed.
    """

    def __init__(
        self, name: str, revision: str | None = None, download_dir: str | None = None
    ) -> None:
        self.name = name
        self._cache = Path(download_dir).expanduser() if download_dir else None
        self.revision: str | None = None  # The hub's commit. A local folder has none.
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

    def fetch(self, patterns: list[str], **options: Any) -> None:
        """Downloads more of a hub model's files."""
        if self.revision:
            logger.info("downloading the weights of %s", self.name)
            self._download(patterns, self.revision, **options)

    def weight_files(self) -> list[Path]:
        """Returns the model's safetensors files, and downloads any that are missing."""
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
        # AutoGPTQ names the file after its settings. The hub's `*` also matches a slash.
        self.fetch(["*.safetensors"], ignore_patterns=["*/*"])
        if others := sorted(self.folder.glob("*.safetensors")):
            return others
        self.refuse_model_in_subfolder()
        if self.revision or any(self.folder.glob("*.bin")) or any(self.folder.glob("*.pt*")):
            offline = " in the cache (or else the hub is out of reach)" if self.revision else ""
            raise ValueError(
                f"{self.name} has no safetensors weights{offline}, and pickled .bin weights can "
                "run code, so they are not read; convert them with transformers: "
                f"AutoModelForCausalLM.from_pretrained({self.name!r}).save_pretrained(FOLDER)"
            )
        raise ValueError(f"{self.name} has no weights; load_format='dummy' makes random ones")

    def refuse_model_in_subfolder(self) -> None:
        """Raises if subfolders hold weights, as after training. The user has to choose one."""
        weights = (PurePosixPath(name) for name in self._list_safetensors())
        subfolders = sorted({str(path.parent) for path in weights} - {"."})
        if not subfolders:
            return
        first = subfolders[0]
        advice = f"name one as the model, such as '{self.folder / first}'"
        if self.revision:
            advice = (
                f"download one with `hf download {self.name} --include '{first}/*' --local-dir "
                f"DIR`, and name DIR/{first} as the model"
            )
        raise ValueError(
            f"{self.name} has its weights in a subfolder ({brief(subfolders)}); {advice}. That "
            "folder also needs config.json and the tokenizer"
        )

    def _list_safetensors(self) -> list[str]:
        if not self.revision:
            paths = [*self.folder.glob("*/*.safetensors"), *self.folder.glob("*/*/*.safetensors")]
            return [path.relative_to(self.folder).as_posix() for path in paths]
        try:
            names = _with_retries(HfApi().list_repo_files, self.name, revision=self.revision)
        except Exception:  # The listing would only have made the caller's error more exact.
            return []
        return [name for name in names if name.endswith(".safetensors")]

    def _download(self, patterns: list[str], revision: str | None, **options: Any) -> Path:
        try:
            return Path(
                _with_retries(
                    snapshot_download,
                    self.name,
                    revision=revision,
                    cache_dir=self._cache,
                    allow_patterns=patterns,
                    **options,
                )
            )
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            # Offline, what transformers downloaded is enough, though it left some small files out.
            cached = getattr(error, "snapshot_path", None)
            if patterns is SMALL_FILES and cached and Path(cached, "config.json").exists():
                return Path(cached)
            raise ValueError(
                f"model '{self.name}' {self._describe_failure(error, revision)}"
            ) from None

    def _describe_failure(self, error: Exception, revision: str | None) -> str:
        """Explains a failed download, in words that follow the model's name."""
        cause = _cause(error)
        status = _http_status(cause)
        if isinstance(cause, errors.GatedRepoError):
            return "is gated; accept its licence on the hub, then run `hf auth login`"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"has no revision {revision!r}; give a branch, tag or commit"
        if constants.HF_HUB_OFFLINE and not self.revision:
            advice = self._advice("unset HF_HUB_OFFLINE to download it")
            return f"is not a folder or in the download cache; {advice}"
        if _is_busy(status):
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

    def _advice(self, fallback: str = _CHECK_ACCESS) -> str:
        """Suggests a model or a folder with a similar name, if there is one."""
        downloaded = Path(self._cache or constants.HF_HUB_CACHE).glob("models--*/snapshots")
        names = [
            path.parent.name.removeprefix("models--").replace("--", "/") for path in downloaded
        ]
        names += KNOWN_MODELS + _shipped_shapes()
        by_short_name = {name.rpartition("/")[2]: name for name in names}
        match = (
            similar_path(self.folder)
            or closest(self.name, names, cutoff=0.8)
            or by_short_name.get(closest(self.name, by_short_name, cutoff=0.8) or "")
        )
        if match and match != self.name:
            return f"did you mean '{match}'?"
        if not _HUB_NAME.fullmatch(self.name):
            return "check the path"
        return fallback


def _with_retries(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Retries a call to the hub, whose client retries downloads but not the listing of files."""
    for seconds in RETRY_SECONDS:
        try:
            return call(*arguments, **options)
        except Exception as error:
            cause = _cause(error)
            if not (_is_busy(_http_status(cause)) or type(cause).__name__ in _BROKEN_CONNECTION):
                raise
            logger.info("the hub failed (%s); trying again in %d s", first_line(cause), seconds)
            time.sleep(seconds)
    return call(*arguments, **options)


def _cause(error: Exception) -> BaseException:
    """When a request fails, the hub's client reports only that the cache has no copy either."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _http_status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _is_busy(status: int) -> bool:
    return status == 429 or status >= 500


def _shipped_shapes() -> list[str]:
    """Lists the models whose config.json ships with jaxinfer, for use with dummy weights."""
    return [path.parent.name for path in SHIPPED_SHAPES.glob("*/config.json")]
