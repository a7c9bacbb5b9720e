"""Checks a prompt and its parameters against the model, and makes a request of them."""

import dataclasses
import hashlib
import inspect
import json
import operator
import random
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count
from numbers import Integral
from typing import TYPE_CHECKING, Any

from jaxinfer.config import BeamSearchParams, EngineConfig, SamplingParams
from jaxinfer.config.sampling import MAX_LOGPROBS
from jaxinfer.engine.beam_search import BeamSearchRequest
from jaxinfer.engine.extras_input import ExtrasInput, NamedAdapter, cache_key
from jaxinfer.engine.output_rules import OutputRules
from jaxinfer.engine.samples import SamplingRequest
from jaxinfer.outputs import CacheUse, Prompt
from jaxinfer.scheduler.batch import Extras
from jaxinfer.scheduler.sequence import ANYONE, Caller, Sequence
from jaxinfer.text.bad_words import TokenBans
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
        capacity_after: Callable[[int, int], int | None],
        config: EngineConfig,
        extras: ExtrasInput,
        has_other_hosts: bool,
        cache_use: Callable[[int, int], CacheUse],
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids | (tokenizer.stop_ids if tokenizer else frozenset())
        self._max_length = max_length
        self._pool_capacity = pool_capacity or max_length
        self._capacity_after = capacity_after  # It takes a context's length, and its prompt's.
        self._prefix_caching = config.enable_prefix_caching
        self._salts = count()
        self._sparse = config.sparse_attention
        self._decodes_sparsely = bool(config.sparse_decode)
        self._cuts_outputs = bool(config.kv_compression and config.kv_compression.every)
        self._cache_use = cache_use
        self._extras = extras
        self._logprobs_mode = config.logprobs_mode
        self._has_other_hosts = has_other_hosts
        # A call's prompts mostly share these, and each mask takes kilobytes.
        self._cached_bans = lru_cache(maxsize=16)(TokenBans)
        self._seeds = random.Random(None if config.seed is None else config.seed % 2**64)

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
        if (params.context_tokens or 0) > len(prompt.token_ids):
            raise ValueError(
                f"context_tokens is {params.context_tokens}, but the prompt has only "
                f"{len(prompt.token_ids)} tokens"
            )
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("logit_bias", params.logit_bias or ())
        self.check_ids("allowed_token_ids", params.allowed_token_ids or ())
        self._extras.check(params, self._segment_size(prompt, params))
        self._bans(params)
        if params.logits_processors and self._has_other_hosts:
            raise ValueError("logits_processors are not implemented for an engine on several hosts")
        for function in params.logits_processors:
            _taking_prompt(function)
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

    def longest_output(self, prompt: Prompt, context_tokens: int | None = None) -> int:
        length = len(prompt.token_ids)
        capacity = self._pool_capacity  # An empty prompt asks for the limit that holds for any.
        if length:
            capacity = self._capacity_after(context_tokens or length, length) or self._max_length
        # The last token is never computed, so it needs no room in the pool.
        return min(self._max_length, capacity + 1) - length

    def make_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        caller: Caller = ANYONE,
        adapter: NamedAdapter | None = None,
    ) -> SamplingRequest:
        """It takes the parameters that `check` returned."""
        first = self._make_sequence(prompt, params, caller, adapter)
        rules = self._output_rules(prompt, params, self._grammar(prompt, params, caller))
        first.always_banned = rules.bans.always if rules.bans else None
        request = SamplingRequest(request_id, params, first, rules)
        request.adapter = adapter
        request.cache_use = self._cache_use(first.context_length, first.prompt_length)
        return request

    def make_beam_search(
        self,
        request_id: str,
        prompt: Prompt,
        params: BeamSearchParams,
        caller: Caller,
        adapter: NamedAdapter | None = None,
    ) -> BeamSearchRequest:
        """It also refuses what cannot be searched."""
        if self._logprobs_mode.endswith("logits"):
            raise ValueError(f"beam search needs logprobs, and the mode is {self._logprobs_mode}")
        if self._cuts_outputs:  # A beam is a new sequence at each token, and has no queries yet.
            raise ValueError("beam search is not implemented with kv_compression's `every`")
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
        one_token = SamplingParams(
            temperature=0, seed=0, max_tokens=1, logprobs=num_top, ignore_eos=params.ignore_eos
        )
        first = self._make_sequence(prompt, one_token, caller, adapter)
        max_tokens = min(params.max_tokens, self.longest_output(prompt))
        rules = self._output_rules(prompt, one_token)
        request = BeamSearchRequest(request_id, params.model_copy(), first, rules, max_tokens)
        request.adapter = adapter
        return request

    def _output_rules(
        self, prompt: Prompt, params: SamplingParams, grammar: "Grammar | None" = None
    ) -> OutputRules:
        stop_words = () if params.ignore_eos else prompt.stop_words
        thinking = self._tokenizer.thought_after(prompt.token_ids) if self._tokenizer else None
        needs_text = params.detokenize or grammar or stop_words or thinking
        return OutputRules(
            prompt,
            self.vocabulary if needs_text else None,
            eos_ids=self.eos_ids(prompt, params.ignore_eos),
            stop_words=stop_words,
            grammar=grammar,
            thinking=thinking,
            marker_masks=self._marker_masks,
            bans=self._bans(params),
            state_columns=self._extras.columns(params) if params.hidden_states else None,
        )

    def _make_sequence(
        self, prompt: Prompt, params: SamplingParams, caller: Caller, adapter: NamedAdapter | None
    ) -> Sequence:
        prompt_length = len(prompt.token_ids)
        longest = self.longest_output(prompt, params.context_tokens)
        extras = self._extras.make(params, adapter)
        return Sequence(
            token_ids=list(prompt.token_ids),
            prompt_length=prompt_length,
            max_length=prompt_length + min(longest, params.max_tokens or longest),
            params=_for_the_runner(params),
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            stop_ids=self.eos_ids(prompt).union(params.stop_token_ids),
            cache_salt=self._cache_salt(prompt, caller, extras),
            caller=caller,
            segment_size=self._segment_size(prompt, params),
            extras=extras,
            dense_tail=(self._sparse.last or 0) if self._sparse else 0,
            decodes_sparsely=self._decodes_sparsely,
        )

    def _segment_size(self, prompt: Prompt, params: SamplingParams) -> int | None:
        sparse = self._sparse
        length = params.context_length(len(prompt.token_ids))
        return sparse.segment if sparse and sparse.applies_to(length) else None

    def _cache_salt(self, prompt: Prompt, caller: Caller, extras: Extras | None) -> bytes:
        """Without prefix caching, each request has a salt of its own. Its sequences then still
        find their pages again after a preemption."""
        request_number = None if self._prefix_caching else next(self._salts)
        parts = [caller.client, prompt.cache_salt, request_number, cache_key(extras)]
        return hashlib.sha256(json.dumps(parts).encode()).digest()

    def _bans(self, params: SamplingParams) -> TokenBans | None:
        if not (params.allowed_token_ids or params.bad_words):
            return None
        allowed = tuple(params.allowed_token_ids or ())
        tokenizer = self.tokenizer if params.bad_words else None
        return self._cached_bans(allowed, tuple(params.bad_words), tokenizer, self._vocab_size)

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


def _for_the_runner(params: SamplingParams) -> SamplingParams:
    """A batch carries the parameters to the other hosts, so what has become a mask is left out."""
    changes: dict[str, Any] = {
        name: SamplingParams.model_fields[name].default
        for name in ("structured_outputs", "allowed_token_ids", "bad_words", "steering")
        if getattr(params, name)
    }
    if params.logits_processors:
        changes["logits_processors"] = list(map(_taking_prompt, params.logits_processors))
    return params.model_copy(update=changes) if changes else params


def _taking_prompt(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in vLLM, a logits processor may take the prompt's tokens before the output's."""
    signature = inspect.signature(function)
    with suppress(TypeError):
        signature.bind("output", "logits")
        return lambda prompt, output, logits: function(output, logits)
    with suppress(TypeError):
        signature.bind("prompt", "output", "logits")
        return function
    raise ValueError(
        f"logits_processors: {brief(function)} should take (output_token_ids, logits), or "
        "(prompt_token_ids, output_token_ids, logits)"
    )


def _token_list(tokens: Any) -> list[int]:
    try:
        return [operator.index(token) for token in tokens]
    except TypeError:
        raise ValueError(f"prompt_token_ids must list integers, not {brief(tokens)}") from None


def is_token_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Integral)
