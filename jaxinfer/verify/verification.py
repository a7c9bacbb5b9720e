"""Runs `verify`'s checks in order: set-up, numbers, answers, and the cause of any mismatch."""

import importlib.util
from collections.abc import Iterator

from jaxinfer.checkpoint.adapters.peft_files import split_off_adapter
from jaxinfer.checkpoint.converted import format_version
from jaxinfer.config import EngineConfig
from jaxinfer.experiments.requests import RowRequest
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.outputs import Prompt
from jaxinfer.utils.errors import first_line
from jaxinfer.verify import answers, cause, features, findings, set_up
from jaxinfer.verify.comparison import TOLERANCES, Comparison
from jaxinfer.verify.edges import (
    TOKENS_AFTER,
    TOKENS_BEFORE,
    find_edges,
    largest_decode_batch,
    sample_text_ids,
)
from jaxinfer.verify.findings import Finding, Status
from jaxinfer.verify.memory import longest_affordable
from jaxinfer.verify.plain_reference import PlainReference
from jaxinfer.verify.probes import Prober
from jaxinfer.verify.questions import read_questions
from jaxinfer.verify.reference import Reference
from jaxinfer.verify.settings import NEEDS_TORCH, VerifySettings
from jaxinfer.verify.subject import Subject

HEADROOM_TOKENS = 128


class Verification:
    """One run of `jaxinfer verify`. The work happens as `findings()` is read."""

    def __init__(
        self,
        config: EngineConfig,
        settings: VerifySettings,
        run: RunConfig | None,
    ) -> None:
        if config.distributed:
            raise ValueError("verify runs on one host; leave out distributed")
        _refuse_what_no_reference_has(config, run)
        self._config = config
        self._settings = settings
        self._run = run
        self.settings_in_effect = config

    def findings(self) -> Iterator[Finding]:
        subject = Subject(self._config)
        self.settings_in_effect = subject.config
        questions = read_questions(subject, self._settings, self._run)
        if questions:
            yield from set_up.check_prompt(subject, questions[0].prompt)
        yield from set_up.check_stops(subject, questions[0].prompt if questions else Prompt([]))
        yield from set_up.check_model(subject)

        unchecked = list(self._choose_probes(subject, questions))
        self._reference, name = _load_reference(subject, self._settings.reference)
        first_ids = self._text_ids[:HEADROOM_TOKENS]
        yield set_up.check_headroom(subject, self._reference(first_ids, None))
        dtype = subject.layout.spec.dtype
        detail = f"{name}; in {dtype}, logprobs may differ by {TOLERANCES[dtype].logprob}"
        if dtype != "float32":
            detail += ", and by more at single positions"
        yield Finding("numbers", "reference", "note", detail, {"name": name.partition(" ")[0]})

        comparisons = list(self._run_probes(subject))
        yield from findings.summarize_comparisons(comparisons)
        if self._config.speculative_config:
            yield findings.summarize_drafts(subject.llm.stats())
        yield from unchecked
        failures = [comparison for comparison in comparisons if comparison.failed]
        only_scores = self._run and not self._run.task.generates
        if not only_scores:
            for name in self._questions:
                samples = [each for each in comparisons if each.probe.name == name]
                yield from answers.check_answers(subject, samples, all_agree=not failures)
        if not failures:
            return

        shortest = min(failures, key=_last_position)
        suspect = yield from cause.locate_mismatch(subject, self._reference, shortest, self._edges)
        longest_prompt = max(len(each.probe.prompt.token_ids) for each in comparisons)
        in_use = features.in_use(subject, longest_prompt)
        del subject  # The next engine needs its memory.
        is_explained = yield from features.turn_off(self._config, in_use, self._agrees)
        if suspect and not is_explained:
            yield suspect

    def _choose_probes(self, subject: Subject, questions: list[RowRequest]) -> Iterator[Finding]:
        """Chooses the lengths and prompts to check, and yields a finding for each one left out."""
        max_length = self._settings.max_length
        affordable = longest_affordable(subject)
        self._edges, too_far = find_edges(subject, max_length, affordable)
        self._text_ids = sample_text_ids(subject, max(self._edges) + TOKENS_AFTER)
        self._questions: dict[str, RowRequest] = {}

        def left_out(check: str, length: int, status: Status = "note") -> Finding:
            why = f"it needs --max-length {length}"
            if length > affordable:
                why = f"the host's memory holds the reference for about {affordable} tokens"
            return Finding("numbers", check, status, f"not checked; {why}")

        for edge, kind in too_far.items():
            yield left_out(f"{edge} ({kind})", edge + TOKENS_AFTER)
        if len(self._text_ids) < subject.longest:
            yield left_out(f"over {len(self._text_ids)} tokens", subject.longest)
        if (max_rows := largest_decode_batch(subject)) < subject.layout.shapes.max_sequences:
            why = "the KV pool is too small"
            yield Finding("numbers", f"batches over {max_rows}", "note", f"not checked; {why}")
        sparse = subject.config.sparse_attention
        if sparse and not subject.is_sparse(len(self._text_ids) - 1):
            yield left_out(
                "sparse prefill", (sparse.min_tokens or 0) + TOKENS_BEFORE + TOKENS_AFTER, "warning"
            )
        if not questions:
            why = (
                f"none fits {subject.longest} tokens"
                if subject.input_processor.vocabulary
                else "there is no tokenizer"
            )
            yield Finding("numbers", "prompts", "note", f"not checked; {why}")
        for number, request in enumerate(questions, start=1):
            length = len(request.prompt.token_ids)
            total_length = min(length + (request.params.max_tokens or 0), subject.longest)
            if total_length > affordable or (max_length and length > max_length):
                yield left_out(f"prompt {number}", total_length, "warning")
            else:
                self._questions[f"prompt {number}"] = request

    def _run_probes(self, subject: Subject) -> Iterator[Comparison]:
        prober = Prober(subject, self._reference)
        yield from prober.check_edges(self._edges, self._text_ids)
        for name, request in self._questions.items():
            yield from prober.check_request(name, request.prompt, request.params)

    def _agrees(self, subject: Subject) -> bool:
        return not any(comparison.failed for comparison in self._run_probes(subject))


def _refuse_what_no_reference_has(config: EngineConfig, run: RunConfig | None) -> None:
    """The references run the plain model, so any of these would be reported as a fault."""
    base, adapter = split_off_adapter(config)
    if adapter:
        raise ValueError(
            f"verify cannot check a LoRA adapter, which {config.model} is; check its base, "
            f"{base.model}"
        )
    if config.layer_hook:
        raise ValueError("verify cannot check a layer_hook, which the reference lacks; unset it")
    for name in ("kv_cache_dtype", "kv_compression", "sparse_decode"):
        if getattr(config, name) not in (None, "auto"):
            raise ValueError(f"verify cannot check {name}, which the reference lacks; unset it")
    if config.logprobs_mode != "raw_logprobs":
        raise ValueError("verify compares raw logprobs, so unset logprobs_mode")
    if run and run.sampling and run.sampling.steering:
        raise ValueError(
            "verify cannot check sampling.steering, which the reference lacks; unset it"
        )


def _last_position(comparison: Comparison) -> int:
    return max(comparison.logprob_errors, default=len(comparison.probe.prompt.token_ids))


def _load_reference(subject: Subject, choice: str) -> tuple[Reference, str]:
    """Returns the reference and its description. `auto` prefers transformers, where it can load."""
    checkpoint = subject.checkpoint
    if choice == "plain":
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
        except Exception as error:  # Quantized formats need libraries that raise any class.
            obstacle = first_line(error)
    if choice == "transformers":
        raise ValueError(f"transformers cannot be the reference: {obstacle}")
    plain, name = _load_reference(subject, "plain")
    return plain, f"{name}, and not transformers: {obstacle}"
