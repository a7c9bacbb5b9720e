"""Speculation gives the plain engine's tokens, with drafts that really are accepted."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from jaxinfer import SamplingParams
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import EngineConfig
from jaxinfer.runner.model_step import ExtraOutputs
from jaxinfer.speculation.mlp import speculate
from jaxinfer.speculation.mlp_checkpoint import load_speculator, speculator_spec
from jaxinfer.speculation.mlp_proposer import MlpProposer
from jaxinfer.speculation.ngram import NgramProposer
from tests.support import models, speculator, tokenizers
from tests.support.gpus import needs_kernels
from tests.support.models import greedy, random_prompt, samples
from tests.support.tiers import ci_runs

NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
FEW = dict.fromkeys([20, 21, 22], 30.0)  # of three tokens, even a blind guess is often right
PROMPTS = [random_prompt(30), random_prompt(5), random_prompt(9)]
PARAMS = [
    greedy(24, logit_bias=FEW, frequency_penalty=0.3, prompt_logprobs=1),
    greedy(20, temperature=1.5, seed=1, top_k=50, top_p=0.95, logit_bias=FEW, presence_penalty=1),
    greedy(20, temperature=0.8, seed=2, n=2, logit_bias=FEW, min_tokens=7, stop_token_ids=[20]),
]


@pytest.fixture(scope="module")
def proposers(tmp_path_factory):
    folder, draft = tmp_path_factory.mktemp("proposers"), models.random_model()
    for parameter in draft.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    tensors = speculator.random_tensors(models.VOCAB, 48, 16, 3, tied=False)
    for stage in range(3):
        tensors[f"head.{stage}.weight"][:] *= np.isin(np.arange(models.VOCAB), list(FEW))[:, None]
    return {
        "ngram": NGRAM,
        "draft": {"model": models.save(draft, folder / "draft")},
        "mlp": {"model": speculator.save(folder / "mlp", tensors)},
    }


def assert_changes_nothing(plain, fast, prompts=PROMPTS, params=PARAMS, tolerance=1e-4):
    before = fast.stats()
    expected, found = plain.generate(prompts, params), fast.generate(prompts, params)
    assert samples(found) == samples(expected)
    for ours, theirs in zip(found, expected, strict=True):
        for output, other in zip(ours.outputs, theirs.outputs, strict=True):
            assert (output.text, output.finish_reason) == (other.text, other.finish_reason)
            for position, token in enumerate(output.token_ids):
                difference = (
                    output.logprobs[position][token].logprob
                    - other.logprobs[position][token].logprob
                )
                assert abs(difference) <= tolerance
    after = fast.stats()
    assert after.pages_in_use == 0
    assert after.drafted_tokens > before.drafted_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    return accepted / (after.drafted_tokens - before.drafted_tokens)


@pytest.mark.parametrize("method", ["ngram", "draft", "mlp"])
def test_greedy_and_seeded_tokens_with_penalties_across_buckets(
    tiny_llm, make_llm, proposers, method
):
    fast = make_llm(speculative_config=proposers[method])
    for _ in ("computed", "from the prefix cache"):
        assert 0 < assert_changes_nothing(tiny_llm, fast) < 1


@pytest.mark.slow
def test_a_draft_that_is_the_target_is_always_right(tiny_llm, make_llm, tiny_folder):
    """So it has the target's noise, penalties and keys, even after preemption."""
    fast = make_llm(speculative_config={"model": tiny_folder}, kv_cache_memory_bytes=64 << 10)
    params = greedy(30, temperature=1, seed=5, repetition_penalty=1.3, frequency_penalty=0.5)
    assert_changes_nothing(tiny_llm, fast, PROMPTS * 2, params)
    stats = fast.stats()
    assert stats.preemptions
    assert stats.drafted_tokens == stats.accepted_tokens
    # Here each draft changes the penalties of the next position.
    repeating = greedy(30, logit_bias=FEW | {23: 30.0}, frequency_penalty=2)
    assert assert_changes_nothing(tiny_llm, fast, PROMPTS[1], repeating) == 1


def test_a_draft_model_computes_the_cached_pages_that_it_never_wrote(make_llm, tiny_folder):
    fast = make_llm(speculative_config={"model": tiny_folder, "disable_by_batch_size": 2})
    # A batch of two gets no drafts, so only the target computes these outputs.
    first, _ = fast.generate([random_prompt(6), random_prompt(7)], greedy(50))
    second_turn = first.prompt_token_ids + first.outputs[0].token_ids + [9, 10]
    draft = fast._engine.runners[0].proposer._runner
    for draft_prefills in (True, False):
        before, chunks = fast.stats(), []
        draft.observer = SimpleNamespace(
            extra_outputs=ExtraOutputs(),
            on_step=lambda inputs, _, seen=chunks: seen.append(inputs.query_starts[-1]),
        )
        (result,) = fast.generate(second_turn, greedy(30))
        stats = fast.stats()
        assert result.num_cached_tokens >= 52
        assert stats.drafted_tokens == stats.accepted_tokens > before.accepted_tokens
        assert (max(chunks) > 8) == draft_prefills


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft", "mlp"])
def test_across_a_window_edge_and_up_to_the_context_limit(make_llm, proposers, tmp_path, method):
    folder = models.save(models.random_model("mistral", sliding_window=10), tmp_path)
    settings = {"max_model_len": 48, "max_num_seqs": 1}
    plain = make_llm(folder, **settings)
    fast = make_llm(folder, speculative_config=proposers[method], **settings)
    assert assert_changes_nothing(plain, fast, PROMPTS[:2], greedy(None, logit_bias=FEW))


@pytest.mark.slow
@pytest.mark.parametrize("method", ci_runs(["ngram"], ["ngram", "draft", "mlp"]))
@pytest.mark.optimized
def test_across_8192_tokens(make_llm, proposers, tiny_folder, method):
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 1024, "block_size": 16}
    settings["hf_overrides"] = {"max_position_embeddings": 8400}
    plain, fast = make_llm(**settings), make_llm(speculative_config=proposers[method], **settings)
    params = [greedy(40, temperature=t, seed=3, logit_bias=FEW) for t in (0, 0.8)]
    assert assert_changes_nothing(plain, fast, [random_prompt(8184)] * 2, params)


SPARSE = {"vertical": 8, "slash": 1, "min_tokens": 1, "segment": 128}
FEATURES = {
    "deterministic": ("draft", {"deterministic": True}),
    "quantized": ("draft", {"quantization": "int8"}),
    "sparse": ("draft", {"sparse_attention": SPARSE, "max_num_batched_tokens": 128}),
    "draft on both devices": ("draft", {"tensor_parallel_size": 2}),
    "draft on one of two": ("draft", {"tensor_parallel_size": 2}),
    "speculator on both devices": ("mlp", {"tensor_parallel_size": 2}),
    "speculator on one of two": ("mlp", {"tensor_parallel_size": 2}),
    "replicas": ("ngram", {"data_parallel_size": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "feature",
    ci_runs(["speculator on one of two"], FEATURES),
)
def test_with_other_features(make_llm, proposers, feature):
    method, settings = FEATURES[feature]
    config = proposers[method] | ({"draft_tensor_parallel_size": 1} if "one of" in feature else {})
    settings = settings | {"max_num_seqs": 2}
    plain, fast = make_llm(**settings), make_llm(speculative_config=config, **settings)
    assert assert_changes_nothing(plain, fast, tolerance=1e-4 * (feature != "deterministic"))


@needs_kernels
@pytest.mark.slow
def test_drafts_go_through_the_decode_kernel(make_llm, tmp_path):
    model = models.random_model(head_dim=64, num_hidden_layers=1)
    settings = {"attention_backend": "pallas", "dtype": "float16", "block_size": 16}
    llm = make_llm(models.save(model, tmp_path), speculative_config=NGRAM, **settings)
    (result,) = llm.generate(random_prompt(10), greedy(14, logit_bias={20: 50}))
    models.assert_matches(model, result, 0.05, is_greedy=False)
    assert llm.stats().accepted_tokens > 4


def test_poor_drafts_and_large_batches_make_it_back_off(tiny_llm, make_llm, monkeypatch):
    fast = make_llm(speculative_config=NGRAM | {"disable_by_batch_size": 2})
    monkeypatch.setattr(NgramProposer, "_look_up", lambda self, text, count: [9] * count)
    assert assert_changes_nothing(tiny_llm, fast, PROMPTS[1], greedy(100, logit_bias=FEW)) == 0
    drafted = fast.stats().drafted_tokens
    assert drafted <= 8 * 4
    fast.generate([PROMPTS[1]] * 2, greedy(20))
    assert fast.stats().drafted_tokens == drafted


def test_rejected_drafts_never_reach_the_prefix_cache(tiny_model, make_llm, monkeypatch):
    fast = make_llm(speculative_config=NGRAM)
    monkeypatch.setattr(NgramProposer, "_look_up", lambda self, text, count: [9] * count)
    (first,) = fast.generate(random_prompt(6), greedy(3))
    for following in ([9] * 6, first.outputs[0].token_ids[1:] + [9] * 4):
        prompt = first.prompt_token_ids + first.outputs[0].token_ids[:1] + following
        models.assert_matches(tiny_model, fast.generate(prompt, greedy(1))[0])


def test_a_draft_that_overflows_the_target_fails_no_request(make_llm, tmp_path, monkeypatch):
    model = models.random_model()
    model.model.embed_tokens.weight.data[9] = torch.nan
    fast = make_llm(models.save(model, tmp_path), speculative_config=NGRAM)
    monkeypatch.setattr(NgramProposer, "_look_up", lambda self, text, count: [9] * count)
    models.assert_matches(model, fast.generate([20, 21, 22], greedy())[0])


def test_stops_and_max_tokens_apply_inside_an_accepted_run(make_llm, tmp_path):
    x, y, a, b, c = range(20, 25)
    script = [x, y, a, tokenizers.EOS, b, c]
    fast = make_llm(models.save(models.scripted_model(script), tmp_path), speculative_config=NGRAM)

    def generate(**params):
        """The prefill gives y, and one step then accepts a, the stop, b and c."""
        before = fast.stats().accepted_tokens
        (output,) = fast.generate([*script, x], SamplingParams(temperature=0, **params))[0].outputs
        assert fast.stats().accepted_tokens > before
        return output.token_ids, output.finish_reason

    assert generate(max_tokens=4) == generate(max_tokens=3) == ([y, a, tokenizers.EOS], "stop")
    assert generate(max_tokens=4, ignore_eos=True) == ([y, a, tokenizers.EOS, b], "length")
    params = SamplingParams(temperature=0, ignore_eos=True, stop_token_ids=[b])
    deltas = [delta.outputs[0].token_ids for delta in fast.stream([*script, x], params)]
    assert deltas == [[y], [a, tokenizers.EOS, b]]


@pytest.mark.parametrize("tied", [False, True])
def test_speculators_logits_are_numpys(tiny_folder, tmp_path, tied):
    tensors = speculator.random_tensors(models.VOCAB, 48, 24, 4, tied)
    options = {"tie_weights": tied, "scale_input": tied, "prefix": "speculator." * tied}
    files = ModelFiles(str(speculator.save(tmp_path / "mlp", tensors, **options)))
    spec, mesh = (
        speculator_spec(files.read_json("config.json")),
        jax.sharding.Mesh(jax.devices()[:1], ("model",)),
    )
    target = Checkpoint(EngineConfig(model=tiny_folder)).spec
    weights = load_speculator(files, spec, target, mesh, dummy=False)
    states, tokens = np.random.default_rng(1).normal(size=(2, 48)).astype("f4"), np.array([5, 77])
    _, found = jax.jit(speculate, static_argnums=(0, 1))(spec, 4, weights, states, tokens)
    expected = [speculator.logits(tensors, *row, tied) for row in zip(states, tokens, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_speculator_gets_the_state_that_chose_the_last_token(
    tiny_model, make_llm, proposers, monkeypatch
):
    fast, seen = make_llm(speculative_config=proposers["mlp"]), {}
    propose = MlpProposer.propose

    def spy(self, slots, positions, count):
        seen[positions[0]] = propose(self, slots, positions, count)[0]
        return [seen[positions[0]]]

    monkeypatch.setattr(MlpProposer, "propose", spy)
    (result,) = fast.generate(
        PROMPTS[1], greedy(60, temperature=9, seed=1, logit_bias={20: 90, 21: 90})
    )
    assert fast.stats().accepted_tokens
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    states = tiny_model.model(torch.tensor([tokens])).last_hidden_state[0].detach().numpy()
    tensors = load_file(proposers["mlp"]["model"] / "model.safetensors")
    for position, drafts in seen.items():
        logits = speculator.logits(tensors, states[position - 1], tokens[position], False)
        assert drafts == logits.argmax(axis=1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["draft", "mlp"])
def test_nothing_compiles_after_warmup(make_llm, proposers, method):
    fast = make_llm(speculative_config=proposers[method], max_num_seqs=2)
    fast.warmup()
    compilations = fast.stats().compilations
    fast.generate(PROMPTS, PARAMS)
    assert fast.stats().compilations == compilations


@pytest.mark.slow
def test_a_run_reports_its_acceptance_rate(jaxinfer, tiny_folder, tmp_path):
    engine = [f"engine.model={tiny_folder}", "engine.speculative_config.method=ngram"]
    engine += [f"engine.{name}={value}" for name, value in models.ENGINE.items()]
    engine += ["engine.deterministic=false"]
    sampling = ["sampling.max_tokens=12", "sampling.logit_bias={20: 99}", "output_dir=out"]
    assert jaxinfer("run", "quickstart", *engine, *sampling)[0] == 0
    speed = json.loads((tmp_path / "out" / "metrics.json").read_text())["speed"]
    assert speed["acceptance_rate"] == speed["accepted_tokens"] / speed["drafted_tokens"] > 0.5
    status, _, errors = jaxinfer("run", "out/manifest.json", "output_dir=out")
    assert status == 0, errors


def test_a_draft_with_another_vocabulary_is_refused(make_llm, copied_folder, tmp_path):
    wider = models.save(models.random_model(vocab_size=400), tmp_path / "wider")
    with pytest.raises(ValueError, match="a vocabulary of 400 tokens and the target one of 320"):
        make_llm(speculative_config={"model": wider})
    tokenizer = json.loads((copied_folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (copied_folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match=r"another vocabulary: its token \d+ is 'b'"):
        make_llm(speculative_config={"model": copied_folder})


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("ngram", {"method": None}, "name a `model`"),
        ("ngram", {"method": "eagle"}, "'eagle' is not known"),
        ("ngram", {"num_speculative_tokens": 0}, "greater than or equal to 1"),
        ("ngram", {"prompt_lookup_min": 5, "prompt_lookup_max": 2}, "5 exceeds"),
        ("draft", {"prompt_lookup_max": 2}, "does not apply to a draft model"),
        ("draft", {"draft_tensor_parallel_size": 2}, r"1 or tensor_parallel_size \(1\)"),
        ("mlp", {"num_speculative_tokens": 4}, "predicts 3"),
        ("mlp", {"method": "draft_model"}, "is for 'mlp_speculator'"),
    ],
)
def test_bad_settings_are_refused(make_llm, proposers, method, changes, message):
    with pytest.raises(ValueError, match=message):
        make_llm(speculative_config=proposers[method] | changes)


def test_a_draft_model_shares_the_budget_and_does_not_shorten_the_default_pool(make_llm, proposers):
    plain, fast = (
        make_llm(max_num_seqs=1, speculative_config=c) for c in (None, proposers["draft"])
    )
    assert fast.stats().pages_total == plain.stats().pages_total
    page = 2 * 2 * 2 * 4 * 16 * 4  # layers, heads, keys and values, tokens, head size, bytes
    fast = make_llm(speculative_config=proposers["draft"], kv_cache_memory_bytes=21 * page)
    assert fast.stats().pages_total == 10
