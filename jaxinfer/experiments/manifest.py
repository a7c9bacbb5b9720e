"""The record of what was run, and on what. It decides whether two runs are one experiment."""

import functools
import hashlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from jaxinfer.experiments import thinking
from jaxinfer.experiments.hashes import hash_of
from jaxinfer.experiments.input_hash import INPUT, HashedInput
from jaxinfer.experiments.model_hashes import (
    ADAPTER,
    COMPRESSION_SOURCE,
    FAMILY_SOURCE,
    HOOK_SOURCE,
    MODEL_CONTENT,
    MODEL_SAMPLE,
    PATTERN_SOURCE,
    PER_HEAD_FILE,
    model_hashes,
)
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.scoring.user_code import CodeName, is_code
from jaxinfer.tasks import Task
from jaxinfer.utils.dotted_keys import MISSING, value_at

FORMAT_VERSION = 1
# Raise this when the same predictions get other scores or metrics.
SCORING_VERSION = 2
PACKAGES = ("jaxinfer", "jax", "jaxlib", "flax", "numpy", "transformers", "tokenizers")
MAX_ROWS = 5_000_000
DETERMINISTIC = "engine.deterministic"
SPECIAL_TOKENS = "engine.special_tokens_in_messages"
REASONING_PARSER = "engine.reasoning_parser"
PROMPT_DATE = "engine.chat_template_date"
# What runs did before each of these settings existed.
BEFORE_THE_SETTING = {
    SPECIAL_TOKENS: True,
    "engine.enable_expert_parallel": False,
    REASONING_PARSER: "none",
    PROMPT_DATE: None,
    "engine.tool_call_parser": "auto",
    "engine.generation_config": "auto",
    "engine.enable_lora": False,
    "engine.max_loras": 1,
    "engine.kv_cache_dtype": "auto",
    "engine.logprobs_mode": "raw_logprobs",
    "sampling.bad_words": [],
    "sampling.detokenize": True,
    "sampling.hidden_states": [],
    "sampling.logits_processors": [],
    "sampling.steering": [],
    "sampling.stop_in_reasoning": True,
    "sampling.prompt_logprobs_start": 0,
    "task.keep_prompt": False,
    "task.scorer_timeout": Task.model_fields["scorer_timeout"].default,
}

# An experiment is identified by the settings that differ from their defaults, by dotted key, and
# by hashes of the files that they name.
Experiment = dict[str, Any]


class Manifest(BaseModel, extra="allow"):
    format_version: int = FORMAT_VERSION
    scoring_version: int = 1  # The first manifests have none.
    config: dict[str, Any]  # with what the model and the devices decided filled in
    experiment: Experiment
    model_revision: str | None
    # If `engine.model` is an adapter, this has its base's `model` and `revision`.
    base_model: dict[str, str | None] | None = None
    prompts_hash: str
    samples: int
    token_caps: list[int | None]
    versions: dict[str, str | None]
    devices: list[str]
    attention_backend: str
    matmul_backend: str | None = None  # Older manifests do not say.
    original_rope_length: int | None = None
    # This is what the checkpoint asks to quantize, and the run did not. Older manifests do not say.
    left_unquantized: list[str] | None = None
    # A resumed or split run lists here any other versions, devices or back ends that made rows.
    other_environments: list[dict[str, Any]] = []
    # This has the SHA-256 of each of the user's modules. It is null if the rows were scored by
    # several versions of them, until they are all scored again at the run's end.
    code: dict[str, str] | None = {}
    rescored_from: str | None = None  # the run whose outputs `jaxinfer score` copied

    @property
    def environment(self) -> dict[str, Any]:
        fields = {"versions", "devices", "attention_backend", "matmul_backend"}
        return self.model_dump(include=fields)

    @property
    def predates_deterministic_default(self) -> bool:
        """Whether the run began without `deterministic`, back when that was the default."""
        return DETERMINISTIC not in self.experiment

    @property
    def thinks(self) -> bool:
        return self.setting(REASONING_PARSER) != "none"

    @property
    def prompt_date(self) -> str | None:
        """None if the template writes no date, or if the run is older than the setting."""
        return self.setting(PROMPT_DATE)

    def setting(self, dotted: str) -> Any:
        value = value_at(self.config, dotted)
        return BEFORE_THE_SETTING.get(dotted, MISSING) if value is MISSING else value

    def difference_in_model(self, other: "Manifest") -> str | None:
        """Names a resolved setting that keeps two sets of one experiment's rows from mixing."""
        sampling_keys = [f"sampling.{key}" for key in thinking.DECIDED_KEYS if self.thinks]
        for key in ("engine.dtype", REASONING_PARSER, *sampling_keys):
            if self.setting(key) != other.setting(key):
                return key
        if self.prompt_date and other.prompt_date and self.prompt_date != other.prompt_date:
            return PROMPT_DATE
        if self.original_rope_length != other.original_rope_length:
            return "RoPE for short sequences, which an older jaxinfer got wrong,"
        return None

    def difference_in_thinking(self, config: RunConfig) -> str | None:
        """With a model that thinks, spelling out a task's cap or a default changes the run."""
        if not (self.thinks and config.task.generates) or config.samples_as_the_model_recommends:
            return None
        assert config.sampling
        sampling = thinking.for_a_thinking_model(config.sampling)
        for key in thinking.DECIDED_KEYS:
            if getattr(sampling, key) != self.setting(f"sampling.{key}"):
                return f"sampling.{key}"
        return None

    def first_difference(self, experiment: Experiment) -> str | None:
        """Names a key that differs. Spelling out a value that was in effect anyway is no change."""
        for key in experiment | self.experiment:
            if key == MODEL_CONTENT and key not in self.experiment:
                continue  # An older folder knows its model by MODEL_SAMPLE alone.
            if key == PROMPT_DATE and not self.prompt_date:
                continue  # An older run resumes with the date that gives it the same prompts.
            if key == "sampling.max_tokens" and key not in experiment and not self.setting(key):
                continue  # The task's cap became `max_answer_tokens`, which a repeat names.
            if experiment.get(key, "default") not in (
                self.experiment.get(key, MISSING),
                self.setting(key),
            ):
                return key
        return None

    def different_files(self, other: "Manifest") -> dict[str, tuple[str, str]]:
        """Returns the two runs' hashes of each kind of file in which they differ."""
        both = self.experiment.keys() & other.experiment.keys()
        keys = {
            "model_files": MODEL_CONTENT if MODEL_CONTENT in both else MODEL_SAMPLE,
            "per_head_file": PER_HEAD_FILE,
            "pattern_source": PATTERN_SOURCE,
            "family_source": FAMILY_SOURCE,
            "layer_hook_source": HOOK_SOURCE,
            "kv_compression_source": COMPRESSION_SOURCE,
            "adapter": ADAPTER,
        }
        different = {
            name: (self.experiment[key], other.experiment[key])
            for name, key in keys.items()
            if key in both and self.experiment[key] != other.experiment[key]
        }
        if self.code and other.code and self.code != other.code:
            different["task_code"] = hash_of(self.code), hash_of(other.code)
        return different

    def note_code(self, other: "Manifest") -> None:
        if self.code != other.code:
            self.code = None

    def note_environment(self, other: "Manifest") -> None:
        for environment in (other.environment, *other.other_environments):
            if environment not in (self.environment, *self.other_environments):
                self.other_environments.append(environment)

    def changes_in(self, other: "Manifest") -> list[str]:
        return [key for key, value in self.environment.items() if other.environment[key] != value]


def identify(config: RunConfig) -> Experiment:
    """Returns what identifies the experiment.

    This reads the whole input, and so finds whatever is wrong with it before a model loads.
    """
    input_hash = check_and_hash_input(config)
    # Files count by their content, wherever they are.
    left_out = {
        "engine": {
            "distributed",
            "model",
            "revision",
            "tokenizer",
            "tokenizer_revision",
            "download_dir",
            "chat_template",
            "family",
            "layer_hook",
            "kv_compression",
            "sparse_attention",
            "speculative_config",
        },
    }
    choices: Experiment = {}
    for name in ("engine", "sampling"):
        if section := getattr(config, name):
            given = section.model_dump(
                mode="json", exclude_defaults=True, exclude=left_out.get(name)
            )
            choices |= {f"{name}.{key}": value for key, value in given.items()}
    choices |= task_choices(config.task)
    if speculation := config.engine.speculative_config:
        given = speculation.model_dump(exclude_none=True, exclude={"model", "revision"})
        choices |= {f"engine.speculative_config.{key}": value for key, value in given.items()}
    if sparse := config.engine.sparse_attention:
        given = sparse.model_dump(mode="json", exclude_defaults=True, exclude={"config"})
        choices |= {f"engine.sparse_attention.{key}": value for key, value in given.items()}
    if compression := config.engine.kv_compression:
        own_code = {"method"} if is_code(compression.method) else None
        given = compression.model_dump(mode="json", exclude_none=True, exclude=own_code)
        choices |= {f"engine.kv_compression.{key}": value for key, value in given.items()}
    if "deterministic" in config.engine.model_fields_set:
        choices[DETERMINISTIC] = config.engine.deterministic
    return choices | {
        "the use of generation_config.json": config.samples_as_the_model_recommends,
        INPUT: input_hash,
        **model_hashes(config.engine),
    }


def task_choices(task: Task) -> Experiment:
    """Data counts by its rows, and code by its name, wherever they are."""
    source = dict.fromkeys(("prompts", "input", "revision"), True)
    left_out: Any = source | {"few_shot": source, "haystack": True, "scorer_timeout": True}
    given = task.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
    for key, name in task.imports.items():
        given[key] = str(CodeName.parse(name)._replace(folder=""))
    return {f"task.{key}": value for key, value in given.items()}


def package_versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    packages = {name: version(name) for name in PACKAGES}
    return {"python": platform.python_version(), "jaxinfer_source": _source_hash()} | packages


@functools.cache
def _source_hash() -> str:
    """Two checkouts can have one version number, and round differently."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for package in ("jaxinfer", "pallas_kernels"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def check_and_hash_input(config: RunConfig) -> str:
    config.task.require_rows()
    rows = HashedInput(config.task)
    seen = set()
    asked = len(getattr(config.task, "lengths", ())) * (getattr(config.task, "samples", 0) or 0)
    for row in rows:
        if str(row.id) in seen:
            raise ValueError(
                f"{row.place}: the id {row.id!r:.60} is used twice (a row without one gets its "
                "number, from 0)"
            )
        seen.add(str(row.id))
        if max(asked, len(seen)) > MAX_ROWS:
            raise ValueError(f"the task has more rows than the limit of {MAX_ROWS:,}")
    return rows.hash
