"""The report's "set-up" section: how the engine has read a model's tokenizer and config."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from jaxinfer.checkpoint.hf_config import parse_config
from jaxinfer.checkpoint.max_length import declared_length
from jaxinfer.checkpoint.model_config import rope_settings
from jaxinfer.outputs import Prompt
from jaxinfer.text.vocabulary import Vocabulary
from jaxinfer.verify.findings import Finding, Status
from jaxinfer.verify.reference import ReferenceOutput
from jaxinfer.verify.subject import Subject

SHOWN_CHARACTERS = 300
SHOWN_IDS = 24
FLOAT16_MAX = float(np.finfo(np.float16).max)
SHARED_WITH_REFERENCE = ("hf_overrides", "tokenizer", "chat_template")
MIN_HEADROOM = 2  # Other text will have larger values than the sample does.

_finding = partial(Finding, "set-up")


def check_prompt(subject: Subject, prompt: Prompt) -> Iterator[Finding]:
    """Shows a prompt as the model sees it, and looks for a doubled BOS."""
    ids = prompt.token_ids
    text = prompt.text or subject.llm.get_tokenizer().decode(ids)
    shown_text = text
    if len(text) > SHOWN_CHARACTERS:
        shown_text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
    yield _finding("prompt", "note", repr(shown_text), {"text": text})
    shown = list(map(str, ids))
    if len(ids) > SHOWN_IDS:
        shown = [*shown[: SHOWN_IDS // 2], "...", *shown[-SHOWN_IDS // 2 :]]
    yield _finding("ids", "note", f"{len(ids)}: {' '.join(shown)}", {"ids": ids})
    bos = subject.llm.get_tokenizer().bos_token_id
    if ids[:2] == [bos, bos]:
        yield _finding("BOS", "warning", f"the prompt begins with BOS ({bos}) twice")
    else:
        yield _finding("BOS", "ok", "not doubled" if ids[0] == bos else "the prompt has none")


def check_stops(subject: Subject, prompt: Prompt) -> Iterator[Finding]:
    """Checks that every stop id, wherever the checkpoint declares it, stops the engine."""
    vocabulary = subject.input_processor.vocabulary
    engine_stop_ids = subject.input_processor.eos_ids(prompt)
    ids_by_source = dict(subject.checkpoint.stop_ids_by_file)
    end_of_turn_ids: frozenset[int] = frozenset()
    if vocabulary:
        eos = subject.llm.get_tokenizer().eos_token_id
        end_of_turn_ids = subject.input_processor.tokenizer.end_of_turn()
        ids_by_source["the tokenizer"] = [] if eos is None else [eos]
        ids_by_source["the chat template"] = list(end_of_turn_ids)
    sources_by_id = defaultdict(list)
    for source, ids in ids_by_source.items():
        for token in ids:
            sources_by_id[token].append(source)

    for token, sources in sorted(sources_by_id.items()):
        is_real = 0 <= token < subject.layout.spec.vocab_size
        name = f"{token} {vocabulary.name_of(token)!r}" if vocabulary and is_real else str(token)
        status: Status = "ok"
        detail = f"{name}, from {', '.join(sources)}"
        if not is_real:
            status = "warning"
            detail += ", is outside the vocabulary"
        elif token not in engine_stop_ids:
            status = "FAILED"
            detail += ", does not stop the engine"
        elif token in end_of_turn_ids and token not in subject.checkpoint.stop_ids:
            status = "warning"
            detail += ", ends a turn but the checkpoint does not list it; other engines may run on"
        yield _finding("stop id", status, detail, {"id": token, "sources": sources})
    if not sources_by_id:
        yield _finding("stop id", "warning", "there is none, so only a length ends generation")


def check_model(subject: Subject) -> Iterator[Finding]:
    """Shows the vocabulary, the windows, RoPE, the context length and any overrides."""
    spec = subject.layout.spec
    if vocabulary := subject.input_processor.vocabulary:
        yield _check_vocabulary(vocabulary, spec.vocab_size)

    windows = [cache.window for cache in spec.paged_caches]
    layers = Counter(windows)
    detail = "; ".join(f"{size or 'none'} in {count} layers" for size, count in layers.items())
    yield _finding("window", "note", detail, {"windows": windows})

    ropes = rope_settings(subject.checkpoint.hf_config)
    for rope in ropes:
        detail = ", ".join(f"{k} {v}" for k, v in rope.values.items() if not isinstance(v, list))
        yield _finding("RoPE", "note", detail, rope.values)
    yield _check_length(subject, declared_length(parse_config(subject.checkpoint.hf_config), ropes))

    if given := [name for name in SHARED_WITH_REFERENCE if getattr(subject.config, name)]:
        detail = (
            f"the reference follows these, so it cannot see a mistake in them: {', '.join(given)}"
        )
        yield _finding("overrides", "note", detail, {"settings": given})


def _check_vocabulary(vocabulary: Vocabulary, num_logits: int) -> Finding:
    num_real = sum(token < num_logits for token in vocabulary.ids)
    num_padding = num_logits - num_real
    status: Status = "ok"
    detail = f"{num_logits} logits; {num_padding} are padding, and are never sampled"
    if num_missing := len(vocabulary.ids) - num_real:
        status = "warning"
        detail += f"; the model lacks {num_missing} of the tokenizer's ids"
    return _finding("vocabulary", status, detail, {"logits": num_logits, "padding": num_padding})


def _check_length(subject: Subject, declared: int) -> Finding:
    max_model_len = subject.layout.spec.max_length
    status: Status = "ok"
    detail = f"the model declares {declared}, and max_model_len is {max_model_len}"
    overridden = (subject.config.hf_overrides or {}).keys()
    if overridden & {"max_position_embeddings", "rope_scaling", "rope_parameters"}:
        status = "warning"
        detail += "; hf_overrides set that, so it may not have been trained for it"
    if subject.longest < max_model_len:
        status = "warning"
        detail += f"; the KV pool ends a sequence at {subject.longest}, its last token included"
    values = {"declared": declared, "max_model_len": max_model_len, "longest": subject.longest}
    return _finding("length", status, detail, values)


def check_headroom(subject: Subject, expected: ReferenceOutput) -> Finding:
    """Checks how close the model's activations come to overflowing float16."""
    largest = float(expected.largest_head_value)
    residual = float(expected.largest_residual)
    detail = (
        f"queries, keys and values reach {largest:.3g} of float16's {FLOAT16_MAX:.0f}; the "
        f"residual, which is kept in float32, reaches {residual:.3g}"
    )
    status: Status = "ok"
    if not largest * MIN_HEADROOM < FLOAT16_MAX:  # NaN counts as too large.
        status = "warning" if subject.layout.spec.dtype == "float16" else "note"
        detail += "; avoid float16"
    values = {"largest_head_value": largest, "largest_residual": residual}
    return _finding("fp16 headroom", status, detail, values)
