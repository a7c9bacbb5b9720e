"""Runs a task's rows through the engine and records them."""

import dataclasses
import hashlib
import json
import platform
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from jaxinfer.config import SamplingParams
from jaxinfer.experiments.generate_task import Row
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.run_folder import RunFolder
from jaxinfer.outputs import CompletionOutput, RequestOutput

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

PACKAGES = ("jaxinfer", "jax", "jaxlib", "flax", "numpy", "transformers", "tokenizers")

Prediction = dict[str, Any]


def run_experiment(config: RunConfig) -> list[tuple[Row, Prediction]]:
    """Returns each sample with its row, in input order."""
    rows = config.task.rows()
    prompts_hash = _hash([dataclasses.astuple(row) for row in rows])
    settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"output_dir", "task"})
    experiment_hash = _hash([settings, config.sampling is None, config.task.chat, prompts_hash])

    with RunFolder(Path(config.output_dir).expanduser()) as folder:
        folder.require_same(experiment_hash=experiment_hash)
        from jaxinfer.llm import LLM  # only now: bad input should not wait for JAX

        llm = LLM(**config.engine.model_dump())
        folder.require_same(model_revision=llm.config.revision)
        sampling = _sampling_in_effect(config, llm)
        params = [
            sampling.model_copy(update={"seed": row_seed(sampling.seed, row)}) for row in rows
        ]
        deltas = llm.stream(_inputs(config, llm, rows), params)

        resolved = config.model_copy(update={"engine": llm.config, "sampling": sampling})
        folder.begin(
            {
                "config": resolved.model_dump(mode="json"),
                "model_revision": llm.config.revision,
                "prompts_hash": prompts_hash,
                "experiment_hash": experiment_hash,
                **_environment(llm),
            }
        )
        done: dict[tuple[int, int], Prediction] = {}
        progress = tqdm(total=len(rows) * sampling.n, unit="sample", smoothing=0, disable=None)
        with closing(deltas), progress:
            for request, sample in _finished_samples(deltas):
                position = int(request.request_id)
                done[position, sample.index] = _prediction(rows[position], request, sample)
                folder.append(done[position, sample.index])
                progress.update()
        folder.put_in_order(done[key] for key in sorted(done))
    return [(rows[key[0]], done[key]) for key in sorted(done)]


def row_seed(run_seed: int | None, row: Row) -> int:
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


def _finished_samples(
    deltas: Iterator[RequestOutput],
) -> Iterator[tuple[RequestOutput, CompletionOutput]]:
    so_far: dict[tuple[str, int], CompletionOutput] = {}
    for delta in deltas:
        for sample in delta.outputs:
            if earlier := so_far.pop((delta.request_id, sample.index), None):
                sample.text = earlier.text + sample.text
                sample.token_ids = earlier.token_ids + sample.token_ids
                sample.logprobs = earlier.logprobs and earlier.logprobs + (sample.logprobs or [])
            if sample.finished():
                yield delta, sample
            else:
                so_far[delta.request_id, sample.index] = sample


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
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in PACKAGES},
        "devices": list(stats.devices),
        "attention_backend": stats.attention_backend,
    }


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
