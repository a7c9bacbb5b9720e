"""Hidden states, steering and `layer_hook`, against forward hooks in transformers."""

from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxinfer import SamplingParams
from jaxinfer.outputs import finished_samples
from jaxinfer.runner.extras import step_extras
from tests.support.models import assert_matches, greedy, random_prompt

HIDDEN = 48
VECTORS = np.random.default_rng(0).standard_normal((8, HIDDEN), np.float32)


@contextmanager
def hooked(model, edit=lambda layer, output: output):
    """Yields each layer's last output, as `edit` has left it."""
    outputs = {}

    def hook_of(layer):
        def hook(module, inputs, output):
            outputs[layer] = edit(layer, output[0])
            return outputs[layer][None]

        return hook

    layers = enumerate(model.model.layers)
    handles = [module.register_forward_hook(hook_of(layer)) for layer, module in layers]
    yield outputs
    for handle in handles:
        handle.remove()


def steered_by(params):
    def edit(layer, output):
        for own in params.steering:
            if own.layer % 2 == layer:
                output = output + own.scale * torch.tensor(own.vector)
        return output

    return edit


def assert_states_match(model, params, result, edit=None):
    length = len(result.prompt_token_ids)
    pool = {None: lambda x: x, "last": lambda x: x[-1], "mean": lambda x: x.mean(0)}[
        params.hidden_states_pooling
    ]
    with hooked(model, edit or steered_by(params)) as expected:
        assert_matches(model, result, is_greedy=not params.temperature)
        for sample in result.outputs:
            with torch.no_grad():
                model(torch.tensor([result.prompt_token_ids + sample.token_ids[:-1]]))
            if not params.hidden_states:
                assert sample.hidden_states is result.prompt_hidden_states is None
                continue
            assert list(sample.hidden_states) == list(result.prompt_hidden_states)
            assert list(sample.hidden_states) == params.hidden_states
            for layer in params.hidden_states:
                rows = expected[layer % 2].numpy()
                for found, wanted in [
                    (result.prompt_hidden_states[layer], pool(rows[:length])),
                    (sample.hidden_states[layer], pool(rows[length - 1 :])),
                ]:
                    np.testing.assert_allclose(found, wanted, atol=3e-4, rtol=1e-4, strict=True)


def mixed_requests():
    def steer(*layers):
        return [{"layer": n, "vector": VECTORS[i], "scale": i - 0.5} for i, n in enumerate(layers)]

    return [
        greedy(9),
        greedy(9, hidden_states=[0, 1]),
        greedy(9, hidden_states=[-1], n=3, temperature=1, seed=1),
        greedy(9, steering=steer(0)),
        greedy(9, steering=steer(1)),
        greedy(9, steering=steer(0, -1, 0), hidden_states=[1, 0], prompt_logprobs=1),
        greedy(9, hidden_states=[1], hidden_states_pooling="last"),
        greedy(9, hidden_states=[0, 1], hidden_states_pooling="mean", steering=steer(0)),
    ]


@pytest.mark.quick
def test_states_and_steering_match_in_one_batch_and_after_a_prefix_hit(tiny_llm, tiny_model):
    requests = mixed_requests()
    for _ in range(2):
        results = tiny_llm.generate([random_prompt(22)] * len(requests), requests)
        for params, result in zip(requests, results, strict=True):
            assert_states_match(tiny_model, params, result)
    # Only those that need nothing of the earlier tokens can skip them.
    assert [result.num_cached_tokens for result in results] == [20, 0, 0, 20, 20, 0, 20, 0]


def test_states_match_through_preemption_drafts_and_a_small_buffer(
    make_llm, tiny_model, monkeypatch
):
    monkeypatch.setattr(step_extras, "HIDDEN_STATE_BYTES", 0)
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 1}
    llm = make_llm(kv_cache_memory_bytes=32_000, max_model_len=48, speculative_config=drafts)
    assert llm._engine.layout.extras_limits.hidden_states == 16
    requests = mixed_requests()
    for params in requests:
        params.max_tokens = 20
        params.frequency_penalty = 0
    prompts = [{"prompt_token_ids": [9, 10, 11] * (3 + n)} for n in range(len(requests))]
    for params, result in zip(requests, llm.generate(prompts, requests), strict=True):
        assert_states_match(tiny_model, params, result)
    stats = llm.stats()
    assert stats.preemptions and stats.accepted_tokens


def test_a_stream_gives_each_row_once_and_a_pooled_state_at_the_end(tiny_llm):
    requests = [greedy(5, hidden_states=[1], hidden_states_pooling=how) for how in (None, "mean")]
    whole = tiny_llm.generate([random_prompt(6)] * 2, requests)
    deltas = list(tiny_llm.stream([random_prompt(6)] * 2, requests))
    pieces = [delta.outputs[0].hidden_states for delta in deltas if delta.request_id == "1"]
    assert pieces[:-1] == [None] * 4
    for delta, sample in finished_samples(deltas):
        expected = whole[int(delta.request_id)].outputs[0].hidden_states[1]
        np.testing.assert_allclose(sample.hidden_states[1], expected, atol=1e-5, strict=True)


def test_other_layers_and_more_vectors_than_fit_compile_nothing(tiny_llm, tiny_model):
    def run(layer, scale):
        steering = [
            [{"layer": n, "vector": vector, "scale": scale * (1 + n)} for n in (layer, 1)]
            for vector in VECTORS[:5]
        ]
        requests = [greedy(3, steering=own, hidden_states=[layer]) for own in steering]
        results = tiny_llm.generate([random_prompt(3)] * len(requests), requests)
        for params, result in zip(requests, results, strict=True):
            assert_states_match(tiny_model, params, result)
        return tiny_llm.stats().compilations

    assert run(0, 1) == run(-2, 2)


def ablate(layer, hidden, tokens):
    if layer != 0:
        return hidden
    direction = VECTORS[0] / np.linalg.norm(VECTORS[0])
    ablated = hidden - (hidden @ direction)[:, None] * direction
    return jnp.where(tokens.positions[:, None] >= 3, ablated, hidden)


def test_a_layer_hook_comes_before_steering_and_states(make_llm, tiny_model):
    llm = make_llm(layer_hook=ablate)
    requests = [
        greedy(4),
        greedy(4, hidden_states=[0], steering={"layer": 0, "vector": VECTORS[1]}),
    ]
    for params, result in zip(
        requests, llm.generate([random_prompt(19)] * 2, requests), strict=True
    ):

        def edit(layer, output, params=params):
            if layer == 0:
                direction = torch.nn.functional.normalize(torch.tensor(VECTORS[0]), dim=0)
                output = output.clone()
                output[3:] -= torch.outer(output[3:] @ direction, direction)
            return steered_by(params)(layer, output)

        assert_states_match(tiny_model, params, result, edit)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda layer, hidden: hidden, r"layer_hook\(layer, hidden, tokens\) failed on layer 0"),
        (lambda layer, hidden, tokens: None if layer else hidden, "layer 1.*returned None"),
        (lambda layer, hidden, tokens: hidden[0], r"returned the shape \[48\]"),
        (lambda layer, hidden, tokens: np.asarray(hidden), "TracerArrayConversionError"),
    ],
)
def test_a_faulty_hook_is_refused_at_start_up(make_llm, hook, message):
    with pytest.raises(ValueError, match=message):
        make_llm(layer_hook=hook)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_states": [2]}, "no layer 2; the model's are 0 to 1"),
        ({"steering": [{"layer": -3, "vector": VECTORS[0]}]}, "no layer -3"),
        ({"steering": [{"layer": 0, "vector": [1.0]}]}, "has 1 values.*hidden size is 48"),
        ({"steering": [{"layer": 0, "vector": VECTORS}]}, "one axis"),
        ({"steering": [{"layer": 0, "vector": [np.nan] * 48}]}, "finite"),
        ({"steering": [{"layer": 0, "vector": [1e30] * 48, "scale": 1e30}]}, "too large"),
        ({"hidden_states_pooling": "mean"}, "needs hidden_states"),
    ],
)
def test_bad_requests_are_refused(tiny_llm, settings, message):
    with pytest.raises(ValueError, match=message):
        tiny_llm.generate("a", SamplingParams(**settings))
