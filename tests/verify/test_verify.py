"""Sound set-ups pass, and each planted fault is named."""

import importlib.util
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.quantized import packing
from jaxinfer.checkpoint.rope import RopeSettings
from jaxinfer.cli.verify import read_arguments
from jaxinfer.config import EngineConfig
from jaxinfer.experiments.config_file import load_plan
from jaxinfer.runner import model_step, step_inputs
from jaxinfer.sampling import choice
from jaxinfer.scheduler.kv_cache import KVCache
from jaxinfer.verify import memory
from jaxinfer.verify.plain_reference import PlainReference
from tests.support import models, tokenizers
from tests.support.families import FAMILIES, LENGTH_DEPENDENT
from tests.support.runs import predictions
from tests.support.tiers import ci_runs

QUANTIZED = Path(__file__).parent.parent / "data" / "quantised"
SMALL = ["--max-num-seqs=4", "--max-num-batched-tokens=16", "--block-size=4", "--max-tokens=4"]
ONE_ROW = "--max-num-seqs=1"  # for steps that no other test compiles
SPARSE = "{pattern: a_shape, sinks: 1, local: 1, min_tokens: 200, segment: 128}"


@pytest.fixture
def verify(jaxinfer, tmp_path):
    """Returns the findings by their check's name, of which the last stands."""

    def run(model, *flags, status=0):
        if "--max-length" not in flags:
            flags += ("--max-length", 48)
        found, out, error = jaxinfer("verify", model, *SMALL, *flags, "--output-json", "out.json")
        assert found == status, out + error
        report = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
        assert report["ok"] == (status == 0)
        assert all(finding["check"] in out for finding in report["findings"])
        return {finding["check"]: finding for finding in report["findings"]}

    return run


@pytest.fixture
def retraced():
    """For faults that are planted in traced code."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def save(tmp_path, **config):
    return models.save(models.random_model(**config), tmp_path / "model")


@pytest.mark.parametrize("reference", ["transformers", "plain"])
@pytest.mark.parametrize("kind", LENGTH_DEPENDENT)
def test_a_rope_that_follows_the_length_passes_on_both_sides(verify, tmp_path, kind, reference):
    found = verify(save(tmp_path, **LENGTH_DEPENDENT[kind]), "--reference", reference)
    assert found["32 (original RoPE length)"]["status"] == "ok"


def test_a_sound_model_passes_at_each_edge_and_shows_its_set_up(verify, tiny_folder):
    found = verify(tiny_folder, "--prompt", "Hello\x1b[2J", "--hf-overrides", "{use_cache: true}")
    assert found["overrides"]["values"] == {"settings": ["hf_overrides"]}
    assert found["reference"]["values"] == {"name": "transformers"}
    for check in (
        "4 (page)",
        "16 (chunk)",
        "38 (longest)",
        "long prompts together",
        "a batch of 4",
        "every position",
        "prompt 1",
    ):
        assert check in found
    assert found["every position"]["values"]["positions"] == 47
    assert found["every position"]["values"]["largest_error"] < 1e-3
    assert found["16 (chunk)"]["values"]["positions"] == 22
    assert "Hello" in found["prompt"]["values"]["text"]
    assert found["ids"]["values"]["ids"].count(tokenizers.BOS) == 1
    assert found["vocabulary"]["values"]["padding"] == models.VOCAB - tokenizers.SIZE
    assert "feature" not in found


@pytest.mark.slow
def test_a_run_config_in_bf16_passes_without_torch(verify, tiny_folder, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: n != "torch" and find_spec(n))
    config = {
        "engine": {"model": str(tiny_folder)},
        "task": {"name": "generate", "prompts": ["Zap"]},
    }
    (tmp_path / "run.YAML").write_text(json.dumps(config))
    found = verify("run.YAML", "--dtype=bf16")
    assert "pip install 'jaxinfer[verify]'" in found["reference"]["detail"]
    assert "Zap" in found["prompt"]["values"]["text"]
    assert 1e-3 < found["every position"]["values"]["median_error"] < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ci_runs(["gemma 3", "mixtral", "ministral"], [*FAMILIES, "ministral"])
)
def test_every_family_passes_in_bf16(verify, tmp_path, family):
    folder = save(tmp_path, **FAMILIES.get(family, FAMILIES["mistral"]))
    if family == "ministral":
        models.edit_json(
            folder / "config.json", layer_types=["sliding_attention", "full_attention"]
        )
    found = verify(folder, "--dtype=bf16")
    assert found["reference"]["values"] == {"name": "transformers"}


@pytest.mark.parametrize("reference", ["transformers", "plain"])
@pytest.mark.slow
def test_sparse_prefill_is_checked_under_its_own_mask(verify, tmp_path, reference):
    folder = save(tmp_path, max_position_embeddings=512)
    flags = "--max-num-batched-tokens=128", "--max-length", 400, "--reference", reference
    found = verify(folder, "--sparse-attention", SPARSE, *flags)
    for check in ("390 (longest)", "every sparse position"):
        assert found[check]["values"]["density"] < 0.8
        assert found[check]["values"]["from_dense"] > 0.05


@pytest.mark.parametrize(
    "name", ["awq", "fp8-block", "gptq-experts", "gptq-4bit-act-order", "gptq-mixed"]
)
def test_the_plain_reference_dequantizes_as_the_formats_library_does(name):
    stored = np.load(QUANTIZED / name / "expected.npz")
    reference = PlainReference(Checkpoint(EngineConfig(model=QUANTIZED / name)))
    expected = reference(stored["tokens"].tolist(), None)
    np.testing.assert_allclose(jax.nn.log_softmax(expected.logits), stored["logprobs"], atol=1e-3)


@pytest.mark.slow
def test_fp8_passes_though_transformers_would_round_its_activations(verify):
    found = verify(QUANTIZED / "fp8-tensor", "--dtype=float32")
    assert found["reference"]["values"] == {"name": "transformers"}


@pytest.mark.slow
def test_a_dense_edge_just_short_of_sparse_lengths_passes(verify, tmp_path):
    flags = "--max-num-batched-tokens=256", "--max-length", 280
    sparse = SPARSE.replace("200", "260")
    verify(save(tmp_path, max_position_embeddings=512), "--sparse-attention", sparse, *flags)


def test_an_ignored_window(verify, tmp_path, monkeypatch, retraced):
    monkeypatch.setattr("pallas_kernels.paged_attention.xla.is_visible", lambda gap, _: gap >= 0)
    folder = save(tmp_path, model_type="mistral", sliding_window=27)
    found = verify(
        folder, ONE_ROW, "--no-enable-prefix-caching", "--max-num-batched-tokens=48", status=3
    )
    assert found["where"]["values"] == {"position": 27, "layer": 0}
    assert "the edge: window" in found["where"]["detail"]
    assert found["16 (bucket)"]["status"] == "ok"


def plant_in_inputs(monkeypatch, change):
    """`change(inputs, bucket)` edits a step's arrays on the host."""
    make_inputs = step_inputs.make_inputs

    def changed(batch, drafts, num_drafts, shape, updates):
        inputs = make_inputs(batch, drafts, num_drafts, shape, updates)
        change(inputs, shape.bucket)
        return inputs

    monkeypatch.setattr(step_inputs, "make_inputs", changed)


def plant_in_page_tables(monkeypatch, change):
    """`change(table, lengths, is_decode)` gives the page table that attention reads."""
    context = model_step.PagedContext

    def changed(page_table, **fields):
        table = change(page_table, fields["lengths"], fields["query_starts"] is None)
        return context(page_table=table, **fields)

    monkeypatch.setattr(model_step, "PagedContext", changed)


@pytest.mark.slow
def test_a_page_table_cut_short(verify, tiny_folder, monkeypatch):
    read = model_step.read_page_tables

    def cut_short(*arguments):
        return [table.at[:, 7:].set(table[:, 6:7]) for table in read(*arguments)]

    monkeypatch.setattr(model_step, "read_page_tables", cut_short)
    found = verify(tiny_folder, status=3)
    assert found["where"]["values"]["layer"] == 0
    assert 24 <= found["where"]["values"]["position"] <= 28
    assert "of the page table" in found["where"]["detail"]
    assert found["feature"]["values"] == {"features": []}
    assert (
        found["without chunking"]["detail"] == found["without prefix cache"]["detail"] == "differs"
    )


def test_a_fault_in_bf16_that_begins_at_the_last_edge(verify, tmp_path, monkeypatch):
    def first_page_lost_past_the_edge(table, lengths, is_decode):
        return jnp.where(lengths[:, None] > 38, table.at[:, :4].set(table[:, 4:8]), table)

    plant_in_page_tables(monkeypatch, first_page_lost_past_the_edge)
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {})
    found = verify(save(tmp_path, initializer_range=0.1), "--dtype=bf16", status=3)
    assert found["38 (longest)"]["values"]["first_bad_position"] in (37, 38, 39)
    assert found["38 (longest)"]["values"]["largest_error"] < 8 * 0.3  # no one position shows it
    assert found["16 (chunk)"]["status"] == "ok"


def test_a_wrong_rope_base(verify, tiny_folder, monkeypatch):
    frequencies = RopeSettings.frequencies
    monkeypatch.setattr(RopeSettings, "frequencies", lambda rope: frequencies(rope, 100))
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {})
    found = verify(tiny_folder, ONE_ROW, status=3)
    assert found["suspect"]["detail"].startswith("RoPE")
    assert found["where"]["values"] == {"position": 1, "layer": 0}


def test_a_wrong_zero_point(verify, monkeypatch):
    place = packing.QuantizedSource.place

    def off_by_one(source, *arguments):
        weight = place(source, *arguments)
        if "layers.1.mlp.down" not in source.experts[0][0].name:
            return weight
        (part,) = weight.parts
        matrices = jax.tree.unflatten(
            jax.tree.structure(part.matrices),
            [part.matrices.words, part.matrices.scales, part.matrices.zeros + 1],
        )
        return weight.replace(parts=(part.replace(matrices=matrices),))

    monkeypatch.setattr(packing.QuantizedSource, "place", off_by_one)
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {})
    found = verify(QUANTIZED / "awq", ONE_ROW, "--dtype=float32", status=3)
    assert found["where"]["values"] == {"position": 0, "layer": 1}
    assert "zero points" in found["suspect"]["detail"]


def test_a_nan_in_the_weights(verify, tmp_path, monkeypatch):
    model = models.random_model()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = jnp.nan
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {})
    found = verify(models.save(model, tmp_path / "model"), status=3)
    assert found["where"]["values"] == {"position": 0, "layer": 1}
    assert "NaN or inf in the reference too" in found["suspect"]["detail"]


def test_a_prefix_cache_that_serves_the_wrong_page(verify, tiny_folder, monkeypatch):
    admit = KVCache.admit

    def with_first_page_twice(cache, sequence):
        admitted = admit(cache, sequence)
        if admitted and len(pages := sequence.page_tables[0].pages) > 2:
            cache.pools[0].release(pages[2])
            cache.pools[0].share(pages[0])
            pages[2] = pages[0]
        return admitted

    monkeypatch.setattr(KVCache, "admit", with_first_page_twice)
    found = verify(tiny_folder, status=3)
    assert found["feature"]["values"] == {"features": ["prefix cache"]}
    assert found["where"]["values"]["layer"] == 0


def test_a_sampler_that_takes_the_wrong_token(verify, tiny_folder, monkeypatch):
    monkeypatch.setattr(choice, "greedy", lambda logits: jnp.int32(50))
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {})
    found = verify(tiny_folder, "--max-tokens=60", status=3)
    assert found["suspect"]["detail"].startswith("the sampler")
    assert found["prompt 1"]["detail"].endswith("it loops")  # and the model is not blamed


def test_a_fault_in_one_decode_bucket(verify, tiny_folder, monkeypatch):
    def wrong_token(inputs, bucket):
        if bucket.kind == "decode" and bucket.rows == 2:
            inputs.token_ids[1] = 50

    plant_in_inputs(monkeypatch, wrong_token)
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {})
    found = verify(tiny_folder, status=3)
    assert (found["a batch of 2"]["status"], found["a batch of 4"]["status"]) == ("FAILED", "ok")


@pytest.mark.slow
def test_with_experts_in_bf16_a_row_is_judged_after_it_leaves_its_twin(
    verify, tmp_path, monkeypatch
):
    def last_rows_token_wrong(inputs, bucket):
        if bucket.kind == "decode" and bucket.rows == 4 and inputs.lengths[3] > 30:
            inputs.token_ids[3] = 50

    def last_rows_page_wrong(table, lengths, is_decode):
        return table.at[7, 0].set(table[6, 0]) if is_decode and len(table) == 8 else table

    plant_in_inputs(monkeypatch, last_rows_token_wrong)
    plant_in_page_tables(monkeypatch, last_rows_page_wrong)
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {})
    flags = "--dtype=bf16", "--max-num-seqs=8", "--max-num-batched-tokens=64"
    found = verify(save(tmp_path, **FAMILIES["mixtral"]), *flags, status=3)
    assert (found["long prompts together"]["status"], found["a batch of 8"]["status"]) == (
        "FAILED",
        "FAILED",
    )


@pytest.mark.parametrize("replicas", [1, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_a_row_that_reads_its_neighbours_first_page(verify, tiny_folder, monkeypatch, replicas):
    def crossed(table, lengths, is_decode):
        if not is_decode or len(table) != 4:
            return table
        return jnp.where(lengths[:2].min() > 4, table.at[1, 0].set(table[0, 0]), table)

    plant_in_page_tables(monkeypatch, crossed)
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {"it": {"seed": "none"}})
    found = verify(tiny_folder, "-dp", replicas, status=3)
    assert found["long prompts together"]["status"] == "ok"
    assert found["a batch of 4" + " a replica" * (replicas > 1)]["status"] == "FAILED"
    assert "or batching" in found["where"]["detail"]
    assert found["without it"]["detail"].startswith("cannot run")
    assert found["feature"]["values"] == {"features": ["it"]}  # so it is not cleared


def test_a_runs_own_samples_are_checked(verify, jaxinfer, tiny_folder, tmp_path, monkeypatch):
    config = {
        "engine": {"model": str(tiny_folder), "seed": 5, **models.ENGINE},
        "sampling": {"n": 3, "max_tokens": 12, "ignore_eos": True},
        "task": {"name": "generate", "prompts": list("abcde")},
        "output_dir": "out",
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    assert jaxinfer("run", "run.yaml")[0] == 0
    flags = "run.yaml", "--max-tokens=12", "--samples=2"
    last_rows_last_sample = predictions(tmp_path / "out")[-1]["token_ids"]
    assert verify(*flags)["prompt 2"]["values"]["token_ids"] == last_rows_last_sample

    noise_key = choice.noise_key
    monkeypatch.setattr(choice, "noise_key", lambda high, low, _, at: noise_key(high, low, 0, at))
    assert "all 3 samples are the same" in verify(*flags, status=3)["prompt 2"]["detail"]


def test_a_fork_whose_last_page_is_not_copied(verify, tiny_folder, tmp_path, monkeypatch):
    take_page_copies = KVCache.take_page_copies
    dropped = []

    def drop_page_copies(cache, sequence):
        dropped.extend(take_page_copies(cache, sequence))
        return []

    monkeypatch.setattr(KVCache, "take_page_copies", drop_page_copies)
    monkeypatch.setattr("jaxinfer.verify.features.in_use", lambda *_: {})
    config = {
        "engine": {"model": str(tiny_folder), "seed": 5},
        "sampling": {"n": 3, "ignore_eos": True},
        "task": {"name": "generate", "prompts": ["abcde"], "chat": False},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    found = verify("run.yaml", status=3)
    assert len(dropped) == 2
    assert found["every position"]["status"] == "ok"
    assert "no layer's output differs when it runs alone" in found["where"]["detail"]


def test_flags_change_only_their_part_of_a_run(tmp_path):
    task = {"name": "generate", "input": "a.csv", "prompt_template": "{q}", "answer_prefix": "A:"}
    config = {"engine": {"model": "a/b"}, "sampling": {"top_k": 3}, "task": task | {"chat": False}}
    (path := tmp_path / "run.yaml").write_text(json.dumps(config))
    for flags, template in ((["--input", "b.csv"], "{q}"), (["--prompt", "b"], None)):
        *_, run = read_arguments([str(path), *flags])
        assert (run.task.prompt_template, run.task.answer_prefix) == (template, "A:")
        assert (run.task.uses_chat, run.sampling.top_k) == (False, 3)
    original = load_plan("passkey").points[0].config
    *_, run = read_arguments(["passkey", "--no-chat"])
    assert (run.task.uses_chat, original.task.uses_chat) == (False, True)
    assert (run.task.lengths, run.sampling) == (original.task.lengths, original.sampling)


def test_a_text_to_score_is_checked_at_each_position_and_has_no_answer(verify, tiny_folder):
    Path("book.txt").write_text("Words and more words. " * 9)
    task = {"name": "perplexity", "input": "book.txt", "length": 30, "samples": 1}
    Path("run.yaml").write_text(json.dumps({"engine": {"model": str(tiny_folder)}, "task": task}))
    found = verify("run.yaml", "--no-chat", "--max-tokens=1")["prompt 1"]
    assert (found["section"], found["values"]["positions"]) == ("numbers", 30)


def test_what_the_hosts_memory_cannot_hold_is_left_out(verify, jaxinfer, tiny_folder, monkeypatch):
    monkeypatch.setattr(memory, "MIN_LENGTH", 16)
    monkeypatch.setattr(memory, "host_memory", lambda: 900_000)
    found = verify(tiny_folder, "--max-length", 128, "--no-chat", "--prompt", "a" * 100, "b")
    assert found["prompt 1"]["status"] == "warning"
    assert "not checked; the host's memory" in found["prompt 1"]["detail"]
    checked = found["every position"]["values"]["positions"] + 1
    assert 16 < checked < 100
    assert "the host's memory" in found[f"over {checked} tokens"]["detail"]
    assert found["prompt 2"]["section"] == "answers"

    monkeypatch.setattr(memory, "host_memory", lambda: 1000)
    status, _, error = jaxinfer("verify", tiny_folder)
    assert (status, error.count("\n")) == (1, 1)
    assert "the numbers cannot be checked" in error


@pytest.mark.slow
def test_only_the_batches_that_the_pool_holds_are_claimed(verify, tiny_folder, monkeypatch):
    decoded = set()

    def count(inputs, bucket):
        if bucket.kind == "decode":
            decoded.add(bucket.rows)

    plant_in_inputs(monkeypatch, count)
    found = verify(tiny_folder, "--block-size=16", "--kv-cache-memory-bytes=16k")
    assert [check for check in found if "batch" in check] == [
        "a batch of 1",
        "a batch of 2",
        "batches over 2",
    ]
    assert decoded == {1, 2}


def test_a_missing_stop_id_and_a_loop(verify, tmp_path):
    first = 100
    second = 101
    turn_end = tokenizers.END_OF_TURN
    ids = tokenizers.byte_level().encode("ab", add_special_tokens=False)
    scripts = [ids[0], tokenizers.SPECIAL_A, 102, tokenizers.EOS], [ids[1], first, second, first]
    folder = models.save(models.scripted_model(*scripts), tmp_path / "model")
    found = verify(folder, "--no-chat", "--prompt", "a", "b", "--max-tokens=60")
    assert f"stop_token_ids=[{tokenizers.SPECIAL_A}]" in found["prompt 1"]["detail"]
    assert "the model or the prompt is the cause" in found["prompt 2"]["detail"]
    assert found["stop id"]["values"] == {"id": turn_end, "sources": ["the chat template"]}
    assert "the checkpoint does not list it" in found["stop id"]["detail"]


def test_a_stop_id_that_the_engine_drops(verify, tiny_folder, monkeypatch):
    monkeypatch.setattr(
        "jaxinfer.engine.input_processor.InputProcessor.eos_ids",
        lambda *_: frozenset({tokenizers.EOS}),
    )
    assert "does not stop the engine" in verify(tiny_folder, status=3)["stop id"]["detail"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt", "a", "--input", "b"], "not both"),
        (["--input", "missing.jsonl"], "missing.jsonl"),
        (["--input", "empty.jsonl"], "empty.jsonl has no prompts"),
        (["--input", "mine.txt", "--output-json", "mine.txt"], "is no report of verify"),
        (["--reference", "torch"], "choose from auto, transformers, plain"),
        (["--load-format", "dummy", "--reference", "transformers"], "the weights are random"),
        (["--prompt", "a" * 200], "max_model_len is 128"),
    ],
)
def test_mistakes_get_one_line(jaxinfer, tiny_folder, flags, cause):
    Path("empty.jsonl").touch()
    Path("mine.txt").write_text("Hello")
    status, _, error = jaxinfer("verify", tiny_folder, *flags)
    assert (status, error.count("\n")) == (1, 1)
    assert cause in error
