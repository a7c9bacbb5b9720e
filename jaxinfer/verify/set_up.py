"""How the engine has read a model: its prompts, stops, vocabulary, windows and lengths."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from jaxinfer.checkpoint.model_config import rope_settings
from jaxinfer.outputs import Prompt
from jaxinfer.verify.findings import Finding, Status
from jaxinfer.verify.reference import Expected
from jaxinfer.verify.subject import Subject

SHOWN_CHARACTERS, SHOWN_IDS = 300, 24
FLOAT16_MAX = float(np.finfo(np.float16).max)
TAKEN_ON_TRUST = ("hf_overrides", "tokenizer", "chat_template")
LEAST_HEADROOM = 2  # other text will have larger values

_finding = partial(Finding, "set-up")


def check_prompt(subject: Subject, prompt: Prompt) -> Iterator[Finding]:
    ids = prompt.token_ids
    text = whole = prompt.text or subject.llm.get_tokenizer().decode(ids)
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
    yield _finding("prompt", "note", repr(text), {"text": whole})
    shown = [*ids[: SHOWN_IDS // 2], "...", *ids[-SHOWN_IDS // 2 :]] if ids[SHOWN_IDS:] else ids
    yield _finding("ids", "note", f"{len(ids)}: {' '.join(map(str, shown))}", {"ids": ids})
    bos = subject.llm.get_tokenizer().bos_token_id
    if ids[:2] == [bos, bos]:
        yield _finding("BOS", "warning", f"the prompt begins with BOS ({bos}) twice")
    else:
        yield _finding("BOS", "ok", "not doubled" if ids[0] == bos else "the prompt has none")


def check_stops(subject: Subject, prompt: Prompt) -> Iterator[Finding]:
    vocabulary, used = subject.input_processor.vocabulary, subject.input_processor.eos_ids(prompt)
    listed = subject.checkpoint.stop_ids_by_file
    if vocabulary:
        eos = subject.llm.get_tokenizer().eos_token_id
        listed["the tokenizer"] = [] if eos is None else [eos]
    turn_ends = subject.input_processor.tokenizer.end_of_turn() if vocabulary else frozenset()
    sources = defaultdict(list)
    for source, ids in (listed | {"the chat template": list(turn_ends)}).items():
        for token in ids:
            sources[token].append(source)
    for token, own in sorted(sources.items()):
        is_real = 0 <= token < subject.layout.spec.vocab_size
        name = f"{token} {vocabulary.name_of(token)!r}" if vocabulary and is_real else str(token)
        status: Status = "ok"
        detail = f"{name}, from {', '.join(own)}"
        if not is_real:
            status, detail = "warning", f"{detail}, is outside the vocabulary"
        elif token not in used:
            status, detail = "FAILED", f"{detail}, does not stop the engine"
        elif token in turn_ends and token not in subject.checkpoint.stop_ids:
            status = "warning"
            detail += ", ends a turn but the checkpoint does not list it; other engines may run on"
        yield _finding("stop id", status, detail, {"id": token, "sources": own})
    if not sources:
        yield _finding("stop id", "warning", "there is none, so only a length ends generation")


def check_model(subject: Subject) -> Iterator[Finding]:
    spec, vocabulary = subject.layout.spec, subject.input_processor.vocabulary
    if vocabulary:
        real = sum(token < spec.vocab_size for token in vocabulary.ids)
        padding, beyond = spec.vocab_size - real, len(vocabulary.ids) - real
        detail = f"{spec.vocab_size} logits; {padding} are padding, and are never sampled"
        detail += f"; the model lacks {beyond} of the tokenizer's ids" if beyond else ""
        values = {"logits": spec.vocab_size, "padding": padding}
        yield _finding("vocabulary", "warning" if beyond else "ok", detail, values)

    windows = [cache.window for cache in spec.caches]
    layers = Counter(windows)
    detail = "; ".join(f"{size or 'none'} in {count} layers" for size, count in layers.items())
    yield _finding("window", "note", detail, {"windows": windows})
    ropes = rope_settings(subject.checkpoint.settings)
    for rope in ropes:
        detail = ", ".join(f"{k} {v}" for k, v in rope.values.items() if not isinstance(v, list))
        yield _finding("RoPE", "note", detail, rope.values)

    declared = min(rope.declared_length() for rope in ropes)
    detail = f"the model declares {declared}, and max_model_len is {spec.max_length}"
    overrides = (subject.config.hf_overrides or {}).keys()
    is_changed = bool(overrides & {"max_position_embeddings", "rope_scaling", "rope_parameters"})
    detail += (
        "; hf_overrides set that, so it may not have been trained for it" if is_changed else ""
    )
    is_cut = subject.longest < spec.max_length
    detail += (
        f"; the KV pool ends a sequence at {subject.longest}, its last token included"
        if is_cut
        else ""
    )
    values = {"declared": declared, "max_model_len": spec.max_length, "longest": subject.longest}
    yield _finding("length", "warning" if is_changed or is_cut else "ok", detail, values)

    if given := [name for name in TAKEN_ON_TRUST if getattr(subject.config, name)]:
        detail = (
            f"the reference follows these, so it cannot see a mistake in them: {', '.join(given)}"
        )
        yield _finding("overrides", "note", detail, {"settings": given})


def check_headroom(subject: Subject, expected: Expected) -> Finding:
    largest, residual = float(expected.largest_head_value), float(expected.largest_residual)
    is_tight = not largest * LEAST_HEADROOM < FLOAT16_MAX
    detail = (
        f"queries, keys and values reach {largest:.3g} of float16's {FLOAT16_MAX:.0f}; the "
        f"residual, which is kept in float32, reaches {residual:.3g}"
    )
    detail += "; avoid float16" if is_tight else ""
    status: Status = "warning" if subject.layout.spec.dtype == "float16" else "note"
    values = {"largest_head_value": largest, "largest_residual": residual}
    return _finding("fp16 headroom", status if is_tight else "ok", detail, values)
