"""Which tokens keep an output within `structured_outputs`, as llguidance works it out."""

import copy
import json
import re
import time
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from jaxinfer.config.structured_outputs import StructuredOutputsParams
from jaxinfer.text.grammar_tokens import GrammarTokens
from jaxinfer.text.grammar_trial import require_tractable

# Free whitespace would let a model write it for ever.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MASK_SECONDS = 0.5  # of CPU time, for which every request in the batch waits
KEPT = 32  # compiled grammars
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammar:
    """Where one output stands. `banned` has a bit for each token that cannot come next."""

    def __init__(self, matcher: LLMatcher, ends: list[int], size: int) -> None:
        self._matcher = matcher
        self._ends = ends
        self._size = size
        self._look_ahead()

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._look_ahead()

    def copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def _look_ahead(self) -> None:
        began = time.thread_time()
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if time.thread_time() - began > MASK_SECONDS:
            raise ValueError(f"structured_outputs: it takes over {MASK_SECONDS} s for one token")
        allowed = np.unpackbits(mask, count=self._size, bitorder="little")
        allowed[self._ends] = 0
        may_end, may_go_on = self._matcher.is_accepting(), allowed.any()
        if self._matcher.is_error() or not (may_end or may_go_on):
            problem = _cause(self._matcher.get_error()) or "no token fits"
            raise ValueError(f"structured_outputs: {problem}")
        allowed[self._ends] = may_end
        self.is_complete = not may_go_on
        self.banned = np.packbits(allowed == 0).tobytes()


class Grammars:
    """For one model. Making it takes about a second."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        tokens = LLTokenizer(TokenizerWrapper(GrammarTokens(tokenizer, vocab_size)))
        self._compile = lru_cache(KEPT)(partial(_compile, tokens, vocab_size))

    def start(
        self, form: StructuredOutputsParams, ends: frozenset[int], owner: Hashable = None
    ) -> Grammar:
        """To be copied. `ends` end an output, so it may draw them only once it is whole.

        Owners share no compiled grammar, or a quick answer would give away another's schema.
        """
        return self._compile(_definition(form), ends, owner)


def _compile(
    tokens: LLTokenizer, size: int, definition: str, ends: frozenset[int], owner: Hashable
) -> Grammar:
    require_tractable(definition)
    matcher = LLMatcher(tokens, definition, log_level=0, limits=_LIMITS)
    grammar = Grammar(matcher, list(ends), size)
    if grammar.is_complete:
        raise ValueError("structured_outputs: it allows only empty text")
    return grammar


def _definition(form: StructuredOutputsParams) -> str:
    if form.regex is not None:
        return LLMatcher.grammar_from_regex(form.regex)
    if form.choice is not None:
        texts = (
            json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") for text in form.choice
        )
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(texts)}")
    spacing: Any = _ONE_LINE
    if form.whitespace_pattern is not None:
        spacing = {"whitespace_pattern": form.whitespace_pattern}
    schema = {"type": "object"} if form.json is None else form.json
    try:
        return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=spacing)
    except ValueError as error:
        raise ValueError(f"structured_outputs: {error}") from None


def _cause(report: str) -> str:
    """The report on a regex quotes all of it before it says what is wrong."""
    if report.startswith("NoExtensionBias"):
        return "the tokenizer has no token for the text that must come next"
    found = re.search(r"(?m)^error: (.*)", report)
    return " ".join((f"invalid regex: {found[1]}" if found else report).split())[:300]
