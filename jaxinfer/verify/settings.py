"""The settings of `jaxinfer verify`, beside `LLM`'s arguments."""

from typing import Annotated, Any, Literal

from pydantic import Field

from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.config.base import ONE_OR_MANY, Name, Positive, Settings, Size
from jaxinfer.experiments.run_config import RunConfig

DEFAULT_LENGTH = 2048
LONGEST_DEFAULT_EDGE = 8192
FIRST_ROWS = 1000  # The questions are chosen among this many rows of a file or task.
MAX_SAMPLES_PER_PROMPT = 4
ANSWER_TOKENS = 256
NEEDS_TORCH = "it needs torch: pip install 'jaxinfer[verify]'"
QUESTIONS = ["What is the capital of France?", "In one sentence, what is gravity?"]


class VerifySettings(Settings):
    """Says which prompts to check, up to what length, and against which reference."""

    prompt: Annotated[list[Name], ONE_OR_MANY] = Field([], description="your own prompts")
    input: Name | None = Field(None, description="or a file of them, as for the generate task")
    samples: Annotated[Positive, Field(le=FIRST_ROWS)] = Field(
        3, description="how many prompts to take from a file or task"
    )
    chat: bool = Field(True, description="put prompts through the chat template")
    max_tokens: Positive | None = Field(
        None, description=f"the limit for each answer; by default the run's, or {ANSWER_TOKENS}"
    )
    max_length: Annotated[Size, Field(ge=16)] | None = Field(
        None,
        description=f"the longest sequence to check; by default {DEFAULT_LENGTH}, or past a "
        f"window, chunk or original RoPE length of up to {LONGEST_DEFAULT_EDGE}",
    )
    reference: Literal["auto", "transformers", "plain"] = "auto"
    output_json: Name | None = Field(None, description="a file for the report")

    def run_of(self, engine: EngineConfig, given: RunConfig | None) -> RunConfig:
        """Returns the given run with these flags applied, or else a run that asks QUESTIONS."""
        if self.prompt and self.input:
            raise ValueError("give --prompt or --input, not both")
        chat = self.model_dump(include={"chat"}, exclude_unset=True)
        task: Any
        if given and not (self.prompt or self.input):
            task = given.task.model_dump(exclude_unset=True)
            sampling = given.sampling
            # A task without a `chat` key, such as perplexity, already does what --no-chat asks.
            if given.task.uses_chat or self.chat:
                task |= chat
        else:
            task, sampling = self._wording_and_sampling(given)
            task |= {"input": self.input} if self.input else {"prompts": self.prompt or QUESTIONS}
            task |= chat
        return RunConfig(engine=engine, task=task, sampling=sampling, output_dir=".")

    def _wording_and_sampling(self, given: RunConfig | None) -> tuple[Any, SamplingParams | None]:
        """Prompts from flags keep a `generate` run's settings. A benchmark's would not suit."""
        if not given or given.task.name != "generate":
            return {"name": "generate"}, SamplingParams(temperature=0)
        kept = {"name", "chat", "answer_prefix"}
        if self.input:
            kept.add("prompt_template")
        return given.task.model_dump(include=kept, exclude_unset=True), given.sampling
