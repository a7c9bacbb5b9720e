"""Random combinations of features against the plain forward pass.

Compiling takes most of the time, so a few engines are drawn, such that every pair of an engine's
features occurs in one, each on or off. An engine then gets random pools, chunk sizes and requests
until it has met every feature of a request. `SEED=7 pytest` with this file draws other engines,
and `ROUNDS=20` gives each at least so many draws. CI runs half of the engines, and
`make test-exhaustive` the rest.
"""

import os
import random
from dataclasses import replace
from itertools import combinations, islice, product

import numpy as np
import pytest
from scipy.special import log_softmax

from jaxinfer import BeamSearchParams, LoRARequest, Prompt, SamplingParams, StructuredOutputsParams
from jaxinfer.config import EngineConfig
from jaxinfer.config.sampling import adjusts_logits
from jaxinfer.engine.engine import Engine
from jaxinfer.outputs import finished_samples
from jaxinfer.runner import pieces
from jaxinfer.runner.step_inputs import Variant
from jaxinfer.verify.subject import Subject
from pallas_kernels.matmuls import few_rows
from tests.support import models, speculator, tokenizers
from tests.support.adapters import linear_modules, save_adapter
from tests.support.edited_reference import EditedReference
from tests.support.families import DYNAMIC, FAMILIES
from tests.support.kv_methods import Methods
from tests.support.mtp import MtpHead

TOLERANCE = 3e-3
# A float32's last bit can round an entry of an FP8 cache the other way, and others then follow.
FP8_TOLERANCE = 0.25
SEED = int(os.environ.get("SEED", "0"))
MIN_ROUNDS = int(os.environ.get("ROUNDS", "1"))
MAX_ROUNDS = max(MIN_ROUNDS, 60)
PROPOSERS = [None, "ngram", "draft_model", "mlp_speculator"]
SWITCHES = [
    "experts",
    "window",
    "extended_rope",
    "quantization",
    "tensor_parallel",
    "data_parallel",
    "sparse",
    "deterministic",
]
ENGINE_FEATURES = {"proposer": PROPOSERS} | {name: [False, True] for name in SWITCHES}
REQUEST_FEATURES = {
    "prefix hit",
    "preemption",
    "chunked prefill",
    "several samples",
    "sampling",
    "penalties",
    "structured output",
    "prompt logprobs",
    "cache salt",
    "thinking budget",
    "logprobs of part of a prompt",
}
# Half of the engines have a layer hook, and requests with these.
EXTRAS = {
    "adapter",
    "adapter with a head",
    "steering",
    "hidden states",
    "pooled hidden states",
    "logits processor",
    "banned tokens",
}
BEAMS = BeamSearchParams(3, 6, ignore_eos=True)
LETTERS = StructuredOutputsParams(regex="[xyz]{100}")
OPENING = tokenizers.byte_level().encode("<|bot|><think>", add_special_tokens=False)
POOLINGS = {None: lambda x: x, "last": lambda x: x[-1], "mean": lambda x: x.mean(axis=0)}
PATTERNS = [
    {"pattern": "a_shape", "sinks": 1, "local": 1},
    {"pattern": "block_sparse", "blocks": 1},
    {"pattern": "vertical_slash", "vertical": 1, "slash": 1},
    {"pattern": "xattention", "threshold": 0.3},
]


def pairs_in(draws):
    return {pair for draw in draws for pair in combinations(sorted(draw.items()), 2)}


def draw_features(rng):
    """Each proposer gets some switches and their opposite. It draws until the rest pair up too."""
    num_pairs = len(pairs_in(every_combination()))
    while True:
        draws = []
        for proposer in PROPOSERS:
            switches = {name: rng.random() < 0.5 for name in SWITCHES}
            opposite = {name: not is_on for name, is_on in switches.items()}
            draws += [own | {"proposer": proposer} for own in (switches, opposite)]
        if len(pairs_in(draws)) == num_pairs:
            return draws


def every_combination():
    for values in product(*ENGINE_FEATURES.values()):
        yield dict(zip(ENGINE_FEATURES, values, strict=True))


def has_extras(features):
    """Eight engines can pair up only eight switches, so this one is the opposite of another."""
    return features.get("extras", not features["data_parallel"])


def name_of(features):
    return " ".join([name for name in SWITCHES if features[name]] + [features["proposer"] or ""])


DRAWS = draw_features(random.Random(SEED))
WITH_PARALLEL_EXPERTS = next(draw for draw in DRAWS if draw["experts"] and draw["tensor_parallel"])
CHEAPEST = min(DRAWS, key=lambda features: sum(map(bool, features.values())))
# These cannot pair up as switches do: sparse prefill is refused with them, and MTP needs its model.
OWN_CACHES = [
    "qwen 3.5",
    "qwen 3.5 moe",
    "qwen 3 next",
    "deepseek v2",
    "deepseek v3",
    "glm 4.7 flash",
    "gemma 4 with shared kv",
    "gemma 4 with experts",
    "gemma 4 unified",
]


def marks_of(features):
    """CI runs one engine for each proposer. It has sparse prefill among the cache methods."""
    if features["sparse"]:
        return [pytest.mark.slow, pytest.mark.exhaustive]
    return [] if features == CHEAPEST else [pytest.mark.slow]


def draw_with_own_cache(rng, family, proposer):
    switches = ("quantization", "tensor_parallel", "data_parallel", "deterministic")
    drawn = {name: name in switches and rng.random() < 0.5 for name in SWITCHES}
    return drawn | {"family": family, "proposer": proposer, "extras": proposer in ("mtp", None)}


def own_cache_cases(rng):
    in_ci = [("qwen 3.5", "mtp"), ("deepseek v3", "ngram"), ("gemma 4 with shared kv", None)]
    others = [("qwen 3.5", "draft_model"), ("qwen 3.5 moe", "ngram"), ("qwen 3 next", "mtp")]
    others += [(family, rng.choice(PROPOSERS)) for family in OWN_CACHES[1:]]
    for case in in_ci + others:
        features = draw_with_own_cache(rng, *case)
        marks = [pytest.mark.slow] + [pytest.mark.exhaustive] * (case not in in_ci)
        if case in in_ci and (features["deterministic"] or features["extras"]):
            # CI runs it without these two, each of which would double its time.
            name = f"{case[0]}, in full: {name_of(features)}"
            yield pytest.param(features, id=name, marks=[*marks, pytest.mark.exhaustive])
            features = features | {"deterministic": False, "extras": False}
        yield pytest.param(features, id=f"{case[0]}: {name_of(features)}", marks=marks)


SNAPKV = {"budget": 12, "window": 4, "kernel": 3}
TRI_SHAPE = {"pattern": "tri_shape", "sinks": 1, "local": 1, "last": 20}
FLEXPREFILL = {"pattern": "flexprefill", "gamma": 0.3, "min_budget": 1}
# Each has its settings, and the switches that are on. Drafts are refused with all but FP8.
CACHE_METHODS = {
    "snapkv": (
        {"kv_compression": SNAPKV | {"every": 6}, "sparse_attention": TRI_SHAPE},
        ["sparse", "window", "tensor_parallel"],
    ),
    "quest": ({"sparse_decode": {"budget": 32}}, ["deterministic", "data_parallel"]),
    "fp8": (
        {"kv_cache_dtype": "fp8", "sparse_attention": FLEXPREFILL},
        ["sparse", "window", "data_parallel"],
    ),
    "pyramidkv": (
        {"kv_compression": SNAPKV | {"method": "pyramidkv", "beta": 2}},
        ["deterministic", "extended_rope", "quantization"],
    ),
    "streaming_llm": (
        {"kv_compression": {"method": "streaming_llm", "budget": 9, "every": 2}},
        ["experts", "data_parallel"],
    ),
    "quest and snapkv": (
        {"sparse_decode": {"budget": 32}, "kv_compression": SNAPKV | {"budget": 70}},
        ["sparse", "tensor_parallel", "deterministic"],
    ),
}


def cache_method_cases():
    for name, (settings, switches) in CACHE_METHODS.items():
        features = {switch: switch in switches for switch in SWITCHES}
        features |= {"proposer": "ngram" if name == "fp8" else None, "cache method": settings}
        if features["window"]:  # It has layers of both kinds.
            features["family"] = "gemma 2"
        marks = [pytest.mark.slow]
        marks += [pytest.mark.exhaustive] * (name not in ("snapkv", "quest", "fp8"))
        yield pytest.param(features, id=f"{name}: {name_of(features)}", marks=marks)


def draw_model(rng, features):
    """Returns the arguments of `random_model`."""

    def fits(name):
        if "family" in features or name in OWN_CACHES:
            return name == features.get("family")
        family = FAMILIES[name]
        has_experts = any("experts" in key for key in family)
        takes_dynamic_rope = family["model_type"] not in (
            "phi3",
            "gemma3_text",
            "olmo3",
            "ministral3",
            "gpt2",
        )
        return (
            has_experts == features["experts"]
            and ("sliding_window" in family) == features["window"]
            and (takes_dynamic_rope or not features["extended_rope"])
        )

    config = FAMILIES[rng.choice(list(filter(fits, FAMILIES)))] | {"max_position_embeddings": 400}
    if features["extended_rope"]:
        original = 200 if features["sparse"] else 25
        rope = DYNAMIC | {"factor": 400 / original}
        config |= {"max_position_embeddings": original, "rope_parameters": rope}
    return config


def draw_engine(rng, features, folder):
    model_settings, sparse = draw_model(rng, features), features["sparse"]
    model = models.random_model(**model_settings)
    settings = {
        "model": models.save(model, folder / "model"),
        "reasoning_parser": "think",  # Each marker takes several tokens.
        "quantization": rng.choice(["int4", "int8"]) if features["quantization"] else None,
        "tensor_parallel_size": rng.choice([2, 2, 4]) if features["tensor_parallel"] else 1,
        "enable_expert_parallel": features == WITH_PARALLEL_EXPERTS,
        "data_parallel_size": 2 if features["data_parallel"] else 1,
        "deterministic": features["deterministic"],
        "block_size": rng.choice([4, 16] if sparse else [1, 3, 4, 16]),
        "max_num_batched_tokens": 128 if sparse else rng.choice([7, 16, 16]),
        "max_num_seqs": rng.choice([2, 2, 4]),
    }
    settings |= features.get("cache method", {})
    if sparse:
        pattern = settings.get("sparse_attention") or rng.choice(PATTERNS)
        settings["sparse_attention"] = pattern | {"min_tokens": 140, "segment": 128}
    drafts = {"num_speculative_tokens": rng.choice([1, 3]), "disable_by_batch_size": 3}
    match features["proposer"]:
        case "ngram":
            settings["speculative_config"] = drafts | {"method": "ngram", "prompt_lookup_min": 1}
        case "draft_model":
            draft = models.random_model(max_position_embeddings=400, num_hidden_layers=1)
            folders = [settings["model"], models.save(draft, folder / "draft")]
            settings["speculative_config"] = drafts | {
                "model": rng.choice(folders[hasattr(model.config, "linear_key_head_dim") :])
            }
        case "mtp":
            MtpHead(model, model_settings).add_to(settings["model"])
            settings["speculative_config"] = drafts | {"method": "mtp"}
        case "mlp_speculator":
            hidden_size = model.config.hidden_size
            tensors = speculator.random_tensors(models.VOCAB, hidden_size, 16, 3, False)
            settings["speculative_config"] = drafts | {
                "model": speculator.save(folder / "mlp", tensors)
            }
    if not has_extras(features):
        return EngineConfig(**settings), [None]
    settings |= {"enable_lora": True, "max_loras": 2, "layer_hook": shrink_odd_positions}
    modules = {"target_modules": linear_modules(model)}
    kinds = [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}]
    adapters = [LoRARequest(str(n), n, folder / f"adapter {n}") for n in range(len(kinds))]
    for adapter, kind in zip(adapters, kinds, strict=True):
        save_adapter(model, adapter.lora_path, adapter.lora_int_id, **modules, **kind)
    return EngineConfig(**settings), [None, *adapters]


def shrink_odd_positions(layer, hidden, tokens):
    return hidden if layer else hidden * (1 - 0.5 * (tokens.positions[:, None] % 2))


def only_even_tokens(output, logits):
    return logits.at[1::2].set(-np.inf)


def draw_extras(rng, spec, params):
    """Changes the parameters. There are few vectors, so that steered requests share prefixes."""
    layers = range(len(spec.layers))
    if rng.random() < 0.4:
        vector = np.random.default_rng(rng.randrange(2)).standard_normal(spec.hidden_size)
        params.steering = [{"layer": rng.choice(layers[:2]), "vector": vector, "scale": 0.5}]
    if rng.random() < 0.4:
        params.hidden_states = rng.sample(layers, rng.choice([1, 2]))
        params.hidden_states_pooling = rng.choice([None, None, "mean", "last"])
    if params.structured_outputs or params.thinking_token_budget is not None:
        return
    if rng.random() < 0.15:
        params.logits_processors = [only_even_tokens]
    if rng.random() < 0.2:
        params.allowed_token_ids = list(range(60, 100))
        params.bad_words = ["aa", "b"]


def draw_scheduler(rng, subject):
    """A new one over the compiled steps, which uses part of their pool and of their tokens."""
    llm, layout, shapes = subject.llm, subject.layout, subject.layout.shapes
    tokens = rng.choice([272, 400, 2000] if shapes.segment else [16, 32, 48, 96, 1000])
    pages = {w: min(n, tokens // shapes.page_size) for w, n in layout.pages_by_pool.items()}
    shapes = replace(shapes, max_tokens=rng.randint(shapes.max_sequences, shapes.max_tokens))
    layout = replace(layout, shapes=shapes, pages_by_pool=pages)
    if layout.num_states:
        layout = replace(layout, num_states=min(layout.num_states, rng.choice([2, 4, 100, 100])))
    llm._engine = Engine(layout, llm._engine.runners)
    cache = llm._engine.replicas[0].scheduler.cache
    subject.input_processor._pool_capacity = cache.longest_sequence or shapes.max_length
    subject.input_processor._capacity_after = cache.longest_after
    subject.input_processor._prefix_caching = rng.random() < 0.8
    subject.longest = subject.input_processor.longest_output(Prompt([]))


def draw_requests(rng, subject, count):
    """They share stems, and repeat themselves so that n-grams match."""
    longest = min(subject.longest - 2, 300 if subject.config.sparse_attention else 50)
    words = rng.sample(range(8, tokenizers.SIZE), 12)
    stems = [rng.choices(words, k=longest) for _ in range(2)]
    for _ in range(count):
        length = rng.randint(1, longest)
        if (original := subject.layout.spec.original_rope_length) and rng.random() < 0.3:
            length = min(original - rng.randrange(4), longest)
        shared = rng.choice([0, length // 2, length, length])
        tokens = rng.choice(stems)[:shared] + rng.choices(words, k=length - shared)
        thinks = length > len(OPENING) and rng.random() < 0.3
        if thinks:
            tokens[-len(OPENING) :] = OPENING
        yield (
            Prompt(tokens, cache_salt=rng.choice([None, None, None, "salt"])),
            SamplingParams(
                n=rng.choice([1, 1, 3]),
                temperature=rng.choice([0, 0, 1]),
                top_p=rng.choice([1, 0.8]),
                frequency_penalty=rng.choice([0, 0, -1]),
                structured_outputs=LETTERS if rng.random() < 0.15 else None,
                seed=rng.randrange(100),
                max_tokens=1 if rng.random() < 0.15 else rng.randint(1, 24),
                thinking_token_budget=rng.randrange(8) if thinks else None,
                prompt_logprobs_start=shared,
                ignore_eos=True,
                logprobs=2,
                prompt_logprobs=rng.choice([None, None, 1]),
            ),
        )


def test_the_draws_cover_every_pair_of_features():
    assert pairs_in(DRAWS) == pairs_in(every_combination())


@pytest.mark.parametrize(
    "features",
    [pytest.param(own, id=name_of(own), marks=marks_of(own)) for own in DRAWS]
    + list(own_cache_cases(random.Random(SEED)))
    + list(cache_method_cases()),
)
def test_any_combination_gives_the_plain_forward_passs_logprobs(features, tmp_path, monkeypatch):
    # These small models then take the paths of real ones, where one CPU has paths of its own.
    monkeypatch.setattr(pieces, "MIN_LAYERS", 2)
    monkeypatch.setattr(few_rows, "MIN_WEIGHTS", 0)
    rng = random.Random(f"{SEED} {name_of(features)}")
    config, adapters = draw_engine(rng, features, tmp_path)
    print(config.model_dump(exclude_unset=True))
    subject = Subject(config)
    reference = EditedReference(subject.checkpoint)
    # An engine's feature counts only once it has been seen at work.
    unseen = REQUEST_FEATURES | {n for n in ("proposer", "sparse", "extended_rope") if features[n]}
    if "cache method" in features:
        unseen.add("a question after the context")
    if has_extras(features):
        unseen |= EXTRAS
        for runner in subject.llm._engine.runners.values() if not config.deterministic else ():
            # The fullest variant of a step can run any batch, and one is quicker to compile.
            runner.extras.variant_for = lambda batch: Variant(True, True)
    for num_rounds in range(1, MAX_ROUNDS + 1):
        draw_scheduler(rng, subject)
        unseen -= check_requests(rng, subject, reference, adapters)
        if not unseen and num_rounds >= MIN_ROUNDS:
            break
    assert not unseen


def check_requests(rng, subject, reference, adapters):
    """Returns the features that it saw at work. One stream is paused and then aborted, and a
    beam search runs beside both."""
    llm = subject.llm
    prompts, params = zip(*draw_requests(rng, subject, 7), strict=True)
    lora = [None] * len(prompts)
    if subject.config.enable_lora:
        lora = rng.choices(adapters, k=len(prompts))
        for own in params:
            draw_extras(rng, subject.layout.spec, own)
    for prompt, own in zip(prompts, params, strict=True) if has_cache_method(subject) else ():
        if rng.random() < 0.3:
            own.context_tokens = max(1, len(prompt.token_ids) - rng.randint(1, 12))

    doomed = llm.stream(prompts[4:], params[4:], lora_request=lora[4:])
    kept = llm.stream(prompts[:6], params[:6], lora_request=lora[:6])
    next(doomed)
    deltas = list(islice(kept, rng.randrange(12)))
    searched = []
    if not (subject.config.kv_compression and subject.config.kv_compression.every):
        searched = llm.beam_search(prompts[6], BEAMS, use_tqdm=False, lora_request=lora[6])
    doomed.close()
    finished = list(finished_samples([*deltas, *kept]))
    stats = llm.stats()
    assert stats.pages_in_use == 0
    assert len(finished) == sum(own.n for own in params[:6])

    seen = {"preemption": stats.preemptions, "proposer": stats.drafted_tokens}
    for search in searched:
        check_beam(subject, reference, prompts[6], lora[6], search.sequences[-1])
    extends_rope = subject.layout.spec.extends_rope
    for request, sample in finished:
        prompt, own, adapter = (each[int(request.request_id)] for each in (prompts, params, lora))
        check_sample(subject, reference, request, own, adapter, sample)
        if subject.config.deterministic:
            (alone,) = llm.generate(prompt, own, use_tqdm=False, lora_request=adapter)
            assert alone.outputs[sample.index].logprobs == sample.logprobs
            np.testing.assert_equal(alone.outputs[sample.index].hidden_states, sample.hidden_states)
            np.testing.assert_equal(alone.prompt_hidden_states, request.prompt_hidden_states)
        length = len(prompt.token_ids)
        used = {
            "prefix hit": request.num_cached_tokens,
            "chunked prefill": length - request.num_cached_tokens
            > subject.layout.shapes.max_tokens,
            "several samples": own.n > 1,
            "sampling": own.temperature,
            "penalties": own.frequency_penalty,
            "structured output": own.structured_outputs,
            "prompt logprobs": own.prompt_logprobs,
            "cache salt": prompt.cache_salt,
            "thinking budget": sample.reasoning is not None and not sample.reasoning_is_open,
            "logprobs of part of a prompt": own.prompt_logprobs and own.prompt_logprobs_start,
            "adapter": adapter,
            "adapter with a head": adapter and adapter == adapters[-1],
            "steering": own.steering,
            "hidden states": own.hidden_states and not own.hidden_states_pooling,
            "pooled hidden states": own.hidden_states_pooling,
            "logits processor": own.logits_processors,
            "banned tokens": own.allowed_token_ids,
            "a question after the context": own.context_tokens,
            "sparse": subject.is_sparse(own.context_length(length)),
            "extended_rope": extends_rope(length + len(sample.token_ids) - 1)
            > extends_rope(length),
        }
        seen |= {name: True for name, is_used in used.items() if is_used}
    return {name for name, is_seen in seen.items() if is_seen}


def room_after(subject, prompt, params):
    if not subject.config.kv_compression:
        return subject.longest - len(prompt)
    return subject.input_processor.longest_output(Prompt(prompt), params.context_tokens)


def has_cache_method(subject):
    return bool(subject.layout.spec.cache_options)


def tolerance_of(subject):
    return FP8_TOLERANCE if subject.config.kv_cache_dtype == "fp8" else TOLERANCE


def check_sample(subject, reference, request, params, adapter, sample):
    prompt = request.prompt_token_ids
    assert (sample.finish_reason, sample.error) == ("length", None)
    assert len(sample.token_ids) == min(params.max_tokens, room_after(subject, prompt, params))
    tokens = prompt + sample.token_ids[:-1]
    logits, states = reference_pass(subject, reference, prompt, tokens, adapter, params)
    pool = POOLINGS[params.hidden_states_pooling]
    for layer in params.hidden_states:
        found = np.vstack([request.prompt_hidden_states[layer], sample.hidden_states[layer]])
        rows = states[layer]
        expected = np.vstack([pool(rows[: len(prompt)]), pool(rows[len(prompt) - 1 :])])
        np.testing.assert_allclose(
            found, expected, atol=TOLERANCE * max(1, np.abs(rows).max() / 10)
        )
    reported = (request.prompt_logprobs or [None] * len(prompt))[1:] + sample.logprobs
    for position, (entries, row) in enumerate(zip(reported, log_softmax(logits, 1), strict=True)):
        if entries:
            found = [entry.logprob for entry in entries.values()]
            np.testing.assert_allclose(
                found, row[list(entries)], atol=tolerance_of(subject), err_msg=f"at {position}"
            )
    if request.prompt_logprobs:
        assert all(request.prompt_logprobs[max(1, params.prompt_logprobs_start) :])
    if params.thinking_token_budget is not None:
        assert sample.num_reasoning_tokens <= params.thinking_token_budget + len("\n</think>")
        assert not params.structured_outputs or set(sample.answer) <= set("xyz")
    elif params.structured_outputs:
        assert set(sample.text) <= set("xyz") or "<think>".startswith(sample.text[:7])
    elif params.logits_processors or params.allowed_token_ids:
        assert not params.logits_processors or not any(token % 2 for token in sample.token_ids)
        if params.allowed_token_ids:
            assert set(sample.token_ids) <= set(params.allowed_token_ids)
            assert not any(word in sample.text for word in params.bad_words)
    elif not params.temperature and not adjusts_logits(params):
        # Qwen's tokenizer class adds a token of its own to those in the file.
        real = logits[len(prompt) - 1 :, : len(subject.llm.get_tokenizer())]
        chosen = real[np.arange(len(real)), sample.token_ids]
        np.testing.assert_allclose(chosen, real.max(axis=1), atol=tolerance_of(subject))


def check_beam(subject, reference, prompt, adapter, beam):
    prompt = prompt.token_ids
    output = beam.tokens[len(prompt) :]
    assert len(output) == min(BEAMS.max_tokens, room_after(subject, prompt, SamplingParams()))
    logits, _ = reference_pass(
        subject, reference, prompt, beam.tokens[:-1], adapter, SamplingParams()
    )
    expected = log_softmax(logits[len(prompt) - 1 :], 1)[np.arange(len(output)), output]
    found = [entries[token].logprob for entries, token in zip(beam.logprobs, output, strict=True)]
    np.testing.assert_allclose(found, expected, atol=tolerance_of(subject))


def reference_pass(subject, reference, prompt, tokens, adapter, asked):
    """Returns the logits, and the layers' outputs. A sequence that grows past RoPE's original
    length takes a pass for each side."""
    spec = subject.layout.spec
    reference.edit(subject.llm._adapters.get(adapter), asked.steering)
    context_length = asked.context_length(len(prompt))
    if has_cache_method(subject):
        full_layers = [layer for layer, cache in enumerate(spec.caches) if not cache.window]
        reference.methods = Methods(subject.config, full_layers, len(prompt), context_length)
    crosses = spec.extends_rope(len(tokens)) > spec.extends_rope(len(prompt))
    first_masks = last_masks = None
    if subject.is_sparse(context_length):
        params = models.greedy(len(tokens) - len(prompt) + 1 if crosses else 1)
        params.steering, params.context_tokens = asked.steering, asked.context_tokens
        with subject.traced() as trace:
            subject.llm.generate(Prompt(prompt), params, use_tqdm=False, lora_request=adapter)
        first_masks, last_masks = trace.masks(first_pass=True), trace.masks()
    logits = np.array(reference(tokens, last_masks).logits)
    states = np.stack(reference.layer_outputs)[:, : len(tokens)]
    if crosses:
        short = spec.original_rope_length
        logits[:short] = reference(tokens[:short], first_masks).logits
        states[:, :short] = np.stack(reference.layer_outputs)[:, :short]
    return logits, states
