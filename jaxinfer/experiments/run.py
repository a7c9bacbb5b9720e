"""Runs a task's rows through the engine and records them."""

import dataclasses
import hashlib
import json
import platform
from collections.abc import Generator
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from jaxinfer.config import SamplingParams
from jaxinfer.experiments.generate_task import Row
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.run_folder import RunFolder
from jaxinfer.model_files import ModelFiles
from jaxinfer.outputs import CompletionOutput, RequestOutput, finished_samples
from jaxinfer.validation import InputError

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

PACKAGES = ("jaxinfer", "jax", "jaxlib", "flax", "numpy", "transformers", "tokenizers")

Prediction = dict[str, Any]


def run_experiment(config: RunConfig) -> list[tuple[Row, Prediction]]:
    """Returns each sample with its row, in input order. Hosts other than the first return none."""
    rows = config.task.rows()
    prompts_hash = _hash([dataclasses.astuple(row) for row in rows])
    experiment = _choices(config) | {"the prompts": prompts_hash}
    # Only once it has joined the others does a host know whether it is the one that writes.
    llm = _load(config) if config.engine.distributed else None
    if llm and (cluster := llm.config.distributed) and cluster.process_id:
        for _ in _generate(config, llm, rows):
            pass
        return []

    with RunFolder(Path(config.output_dir).expanduser()) as folder:
        # A mistyped name is a better thing to hear of than a different experiment.
        ModelFiles(config.engine.model, config.engine.revision)
        folder.require_same(experiment)
        llm = llm or _load(config)
        folder.require_same(experiment, model_revision=llm.config.revision)
        deltas = _generate(config, llm, rows)
        sampling = _sampling_in_effect(config, llm)
        resolved = config.model_copy(update={"engine": llm.config, "sampling": sampling})
        manifest = {"config": resolved.model_dump(mode="json"), "experiment": experiment}
        folder.begin(manifest | {"prompts_hash": prompts_hash} | _environment(llm))

        done: dict[tuple[int, int], Prediction] = {}
        progress = tqdm(total=len(rows) * sampling.n, unit="sample", smoothing=0, disable=None)
        with closing(deltas), progress:
            for request, sample in finished_samples(deltas):
                position = int(request.request_id)
                done[position, sample.index] = _prediction(rows[position], request, sample)
                folder.append(done[position, sample.index])
                progress.update()
        folder.put_in_order(done[key] for key in sorted(done))
    return [(rows[key[0]], done[key]) for key in sorted(done)]


def _choices(config: RunConfig) -> dict[str, Any]:
    """The settings that differ from their defaults, by dotted key."""
    left_out = {"engine": {"distributed"}, "task": {"prompts", "input"}, "output_dir": True}
    sections = config.model_dump(mode="json", exclude_defaults=True, exclude=left_out)  # type: ignore[arg-type]
    choices = {f"{name}.{key}": value for name in sections for key, value in sections[name].items()}
    return choices | {"the source of sampling values": "config" if config.sampling else "model"}


def _load(config: RunConfig) -> "LLM":
    from jaxinfer.llm import LLM  # only now: bad input should not wait for JAX

    return LLM(**config.engine.model_dump())


def _generate(
    config: RunConfig, llm: "LLM", rows: list[Row]
) -> Generator[RequestOutput, None, None]:
    sampling = _sampling_in_effect(config, llm)
    params = [sampling.model_copy(update={"seed": _row_seed(sampling.seed, row)}) for row in rows]
    try:
        return llm.stream(_inputs(config, llm, rows), params)
    except InputError as error:
        raise ValueError(f"row {rows[error.position].id!r}: {error.problem}") from None


def _row_seed(run_seed: int | None, row: Row) -> int:
    """From the row's id and not its position, so that a part of a run agrees with the whole."""
    return int(_hash([run_seed, str(row.id)])[:16], 16)


def _sampling_in_effect(config: RunConfig, llm: "LLM") -> SamplingParams:
    sampling = config.sampling or llm.get_default_sampling_params()
    seed = (config.engine.seed or 0) if sampling.seed is None else sampling.seed
    return sampling.model_copy(update={"seed": seed})


def _inputs(config: RunConfig, llm: "LLM", rows: list[Row]) -> list[Any]:
    as_chat = config.task.chat and llm.get_tokenizer().chat_template
    return [
        [{"role": "user", "content": row.prompt}]
        if as_chat and isinstance(row.prompt, str)
        else row.prompt
        for row in rows
    ]


def _prediction(row: Row, request: RequestOutput, sample: CompletionOutput) -> Prediction:
    prediction: Prediction = {
        "id": row.id,
        "index": sample.index,
        "prediction": sample.text,
        "token_ids": sample.token_ids,
        "finish_reason": sample.finish_reason,
        "looping": sample.looping,
        "prompt_tokens": len(request.prompt_token_ids),
    }
    if sample.error:
        prediction["error"] = sample.error
    for name, positions in (
        ("logprobs", sample.logprobs),
        ("prompt_logprobs", request.prompt_logprobs),
    ):
        if positions is not None:
            prediction[name] = [
                {token: entry.logprob for token, entry in entries.items()} if entries else None
                for entries in positions
            ]
    return prediction


def _environment(llm: "LLM") -> dict[str, Any]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    stats = llm.stats()
    return {
        "model_revision": llm.config.revision,
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in PACKAGES},
        "devices": list(stats.devices),
        "attention_backend": stats.attention_backend,
    }


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
