"""The validated config of one run."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, SerializeAsAny, field_validator, model_validator

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.config.base import Name, Settings
from jaxinfer.experiments.tasks import make_task
from jaxinfer.tasks import Task
from jaxinfer.utils.errors import brief

MAX_SHARDS = 10_000
# These keys of `sampling` concern the model's layers, and not the choice of tokens.
LAYER_KEYS = ("steering", "hidden_states", "hidden_states_pooling", "context_tokens")


class Shard(NamedTuple):
    """A part of a split run. It has every `of`-th row from row `number` on, counted from 1."""

    number: int
    of: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        return cls(*map(int, text.split("/")))

    def holds(self, position: int) -> bool:
        return position % self.of == self.number - 1

    @property
    def folder_name(self) -> str:
        return f"{self.number}-of-{self.of}"


class RunConfig(Settings):
    engine: EngineConfig
    task: Annotated[SerializeAsAny[Task], BeforeValidator(lambda v: make_task(v, trust_code=True))]
    sampling: SamplingParams | None = None  # None leaves it to the task or the model.
    output_dir: Name
    shard: str | None = None

    @field_validator("engine", mode="before")
    @classmethod
    def _deterministic_by_default(cls, value: Any) -> Any:
        """Resuming and splitting change what shares a step, which must not change a row."""
        return {"deterministic": True} | value if isinstance(value, dict) else value

    @field_validator("sampling", mode="before")
    @classmethod
    def _refuse_processors(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("logits_processors"):
            raise ValueError(
                "a run cannot take logits_processors; use logit_bias, allowed_token_ids or "
                "bad_words, or call LLM from Python"
            )
        return value

    @field_validator("shard", mode="before")
    @classmethod
    def _check_shard(cls, value: Any) -> str | None:
        if value is None:
            return None
        numbers = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", str(value))
        if not numbers or not int(numbers[1]) <= int(numbers[2]) <= MAX_SHARDS:
            raise ValueError(
                f"write it like 2/4, with up to {MAX_SHARDS} parts, not {brief(value)}"
            )
        # Job arrays count from 0 or from 1. Either way, each part comes up once.
        return f"{int(numbers[1]) or numbers[2]}/{numbers[2]}"

    @model_validator(mode="after")
    def _refuse_what_cannot_be_scored(self) -> "RunConfig":
        if self.sampling and not self.sampling.detokenize:
            raise ValueError("a run stores and scores text, so unset sampling.detokenize")
        if self.engine.logprobs_mode.endswith("logits") and not self.task.generates:
            raise ValueError(
                f"the task {self.task.name} is scored by logprobs, and engine.logprobs_mode is "
                f"{self.engine.logprobs_mode}; unset it"
            )
        return self

    @model_validator(mode="after")
    def _apply_the_tasks_defaults(self) -> "RunConfig":
        if (defaults := self.task.sampling_defaults) is not None:
            given = self.sampling.model_dump(exclude_unset=True) if self.sampling else {}
            is_capped = given.get("max_tokens") or given.get("max_answer_tokens")
            cap: dict[str, Any] = {} if is_capped else {"max_tokens": self.task.token_cap()}
            sampling = SamplingParams(**defaults | given | cap)
            # A cap that is the task's, and not the user's, leaves out a thought.
            sampling.model_fields_set.difference_update(cap)
            self.task.check_sampling(sampling)
            self.__dict__["sampling"] = sampling  # Assigning would run this validator again.
        return self

    @property
    def samples_as_the_model_recommends(self) -> bool:
        """A seed alone does not turn that off, or reseeding a run would change its temperature.

        Nor does looking at or steering the layers, which is compared with a run that does not.
        """
        if self.sampling is None:
            return True
        given = self.sampling.model_fields_set
        return bool(given) and given <= {"seed", *LAYER_KEYS}

    @property
    def seed(self) -> int:
        if self.sampling and self.sampling.seed is not None:
            return self.sampling.seed
        return self.engine.seed or 0

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def part(self) -> Shard:
        return Shard.parse(self.shard or "1/1")
