"""Runs `verify`'s checks in order: set-up, numbers, answers, and the cause of any mismatch."""

import importlib.util
from collections.abc import Iterator

from jaxinfer.checkpoint.converted import format_version
from jaxinfer.config import EngineConfig
from jaxinfer.experiments.run_config import RunConfig
from jaxinfer.experiments.workload import RowRequest
from jaxinfer.outputs import Prompt
from jaxinfer.utils.errors import first_line
from jaxinfer.verify import cause, features, findings, set_up
from jaxinfer.verify.edges import AFTER, BEFORE, find_edges, largest_crowd, sample_tokens
from jaxinfer.verify.findings import Finding, Status
from jaxinfer.verify.memory import longest_affordable
from jaxinfer.verify.numbers import TOLERANCES, Outcome, Prober
from jaxinfer.verify.plain_reference import PlainReference
from jaxinfer.verify.questions import read_questions
from jaxinfer.verify.reference import Reference
from jaxinfer.verify.settings import NEEDS_TORCH, VerifySettings
from jaxinfer.verify.subject import Subject

HEADROOM_TOKENS = 128


class Verification:
    def __init__(
        self,
        config: EngineConfig,
        settings: VerifySettings,
        run: RunConfig | None,
    ) -> None:
        if config.distributed:
            raise ValueError("verify runs on one host; leave out distributed")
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
        yield set_up.check_headroom(subject, self._reference(self._text[:HEADROOM_TOKENS], None))
        dtype = subject.layout.spec.dtype
        detail = f"{name}; in {dtype}, logprobs may differ by {TOLERANCES[dtype].logprob}"
        detail += "" if dtype == "float32" else ", and by more at single positions"
        yield Finding("numbers", "reference", "note", detail, {"name": name.partition(" ")[0]})

        outcomes = list(self._probe(subject))
        yield from findings.on_numbers(outcomes)
        if self._config.speculative_config:
            yield findings.on_drafts(subject)
        yield from unchecked
        failed = [outcome for outcome in outcomes if outcome.failed]
        only_scores = self._run and self._run.task.name == "perplexity"
        for name in () if only_scores else self._questions:
            samples = [outcome for outcome in outcomes if outcome.name == name]
            yield from findings.on_answers(subject, samples, all_agree=not failed)
        if not failed:
            return

        first = min(failed, key=lambda each: max(each.errors or [len(each.prompt.token_ids)]))
        suspect = yield from cause.locate(Prober(subject, self._reference), first, self._edges)
        longest_prompt = max(len(outcome.prompt.token_ids) for outcome in outcomes)
        in_use = features.in_use(subject, longest_prompt)
        del subject  # The next engine needs its memory.
        is_explained = yield from features.turn_off(self._config, in_use, self._agrees)
        if suspect and not is_explained:
            yield suspect

    def _choose_probes(self, subject: Subject, questions: list[RowRequest]) -> Iterator[Finding]:
        """Chooses the lengths and prompts to check, and yields a finding for each one left out."""
        asked = self._settings.max_length
        affordable = longest_affordable(subject)
        self._edges, too_far = find_edges(subject, asked, affordable)
        self._text = sample_tokens(subject, max(self._edges) + AFTER)
        self._questions: dict[str, RowRequest] = {}

        def left_out(check: str, length: int, status: Status = "note") -> Finding:
            why = f"it needs --max-length {length}"
            if length > affordable:
                why = f"the host's memory holds the reference for about {affordable} tokens"
            return Finding("numbers", check, status, f"not checked; {why}")

        for edge, kind in too_far.items():
            yield left_out(f"{edge} ({kind})", edge + AFTER)
        if len(self._text) < subject.longest:
            yield left_out(f"over {len(self._text)} tokens", subject.longest)
        if (most := largest_crowd(subject)) < subject.layout.shapes.max_sequences:
            why = "the KV pool is too small"
            yield Finding("numbers", f"batches over {most}", "note", f"not checked; {why}")
        sparse = subject.config.sparse_attention
        if sparse and not subject.is_sparse(len(self._text) - 1):
            yield left_out("sparse prefill", (sparse.min_tokens or 0) + BEFORE + AFTER, "warning")
        if not questions:
            why = (
                f"none fits {subject.longest} tokens"
                if subject.input_processor.vocabulary
                else "there is no tokenizer"
            )
            yield Finding("numbers", "prompts", "note", f"not checked; {why}")
        for number, request in enumerate(questions, start=1):
            length = len(request.prompt.token_ids)
            whole = min(length + (request.params.max_tokens or 0), subject.longest)
            if whole > affordable or length > (asked or length):
                yield left_out(f"prompt {number}", whole, "warning")
            else:
                self._questions[f"prompt {number}"] = request

    def _probe(self, subject: Subject) -> Iterator[Outcome]:
        prober = Prober(subject, self._reference)
        yield from prober.across(self._edges, self._text)
        for name, request in self._questions.items():
            yield from prober.alone(name, request.prompt, request.params)

    def _agrees(self, subject: Subject) -> bool:
        return not any(outcome.failed for outcome in self._probe(subject))


def _load_reference(subject: Subject, asked: str) -> tuple[Reference, str]:
    """Returns the reference and its description. `auto` prefers transformers, where it can load."""
    checkpoint = subject.checkpoint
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
        except Exception as error:  # Quantized formats need libraries that raise any class.
            obstacle = first_line(error)
    if asked == "transformers":
        raise ValueError(f"transformers cannot be the reference: {obstacle}")
    plain, name = _load_reference(subject, "plain")
    return plain, f"{name}, and not transformers: {obstacle}"
