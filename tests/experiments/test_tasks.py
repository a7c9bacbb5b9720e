"""Each task's prompts, solved by reading them as a model would have to."""

import json
import math
import re
from collections import Counter

import pytest
from transformers import AutoConfig, AutoTokenizer

from jaxinfer.config import EngineConfig
from jaxinfer.engine.weightless import WeightlessModel
from jaxinfer.experiments.tasks import infinitebench, make_task, ruler
from jaxinfer.tasks import Encoder
from tests.support import models, tokenizers
from tests.support.runs import predictions, read_json

LENGTHS = [1300, 4099]


def encoder_of(tokenizer, folder, max_length=8192, chat=True):
    """The engine's tokenizing, without its weights."""
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model("llama", max_position_embeddings=max_length).save_pretrained(folder)
    return Encoder(WeightlessModel(EngineConfig(model=folder)), chat)


@pytest.fixture(
    scope="module", params=["bytes", "pieces", pytest.param("smol", marks=pytest.mark.real_model)]
)
def encoder(request, tmp_path_factory):
    make = {
        "bytes": tokenizers.byte_level,
        "pieces": lambda: tokenizers.sentencepiece(tokenizers.TEMPLATE),
        "smol": lambda: AutoTokenizer.from_pretrained(models.SMOL),
    }
    return encoder_of(make[request.param](), tmp_path_factory.mktemp("tokenizer"))


def encoded(encoder, run_seed=0, **settings):
    task = make_task(settings)
    return task, [task.encode(row, encoder, run_seed) for row in task.rows(encoder)]


def solve(name, text):
    if name in ("passkey", "number_string"):
        return list({*re.findall(r"is (\d{5,})\.", text)})
    if name == "kv_retrieval":
        pairs = json.loads(text[text.index("{") : text.rindex("}") + 1])
        return [pairs[re.search('the key "(.*?)"', text)[1]]]
    if name == "vt":
        holders = [re.search(r"hold the value (\d+)", text)[1]]
        for new, old in re.findall(r"LET (\w+) = (\w+)", text):
            holders += [new] * (old in holders)
        return holders[1:]
    if name in ("cwe", "fwe"):
        pattern, top = (r"\d\. ([a-z]{6})\b", 10) if name == "cwe" else (r"\b[a-z]{6}\b", 3)
        ranked = Counter(re.findall(pattern, text.split("Now the list")[-1])).most_common()
        assert ranked[top - 1][1] > ranked[top][1]
        return [word for word, _ in ranked[:top]]
    question = text[text.index("According to the text") :]
    needles = re.findall(r"A secret \w+ for (\S+) is ([\w-]+)\.", text)
    return [value for key, value in needles if re.search(rf"\b{key}\b", question)]


@pytest.mark.parametrize("name", ["passkey", "number_string", "kv_retrieval", *ruler.SUBSETS])
def test_prompts_have_exact_lengths_and_hold_their_answers(encoder, name, tmp_path):
    settings = {"name": name, "lengths": LENGTHS, "samples": 3, "depths": [0, 0.5, 1]}
    if name in ruler.SUBSETS:
        essays = " ".join(f"Essay sentence {'of some length ' * (n % 7)}ends." for n in range(40))
        (tmp_path / "essays.txt").write_text(essays)
        settings |= {"name": "ruler", "subset": name, "haystack": str(tmp_path / "essays.txt")}
    if name == "cwe":
        settings["lengths"] = [1300, 4000, 8000]  # from 4096 on, its common words take more room
    task, rows = encoded(encoder, **settings)
    assert [len(prompt.token_ids) for _, prompt in rows] == sorted(3 * settings["lengths"])
    assert len({tuple(row.ground_truth) for row, _ in rows}) == len(rows)
    for row, prompt in rows:
        text = encoder.tokenizer.decode(prompt.token_ids)
        answers = solve(name, text)
        assert sorted(answers) == sorted(row.ground_truth)
        assert task.score(row, ", ".join(answers)) == 1
        assert task.score(row, "I do not know.") == 0
        assert len(encoder.text(" " + ", ".join(answers))) < row.max_tokens
        if "depth" in row.labels and row.labels["length"] > 4000:
            assert text.index(answers[0]) / len(text) == pytest.approx(
                row.labels["depth"], abs=0.12
            )


def test_padding_stays_out_of_a_context_that_opens_the_prompt(encoder, monkeypatch):
    monkeypatch.setattr(encoder, "is_chat", False)
    settings = {"lengths": [700, 701], "samples": 1, "depths": 0, "prompt_template": "{context}"}
    for row, prompt in encoded(encoder, name="passkey", **settings)[1]:
        assert f"The pass key is {row.ground_truth[0]}." in encoder.tokenizer.decode(
            prompt.token_ids
        )
        assert encoder.tokenizer.bos_token_id not in prompt.token_ids[1:]


def test_the_seed_alone_decides_a_row(encoder):
    def tokens(**settings):
        rows = encoded(encoder, name="passkey", **{"lengths": 700, "samples": 2} | settings)[1]
        return {row.id: prompt.token_ids for row, prompt in rows}

    assert tokens().items() <= tokens(lengths=[900, 700], samples=3).items()
    assert tokens(run_seed=1) == tokens(seed=1, run_seed=2) != tokens()


@pytest.mark.parametrize(("length", "message"), [(20, "at least"), ("8k", "lengths up to 8168")])
def test_impossible_lengths_are_refused(encoder, length, message):
    with pytest.raises(ValueError, match=message):
        encoded(encoder, name="passkey", lengths=length)


OPTIONS = ["red_fox", "Blue", "green", "A grey one"]
# The record, and answers with their scores.
INFINITEBENCH = {
    "passkey": ({"answer": ["00123"]}, {"It is 00123. 5": 1, "123": 0, "1 00123": 0}),
    "number_string": ({"answer": 1122}, {"1122.": 1, "11223": 0}),
    "kv_retrieval": ({"answer": ["a-1"]}, {'It is: "a-1".': 1, "a-12": 0}),
    "math_find": ({"answer": ["88"]}, {"It is 88, not 3": 1, "88.0": 1, "88.5": 0, "9" * 5000: 0}),
    "math_calc": ({"answer": [[4, -2, 7, 9]]}, {"[4, -2, 8, 9]": 0.5, "4, 2": 0.25, "": 0}),
    "code_run": ({"answer": "-7", "input": "Run func_12(-3)."}, {"3 - 10 is `-7`.": 1, "-7 or": 0}),
    "code_debug": (
        {"answer": ["red_fox"], "options": OPTIONS},
        {"A. red_fox": 1, "B is fine. The answer is: `red_fox`": 1, "It is: All": 0, "B.": 0},
    ),
    "longbook_choice_eng": (
        {"answer": "Blue", "options": OPTIONS},
        {"B": 1, "Blue": 1, "Answer: B": 1, "I pick (B).": 1, "But C": 0, "A grey one": 0},
    ),
    "longbook_qa_eng": ({"answer": ["x", "The Old Mill"]}, {"an old, red mill": 0.8, "": 0}),
    "longbook_qa_chn": ({"answer": ["红楼梦"]}, {"《红 楼》。": 0.8}),
    "longbook_sum_eng": ({"answer": ["one two three four"]}, {"one five three six": 0.5}),
    "longdialogue_qa_eng": (
        {"answer": ["ACE", "Sam Ray"]},
        {"It's Ace.": 1, "sam ray": 1, "Sam": 0},
    ),
}


@pytest.mark.parametrize("subset", infinitebench.SUBSETS)
def test_infinitebench_subsets(subset, tmp_path, monkeypatch):
    fields, scores = INFINITEBENCH[subset]
    record = {"id": 4, "context": "A {context} here.", "input": "What?", "options": []} | fields
    (tmp_path / f"{subset}.jsonl").write_text(json.dumps(record))

    def download(dataset, name, repo_type):
        assert (dataset, repo_type) == ("xinrongzhang2022/InfiniteBench", "dataset")
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    encoder = encoder_of(tokenizers.byte_level(), tmp_path)
    task, [(row, prompt)] = encoded(encoder, name="infinitebench", subset=subset)
    assert "\n\nA {context} here.\n\n" in prompt.text
    assert ("D. A grey one" in prompt.text) == bool(record["options"])
    assert {text: task.score(row, text) for text in scores} == pytest.approx(scores)


def test_truncation_keeps_both_ends_and_is_reported(jaxinfer, tiny_folder, tiny_llm, tmp_path):
    contexts = ["<" + "a" * 100 + "b" * 1_200_000 + "c" * 100, "short"]
    lines = [json.dumps({"context": text, "input": "?", "answer": "1"}) for text in contexts]
    (tmp_path / "passkey.jsonl").write_text("\n".join(lines))
    task = {"name": "infinitebench", "subset": "passkey", "input": ".", "chat": False}
    config = {"engine": {"model": str(tiny_folder), **models.ENGINE}, "output_dir": "out"}
    task["prompt_template"] = "{context} {question}"
    (tmp_path / "c.json").write_text(json.dumps(config | {"task": task}))
    _, _, warnings = jaxinfer("run", "c.json")

    cut, whole = predictions(tmp_path / "out")
    (expected,) = tiny_llm.generate(
        "<" + "a" * 50 + "c" * 50 + " ?", models.greedy(24, ignore_eos=False)
    )
    assert (cut["prompt_tokens"], cut["token_ids"]) == (104, expected.outputs[0].token_ids)
    assert (cut["truncated_tokens"], "truncated_tokens" in whole) == (1_200_100, False)
    assert read_json(tmp_path / "out", "metrics")["truncated"] == 0.5
    assert "1 of 2 samples lost the middle of their prompt" in warnings


def test_perplexity_is_transformers(jaxinfer, tiny_folder, tiny_model, tiny_llm, tmp_path):
    text = "The quick brown fox jumps over the lazy dog, and runs. " * 5
    (tmp_path / "t.txt").write_text(text)
    engine = {"model": str(tiny_folder), **models.ENGINE}
    config = {"engine": engine, "task": {"name": "perplexity", "input": "t.txt", "length": 100}}
    (tmp_path / "c.json").write_text(json.dumps(config))
    assert jaxinfer("run", "c.json")[0] == 0

    bos, *tokens = tiny_llm.get_tokenizer().encode(text)
    losses = []
    for start in range(0, len(tokens), 99):
        window = tokens[start : start + 99]
        logprobs = models.reference_logprobs(tiny_model, [bos, *window])
        losses += [(at + 1, -logprobs[at, token]) for at, token in enumerate(window)]
    metrics = read_json(tmp_path / "runs/c", "metrics")
    assert [(x["start"], x["end"]) for x in metrics["by_position"]] == [
        (1, 32),
        (32, 64),
        (64, 128),
    ]
    for found in [metrics | {"start": 0, "end": 100}, *metrics["by_position"]]:
        in_range = [loss for at, loss in losses if found["start"] <= at < found["end"]]
        assert found["tokens"] == len(in_range)
        assert found["perplexity"] == pytest.approx(
            math.exp(sum(in_range) / len(in_range)), rel=1e-4
        )
        assert found["perplexity_interval"][0] < found["perplexity"]
    assert (metrics["stopped"], metrics["warnings"]) == (None, [])
    assert "x1.0000" in jaxinfer("compare", "runs/c", "runs/c")[1]
