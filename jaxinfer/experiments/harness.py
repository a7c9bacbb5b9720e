"""Registers this engine as a model for lm-evaluation-harness, under the name `jaxinfer`."""

import logging
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import Any

import lm_eval.models  # noqa: F401  (it registers the harness's own models only if none is yet)
from jinja2 import TemplateError
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from jaxinfer.config import SamplingParams
from jaxinfer.llm import LLM
from jaxinfer.outputs import CompletionOutput, RequestOutput, finished_samples
from jaxinfer.utils.errors import brief

logger = logging.getLogger(__name__)

# Prompt logprobs take host memory, so requests are scored this many tokens at a time.
BATCH_TOKENS = 1 << 18

Score = tuple[float, bool]  # a logprob, and whether its tokens were the likeliest


@register_model("jaxinfer")
class HarnessModel(TemplateLM):
    """Tokenizes and truncates as the `hf` back end does, so that the numbers agree."""

    def __init__(
        self,
        pretrained: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        # The engine batches, and chooses devices, by itself.
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **engine: Any,
    ) -> None:
        super().__init__()
        if not (model := engine.pop("model", pretrained)):
            raise ValueError("name the model: --model_args pretrained=NAME")
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking=True needs think_end_token, such as </think>")
        if not isinstance(chat_template_args, dict | None):
            raise ValueError(f"chat_template_args is a mapping, not {brief(chat_template_args)}")
        if (mode := engine.get("logprobs_mode", "raw_logprobs")) != "raw_logprobs":
            raise ValueError(f"lm-eval scores by raw logprobs, so leave out logprobs_mode={mode}")
        self._name = str(model)
        # Otherwise a run that resumes from `--use_cache` would round in other batches.
        self.llm = LLM(str(model), **{"deterministic": True} | engine)
        self._has_engine_seed = "seed" in engine
        self.tokenizer = self.llm.get_tokenizer()
        longest = self.llm.config.max_model_len or 0
        if (max_length or 0) > longest:
            raise ValueError(f"max_length is {max_length}, but max_model_len is {longest}")
        self.max_length = max_length or longest
        # The engine also holds the last scored token.
        self._scoring_length = min(self.max_length, longest - 1)
        self._max_gen_toks = max_gen_toks
        self._add_bos = add_bos_token
        self._think_end = self._marker(think_end_token)
        self._enable_thinking = enable_thinking
        self._template_args = {
            **(self.llm.config.default_chat_template_kwargs or {}),
            **(chat_template_args or {}),
            **({} if enable_thinking is None else {"enable_thinking": enable_thinking}),
        }
        candidates = prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self._prefix = next((token for token in candidates if token is not None), 0)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        render = partial(
            self.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_args,
        )
        try:
            return render(chat_history)
        except TemplateError:  # The `hf` back end does the same, and the scores should agree.
            logger.warning("the chat template failed; trying it without the system message")
            return render([message for message in chat_history if message["role"] != "system"])

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            has_prefix = string.startswith(self.tokenizer.decode(self._prefix))
            add_special_tokens = self._add_bos is not False and not has_prefix
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners = []  # the number of each window's request
        windows = []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self._prefix, self._scoring_length, 1):
                owners.append(number)
                windows.append(make_disjoint_window(window))
        logprobs: list[list[float]] = [[] for _ in requests]
        counts = Counter(owners)
        for place, (logprob, _) in self._score(windows, disable_tqdm):
            number = owners[place]
            logprobs[number].append(logprob)
            if len(logprobs[number]) == counts[number]:
                total = math.fsum(logprobs[number])
                self.cache_hook.add_partial("loglikelihood_rolling", requests[number].args, total)
        return list(map(math.fsum, logprobs))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        options = [
            normalize_gen_kwargs(request.args[1], self._max_gen_toks) for request in requests
        ]
        params = [self._sampling(dict(kwargs)) for kwargs in options]
        prompts = [self.tok_encode(request.args[0]) or [self._prefix] for request in requests]
        rooms = [self.max_length - (sampling.max_tokens or 0) for sampling in params]
        texts = [""] * len(requests)
        capped = 0
        with_thought = 0  # The generations that are scored with their thought, or a part of it.
        for number, _, sample in self._run(_last_tokens(prompts, rooms), params, disable_tqdm):
            if sample.index == 0:
                whole, is_answer = self._decode(sample)
                with_thought += sample.reasoning is not None and not is_answer
                texts[number] = postprocess_generated_text(whole, options[number]["until"], None)
                capped += sample.finish_reason != "stop" and texts[number] == whole
                self.cache_hook.add_partial("generate_until", requests[number].args, texts[number])
        if capped:
            logger.warning("%d of %d generations did not stop by themselves", capped, len(texts))
        if with_thought:
            advice = "raise max_gen_toks" if self._think_end else "pass think_end_token"
            logger.warning(
                "%d of %d generations are scored with their thought; %s",
                with_thought, len(texts), advice,
            )  # fmt: skip
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[Score]:
        if self._enable_thinking:
            raise ValueError("with enable_thinking=True, only tasks that generate can run")
        scores: dict[int, Score] = {}
        for number, score in self._score([request[1:] for request in requests], disable_tqdm):
            scores[number] = score
            self.cache_hook.add_partial("loglikelihood", requests[number][0], score)
        return [scores[number] for number in range(len(requests))]

    def _score(
        self, pairs: Sequence[tuple[list[int], list[int]]], disable_tqdm: bool
    ) -> Iterator[tuple[int, Score]]:
        """Yields each pair's index, and the score of its continuation after its context."""
        sizes = [len(continuation) for _, continuation in pairs]
        if max(sizes, default=0) > self._scoring_length:
            raise ValueError(f"a continuation has {max(sizes)} tokens; {self._scoring_length} fit")
        texts = [
            (context or [self._prefix]) + (continuation or [self._prefix])
            for context, continuation in pairs
        ]
        texts = _last_tokens(texts, [self._scoring_length + 1] * len(texts))
        # The last token is forced as the output, so that the model reads what it does in the `hf`
        # back end. One more token would take a full window past LongRoPE's original length.
        prompts = [tokens[:-1] for tokens in texts]
        params = [_forcing(tokens, size) for tokens, size in zip(texts, sizes, strict=True)]
        for number, result, sample in self._run(prompts, params, disable_tqdm):
            tokens = texts[number]
            logprobs = [*(result.prompt_logprobs or ()), *(sample.logprobs or ())]
            positions = range(len(tokens) - sizes[number], len(tokens))
            entries = [(logprobs[position] or {})[tokens[position]] for position in positions]
            is_greedy = all(entry.rank == 1 for entry in entries)
            yield number, (sum(entry.logprob for entry in entries), is_greedy)

    def _run(
        self, prompts: list[list[int]], params: list[SamplingParams], disable_tqdm: bool
    ) -> Iterator[tuple[int, RequestOutput, CompletionOutput]]:
        """Yields each sample as it ends, so that the harness's cache keeps it if the run stops."""
        batch = len(prompts) or 1
        if any(sampling.prompt_logprobs is not None for sampling in params):
            batch = max(1, BATCH_TOKENS // max(map(len, prompts)))
        with tqdm(total=len(prompts), unit="request", disable=disable_tqdm) as progress:
            for start in range(0, len(prompts), batch):
                part = slice(start, start + batch)
                with closing(self.llm.stream(prompts[part], params[part])) as deltas:
                    for result, sample in finished_samples(deltas):
                        if sample.error:
                            raise ValueError(sample.error)
                        progress.update(sample.index == 0)
                        yield start + int(result.request_id), result, sample

    def _marker(self, given: str | int | None) -> str | int | None:
        """A special token is sought by its id, since the decoded text does not have it."""
        if not isinstance(given, str):
            return given
        added = self.tokenizer.added_tokens_decoder
        special = {token.content: id_ for id_, token in added.items() if token.special}
        return int(given) if given.isdigit() else special.get(given, given or None)

    def _decode(self, sample: CompletionOutput) -> tuple[str, bool]:
        """Returns the text after the last `think_end_token`, and whether there was one.

        The `hf` back end decodes an output alone, so SentencePiece drops its leading space.
        """
        ended_on_token = sample.finish_reason == "stop" and not isinstance(sample.stop_reason, str)
        tokens = sample.token_ids[:-1] if ended_on_token else sample.token_ids
        marker = self._think_end
        has_marker = isinstance(marker, int) and marker in tokens
        if has_marker:
            tokens = list(takewhile(lambda token: token != marker, reversed(tokens)))[::-1]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        if isinstance(marker, str):
            has_marker = marker in text
            text = text.rpartition(marker)[2]
        return text if marker is None else text.lstrip(), has_marker

    def _sampling(self, options: dict[str, Any]) -> SamplingParams:
        max_tokens = options.pop("max_gen_toks")
        # The engine would find a stop in the leading space that `_decode` drops, so stops that open
        # with a space are only cut off afterwards.
        stop = [text for text in options.pop("until") if text and not text.startswith(" ")]
        if self._think_end is not None:  # They would cut the thought.
            stop = []
        if max_tokens >= self.max_length:
            raise ValueError(f"max_gen_toks is {max_tokens}, but the model holds {self.max_length}")
        options.setdefault("temperature", float(options["do_sample"]))
        del options["do_sample"]
        if options["temperature"] and not self._has_engine_seed:
            options.setdefault("seed", random.getrandbits(63))  # The harness's `--seed` sets this.
        if options.get("hidden_states") is not None:
            raise ValueError("lm-eval keeps only text; `jaxinfer run` stores hidden_states")
        if options.get("num_beams") == 1:
            del options["num_beams"]
        return SamplingParams(**options, max_tokens=max_tokens, stop=stop)


def _forcing(tokens: list[int], num_scored: int) -> SamplingParams:
    """Forces the last token. Logprobs come from the raw logits, so the bias does not show."""
    return SamplingParams(
        temperature=0,
        max_tokens=1,
        logit_bias={tokens[-1]: 1e6},
        logprobs=0,
        prompt_logprobs=0,
        prompt_logprobs_start=len(tokens) - num_scored,
    )


def _last_tokens(prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
    pairs = list(zip(prompts, limits, strict=True))
    if cut := sum(len(prompt) > limit for prompt, limit in pairs):
        logger.warning("%d of %d prompts were too long, and lost their start", cut, len(prompts))
    return [prompt[-limit:] for prompt, limit in pairs]
