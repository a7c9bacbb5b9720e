"""Makes a run's prompts with the tokenizer alone, to show what the run would ask."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxinfer.experiments.manifest import check_and_hash_input
from jaxinfer.experiments.requests import RequestBuilder, RowRequest
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.scorer import Scorer
from jaxinfer.experiments.scoring_checks import check_references, require_columns
from jaxinfer.tasks import Model

SHOWN_ROWS = 2


class ShownRow(NamedTuple):
    id: int | str
    prompt: str
    num_tokens: int
    continuations: list[str]
    references: list[Any] | None


@dataclass
class Problem:
    """The rows that have one kind of trouble."""

    count: int = 0
    first: str = ""

    def add(self, description: str) -> None:
        self.count += 1
        self.first = self.first or description


@dataclass
class DryRun:
    max_model_len: int
    warnings: list[str]
    shown: list[ShownRow] = field(default_factory=list)
    rows: int = 0
    lengths: list[int] = field(default_factory=list)  # of the prompts that could be made
    refused: Problem = field(default_factory=Problem)
    truncated: Problem = field(default_factory=Problem)
    cramped: Problem = field(default_factory=Problem)  # The context ends before their cap does.

    def measure(self, request: RowRequest) -> None:
        row = request.row
        length = len(request.longest_prompt.token_ids)
        room = self.max_model_len - length
        self.lengths.append(length)
        if room < 1:
            self.refused.add(f"{row.place}: the prompt has {length:,} tokens, and does not fit")
        elif room < (row.max_tokens or 0):
            self.cramped.add(f"{row.place}: room for {room:,} of {row.max_tokens:,} tokens")
        if lost := row.labels.get("truncated_tokens"):
            self.truncated.add(f"{row.place}: {lost:,} tokens")


def dry_run(config: RunConfig) -> DryRun:
    """Refuses the input that a run would refuse before it loads a model, and writes nothing."""
    task = config.task
    check_and_hash_input(config)
    require_columns(task)
    with Scorer(task, samples_per_row=1) as scorer:
        scorer.require_code()
        warnings = check_references(scorer, task.read())
        model = _without_weights(config)
        builder = RequestBuilder(config, model)
        result = DryRun(model.config.max_model_len or 0, warnings)
        for position, row in enumerate(builder.rows()):
            if not config.part.holds(position):
                continue
            result.rows += 1
            try:
                request = builder.build(row)
            except ValueError as error:
                result.refused.add(f"{row.place}: {error}")
                continue
            result.measure(request)
            if len(result.shown) < SHOWN_ROWS:
                endings = [model.get_tokenizer().decode(c.token_ids) for c in request.continuations]
                prompt = builder.prompt_text(request)
                references = scorer.references(request.row)
                result.shown.append(
                    ShownRow(row.id, prompt, result.lengths[-1], endings, references)
                )
    return result


def _without_weights(config: RunConfig) -> Model:
    # It is imported late, so that bad input does not wait for JAX.
    from jaxinfer.engine.weightless import WeightlessModel

    return WeightlessModel(config.engine)
