"""Structured outputs: which tokens keep an output valid, as llguidance computes it."""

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
from jaxinfer.text.grammar_precheck import require_tractable
from jaxinfer.text.grammar_tokens import GrammarTokens
from jaxinfer.text.lark import json_spacing, literal

MASK_SECONDS = 0.5  # the CPU time allowed for one mask, which the whole batch waits for
MAX_CACHED_GRAMMARS = 32
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammar:
    """The state of one output in its grammar.

    `banned` has a bit for each token that cannot come next, in `numpy.packbits` order.
    `is_complete` says that only a stop token can.
    """

    num_free_tokens = 0  # Every token has a mask.

    def __init__(self, matcher: LLMatcher, stop_token_ids: list[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._stop_token_ids = stop_token_ids
        self._vocab_size = vocab_size
        self._update_mask()

    def allows(self, token: int) -> bool:
        return not self.banned[token // 8] & 0x80 >> token % 8

    def add(self, token: int) -> None:
        """Advance by one generated token."""
        self._matcher.consume_token(token)
        self._update_mask()

    def copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def _update_mask(self) -> None:
        started = time.thread_time()
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if time.thread_time() - started > MASK_SECONDS:
            raise ValueError(f"structured_outputs: it takes over {MASK_SECONDS} s for one token")
        allowed = np.unpackbits(mask, count=self._vocab_size, bitorder="little")
        allowed[self._stop_token_ids] = 0
        may_end = self._matcher.is_accepting()
        may_continue = allowed.any()
        if self._matcher.is_error() or not (may_end or may_continue):
            problem = _error_message(self._matcher.get_error()) or "no token fits"
            raise ValueError(f"structured_outputs: {problem}")
        allowed[self._stop_token_ids] = may_end
        self.is_complete = not may_continue
        self.banned = np.packbits(allowed == 0).tobytes()


class Grammars:
    """Compiles and caches the grammars of one model. Building it takes about a second."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        tokens = LLTokenizer(TokenizerWrapper(GrammarTokens(tokenizer, vocab_size)))
        self._compile = lru_cache(MAX_CACHED_GRAMMARS)(partial(_compile, tokens, vocab_size))

    def start(
        self,
        params: StructuredOutputsParams | str,
        stop_token_ids: frozenset[int],
        owner: Hashable = None,
    ) -> Grammar:
        """Return a grammar at its start, from parameters or Lark. The caller must `copy` it.

        The grammar allows `stop_token_ids` only where the output is valid as it stands. Owners
        share no compiled grammar, or a quick answer would give away another's schema.
        """
        return self._compile(_definition(params), stop_token_ids, owner)


def _compile(
    tokens: LLTokenizer,
    vocab_size: int,
    definition: str,
    stop_token_ids: frozenset[int],
    owner: Hashable,
) -> Grammar:
    require_tractable(definition)
    matcher = LLMatcher(tokens, definition, log_level=0, limits=_LIMITS)
    grammar = Grammar(matcher, list(stop_token_ids), vocab_size)
    if grammar.is_complete:
        raise ValueError("structured_outputs: it allows only empty text")
    return grammar


def _definition(params: StructuredOutputsParams | str) -> str:
    if isinstance(params, str):
        return LLMatcher.grammar_from_lark(params)
    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if params.choice is not None:
        texts = " | ".join(map(literal, params.choice))
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {texts}")
    spacing = json_spacing(params.whitespace_pattern)
    schema = {"type": "object"} if params.json is None else params.json
    try:
        return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=spacing)
    except ValueError as error:
        raise ValueError(f"structured_outputs: {error}") from None


def _error_message(report: str) -> str:
    """The report on a regex quotes all of it before it says what is wrong."""
    if report.startswith("NoExtensionBias"):
        return "the tokenizer has no token for the text that must come next"
    # The report on a Lark grammar gives a place in it and lists it, though no user has seen it.
    report = re.sub(r"^at \d+\(\d+\): |\n *\d+ \| .*", "", report, flags=re.DOTALL)
    found = re.search(r"(?m)^error: (.*)", report)
    return " ".join((f"invalid regex: {found[1]}" if found else report).split())[:300]
