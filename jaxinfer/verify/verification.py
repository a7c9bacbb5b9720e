"""One verification: the set-up, the numbers, the answers, and after a mismatch its cause."""

import gc
import importlib.util
from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax

from jaxinfer.checkpoint.converted import format_version
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.experiments.tasks.base import Encoder, Task
from jaxinfer.outputs import Prompt
from jaxinfer.validation import first_line
from jaxinfer.verify import cause, findings, set_up
from jaxinfer.verify.edges import AFTER, find_edges, sample_tokens
from jaxinfer.verify.findings import Finding
from jaxinfer.verify.numbers import TOLERANCES, TOP, Outcome, Prober
from jaxinfer.verify.plain_reference import PlainReference
from jaxinfer.verify.reference import Reference
from jaxinfer.verify.settings import VerifySettings
from jaxinfer.verify.subject import Subject

QUESTIONS = ("What is the capital of France?", "In one sentence, what is gravity?")
ANSWER_TOKENS = 256
HEADROOM_TOKENS = 128
NEEDS_TORCH = "it needs torch: pip install 'jaxinfer[verify]'"


class Verification:
    def __init__(
        self,
        config: EngineConfig,
        settings: VerifySettings,
        task: Task | None = None,
        sampling: SamplingParams | None = None,
    ) -> None:
        if config.distributed:
            raise ValueError("verify runs on one host; leave out distributed")
        if settings.reference == "transformers" and not importlib.util.find_spec("torch"):
            raise ValueError(f"transformers cannot be the reference: {NEEDS_TORCH}")
        self._config, self._settings, self._task = config, settings, task
        chosen = sampling or SamplingParams(temperature=0)
        own = {"n": 1, "best_of": None, "logprobs": TOP, "prompt_logprobs": None}
        own["max_tokens"] = settings.max_tokens or chosen.max_tokens or ANSWER_TOKENS
        self._params = chosen.model_copy(update=own | {"seed": chosen.seed or 0})
        self.settings_in_effect = config

    def findings(self) -> Iterator[Finding]:
        subject = Subject(self._config)
        self.settings_in_effect, self._prompts = subject.config, self._read_prompts(subject)
        if self._prompts:
            yield from set_up.check_prompt(subject, self._prompts[0])
        yield from set_up.check_stops(subject, self._prompts[0] if self._prompts else Prompt([]))
        yield from set_up.check_model(subject)

        self._edges, too_far = find_edges(subject, self._settings.max_length)
        self._text = sample_tokens(subject, max(self._edges) + AFTER)
        self._reference, name = _load_reference(subject, self._settings.reference)
        yield set_up.check_headroom(subject, self._reference(self._text[:HEADROOM_TOKENS], None))
        dtype = subject.layout.spec.dtype
        detail = f"{name}; in {dtype}, logprobs may differ by {TOLERANCES[dtype].logprob}"
        yield Finding("numbers", "reference", "note", detail, {"name": name.partition(" ")[0]})

        outcomes = self._probe(subject)
        yield from findings.on_numbers(outcomes)
        for edge, kind in too_far.items():
            yield Finding("numbers", f"{edge} ({kind})", "note", "not checked; raise --max-length")
        if self._config.sparse_attention and not subject.is_sparse(max(self._edges) + 1):
            yield Finding("numbers", "sparse prefill", "note", "not reached; raise --max-length")
        failed = [outcome for outcome in outcomes if outcome.failed]
        for outcome in outcomes[len(outcomes) - len(self._prompts) :]:
            yield findings.on_answer(subject, outcome, all_agree=not failed)
        if not failed:
            return

        first = min(failed, key=lambda own: max(own.errors or [len(own.prompt.token_ids)]))
        yield from cause.locate(Prober(subject, self._reference), first, self._edges)
        longest = max(len(outcome.prompt.token_ids) for outcome in outcomes)
        features = cause.features(subject, longest)
        del subject  # the next engine needs its memory
        yield from self._turn_off(features)

    def _probe(self, subject: Subject) -> list[Outcome]:
        prober = Prober(subject, self._reference)
        return list(prober.across(self._edges, self._text)) + [
            prober.alone(f"prompt {number}", prompt, self._params)
            for number, prompt in enumerate(self._prompts, start=1)
        ]

    def _turn_off(self, features: dict[str, dict[str, Any]]) -> Iterator[Finding]:
        """Each in turn, and if none is enough, all that can be at once."""
        tried: list[str] = []

        def trials() -> Iterator[list[str]]:
            yield from ([name] for name in features)
            if len(tried) > 1:
                yield list(tried)

        for names in trials():
            check = f"without {names[0]}" if len(names) == 1 else "without any of those"
            changes = {key: value for name in names for key, value in features[name].items()}
            try:
                agrees = self._agrees_with(changes)
            except (ValueError, jax.errors.JaxRuntimeError) as error:  # it may no longer fit
                yield Finding("cause", check, "note", f"cannot run: {first_line(error)}")
                continue
            tried += names
            yield Finding("cause", check, "note", "agrees" if agrees else "differs")
            if agrees:
                yield _verdict(names, changes)
                return
        detail = "none that was turned off: the fault is in the model as read, or in the dense step"
        yield Finding("cause", "feature", "FAILED", detail, {"features": []})

    def _agrees_with(self, changes: dict[str, Any]) -> bool:
        gc.collect()
        values = self._config.model_dump(exclude_unset=True) | changes
        if "tensor_parallel_size" in changes and values.get("speculative_config"):
            values["speculative_config"].pop("draft_tensor_parallel_size", None)
        return not any(outcome.failed for outcome in self._probe(Subject(EngineConfig(**values))))

    def _read_prompts(self, subject: Subject) -> list[Prompt]:
        if self._task is None:
            if subject.intake.vocabulary is None:
                return []
            prompts = map(Encoder(subject.llm, self._settings.chat).prompt, QUESTIONS)
            return [prompt for prompt in prompts if len(prompt.token_ids) < subject.longest]
        encoder = Encoder(subject.llm, self._task.uses_chat)
        rows = islice(
            self._task.rows(encoder), max(self._settings.samples, len(self._settings.prompt))
        )
        own = [self._task.encode(row, encoder, self._params.seed or 0)[1] for row in rows]
        subject.llm.stream(own, self._params).close()  # it checks them, and starts nothing
        return own


def _verdict(names: list[str], changes: dict[str, Any]) -> Finding:
    settings = ", ".join(f"{key}={value!r}" for key, value in changes.items())
    several = "more than one of " if len(names) > 1 else ""
    detail = f"{several}{', '.join(names)}: with {settings} the engine agrees with the reference"
    return Finding("cause", "feature", "FAILED", detail, {"features": names})


def _load_reference(subject: Subject, asked: str) -> tuple[Reference, str]:
    checkpoint, obstacle = subject.checkpoint, None
    if asked == "plain":
        return PlainReference(checkpoint), "plain (our own uncached forward pass) in float32"
    if (
        subject.config.load_format == "dummy"
        or checkpoint.rounding
        or format_version(checkpoint.files)
    ):
        obstacle = "the weights are random, converted or rounded at load"
    elif not importlib.util.find_spec("torch"):
        obstacle = NEEDS_TORCH
    else:
        try:
            from jaxinfer.verify.transformers_reference import TransformersReference

            reference = TransformersReference(checkpoint)
            reference([0], None)
            return reference, "transformers in float32"
        except Exception as error:  # quantised formats need libraries, which raise what they like
            obstacle = first_line(error)
    if asked == "transformers":
        raise ValueError(f"transformers cannot be the reference: {obstacle}")
    plain, name = _load_reference(subject, "plain")
    return plain, f"{name}, and not transformers: {obstacle}"
