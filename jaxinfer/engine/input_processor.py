"""Checks a prompt and its parameters against the model, and makes a request of them."""

import dataclasses
import hashlib
import json
import operator
import random
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import count
from numbers import Integral
from typing import TYPE_CHECKING, Any

from jaxinfer.config import BeamSearchParams, SamplingParams
from jaxinfer.config.sampling import MAX_LOGPROBS
from jaxinfer.config.sparse import SparseAttention
from jaxinfer.engine.beam_search import BeamSearchRequest
from jaxinfer.engine.output_rules import OutputRules
from jaxinfer.engine.samples import SamplingRequest
from jaxinfer.outputs import Prompt
from jaxinfer.scheduler.sequence import ANYONE, Caller, Sequence
from jaxinfer.text.marker_masks import MarkerMasks
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.vocabulary import Vocabulary
from jaxinfer.utils.errors import brief

if TYPE_CHECKING:
    from jaxinfer.text.grammar import Grammar, Grammars


class InputProcessor:
    """Whatever it refuses has cost the engine nothing, and harms no other request."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        eos_ids: frozenset[int],
        max_length: int,
        pool_capacity: int | None,
        prefix_caching: bool,
        seed: int | None,
        sparse: SparseAttention | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids | (tokenizer.stop_ids if tokenizer else frozenset())
        self._max_length = max_length
        self._pool_capacity = pool_capacity or max_length
        self._prefix_caching = prefix_caching
        self._salts = count()
        self._sparse = sparse
        self._seeds = random.Random(None if seed is None else seed % 2**64)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(
                "this model has no tokenizer; pass {'prompt_token_ids': [...]} and no stop "
                "strings, or name a tokenizer with `tokenizer`"
            )
        return self._tokenizer

    @cached_property
    def grammars(self) -> "Grammars":
        from jaxinfer.text.grammar import Grammars  # Most programs never need llguidance.

        return Grammars(self.tokenizer.hf, self._vocab_size)

    @cached_property
    def _marker_masks(self) -> MarkerMasks | None:
        tokenizer = self._tokenizer
        if not (tokenizer and tokenizer.reasoning_format):
            return None
        return MarkerMasks(tokenizer.reasoning_format, tokenizer.vocabulary, self._vocab_size)

    def read_prompt(self, item: Any) -> Prompt:
        if isinstance(item, Prompt):
            return dataclasses.replace(item, token_ids=_token_list(item.token_ids))
        if isinstance(item, Mapping) and "cache_salt" in item:
            rest = dict(item)
            salt = rest.pop("cache_salt")
            return dataclasses.replace(self.read_prompt(rest), cache_salt=salt)
        if isinstance(item, Mapping) and item.keys() == {"prompt"}:
            item = item["prompt"]
        if isinstance(item, str):
            return Prompt(self.tokenizer.encode(item), item)
        if is_token_list(item):
            item = {"prompt_token_ids": item}
        if isinstance(item, Mapping) and item.keys() - {"prompt"} == {"prompt_token_ids"}:
            return Prompt(_token_list(item["prompt_token_ids"]), item.get("prompt"))
        raise ValueError(
            f"a prompt is text or {{'prompt_token_ids': [...]}}, not {brief(item)}; "
            "messages go to `chat`, or through `tokenize`"
        )

    def check_prompt(self, prompt: Prompt) -> None:
        length = len(prompt.token_ids)
        if not length:
            raise ValueError("the prompt is empty; it needs at least one token")
        if length >= self._max_length:
            raise ValueError(
                f"the prompt has {length} tokens, but max_model_len is {self._max_length}, "
                "which must also hold at least one token of output"
            )
        if length > self._pool_capacity:
            raise ValueError(
                f"the prompt has {length} tokens, but the KV pool holds {self._pool_capacity}; "
                "raise kv_cache_memory_bytes or gpu_memory_utilization"
            )
        self.check_ids("the prompt", prompt.token_ids)
        if not isinstance(prompt.cache_salt, str | None):
            raise ValueError(f"cache_salt should be text, not {brief(prompt.cache_salt)}")

    def check(
        self, prompt: Prompt, params: SamplingParams, caller: Caller = ANYONE
    ) -> SamplingParams:
        """Returns a copy of the parameters, since the caller may change theirs meanwhile."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"expected SamplingParams, not {brief(params)}")
        params = params.clone()  # This also checks lists that were changed in place.
        self.check_prompt(prompt)
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("logit_bias", params.logit_bias or ())
        if params.stop:
            _ = self.tokenizer
        if params.thinking_token_budget is not None and not self._marker_masks:
            raise ValueError(
                "thinking_token_budget: no markers of a thought are known for this model; if it "
                "thinks, name them with reasoning_parser"
            )
        if (
            params.min_tokens
            and len(self._eos_ids.union(params.stop_token_ids)) >= self._vocab_size
        ):
            raise ValueError("min_tokens cannot be met when every token is a stop token")
        self._grammar(prompt, params, caller)
        return params

    @property
    def vocabulary(self) -> Vocabulary | None:
        return self._tokenizer.vocabulary if self._tokenizer else None

    def eos_ids(self, prompt: Prompt, ignore_eos: bool = False) -> frozenset[int]:
        if ignore_eos:
            return frozenset()
        return frozenset(t for t in self._eos_ids | prompt.stop_ids if 0 <= t < self._vocab_size)

    def longest_output(self, prompt: Prompt) -> int:
        # The last token is never computed, so it needs no room in the pool.
        return min(self._max_length, self._pool_capacity + 1) - len(prompt.token_ids)

    def make_request(
        self, request_id: str, prompt: Prompt, params: SamplingParams, caller: Caller = ANYONE
    ) -> SamplingRequest:
        """It takes the parameters that `check` returned."""
        first = self._make_sequence(prompt, params, caller)
        rules = self._output_rules(prompt, params.ignore_eos, self._grammar(prompt, params, caller))
        return SamplingRequest(request_id, params, first, rules)

    def make_beam_search(
        self, request_id: str, prompt: Prompt, params: BeamSearchParams, caller: Caller
    ) -> BeamSearchRequest:
        """It also refuses what cannot be searched."""
        stop_ids = self.eos_ids(prompt, params.ignore_eos)
        # So many of a beam's tokens may be needed, if its likeliest ones all end it.
        num_top = params.beam_width + len(stop_ids)
        if num_top > MAX_LOGPROBS:
            raise ValueError(
                f"beam_width is {params.beam_width}, and can be at most "
                f"{MAX_LOGPROBS - len(stop_ids)} with {len(stop_ids)} stop tokens"
            )
        if prompt.stop_words and not params.ignore_eos:  # Any number of tokens might complete one.
            num_top = MAX_LOGPROBS
        self.check_prompt(prompt)
        one_token = SamplingParams(temperature=0, seed=0, max_tokens=1, logprobs=num_top)
        first = self._make_sequence(prompt, one_token, caller)
        max_tokens = min(params.max_tokens, self.longest_output(prompt))
        rules = self._output_rules(prompt, params.ignore_eos)
        return BeamSearchRequest(request_id, params.model_copy(), first, rules, max_tokens)

    def _output_rules(
        self, prompt: Prompt, ignore_eos: bool, grammar: "Grammar | None" = None
    ) -> OutputRules:
        return OutputRules(
            prompt,
            self.vocabulary,
            eos_ids=self.eos_ids(prompt, ignore_eos),
            stop_words=() if ignore_eos else prompt.stop_words,
            grammar=grammar,
            thinking=self._tokenizer.thought_after(prompt.token_ids) if self._tokenizer else None,
            marker_masks=self._marker_masks,
        )

    def _make_sequence(self, prompt: Prompt, params: SamplingParams, caller: Caller) -> Sequence:
        prompt_length = len(prompt.token_ids)
        longest = self.longest_output(prompt)
        sparse = self._sparse
        if params.structured_outputs:  # A batch carries the parameters to the other hosts.
            params = params.model_copy(update={"structured_outputs": None})
        return Sequence(
            token_ids=list(prompt.token_ids),
            prompt_length=prompt_length,
            max_length=prompt_length + min(longest, params.max_tokens or longest),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            stop_ids=self.eos_ids(prompt).union(params.stop_token_ids),
            cache_salt=self._cache_salt(prompt, caller),
            caller=caller,
            segment_size=sparse.segment if sparse and sparse.applies_to(prompt_length) else None,
        )

    def _cache_salt(self, prompt: Prompt, caller: Caller) -> bytes:
        """Without prefix caching, each request has a salt of its own. Its sequences then still
        find their pages again after a preemption."""
        request_number = None if self._prefix_caching else next(self._salts)
        parts = [caller.client, prompt.cache_salt, request_number]
        return hashlib.sha256(json.dumps(parts).encode()).digest()

    def _grammar(self, prompt: Prompt, params: SamplingParams, caller: Caller) -> "Grammar | None":
        if not (form := prompt.call_grammar or params.structured_outputs):
            return None
        ends = self.eos_ids(prompt, params.ignore_eos)
        owner = caller.client, prompt.cache_salt
        return self.grammars.start(form, ends, owner)

    def check_ids(self, where: str, tokens: Iterable[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                raise ValueError(
                    f"{where} has the token id {token}, outside the model's vocabulary of "
                    f"{self._vocab_size}"
                )


def _token_list(tokens: Any) -> list[int]:
    try:
        return [operator.index(token) for token in tokens]
    except TypeError:
        raise ValueError(f"prompt_token_ids must list integers, not {brief(tokens)}") from None


def is_token_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Integral)
