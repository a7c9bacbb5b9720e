"""Adapters, steering, hidden states and token bans over HTTP, against PEFT and transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch

from jaxinfer.cli.serve import read_flags
from jaxinfer.server.models import with_room_for
from tests.support import models
from tests.support.adapters import save_adapter
from tests.support.server import HI, serving

TOKENS = models.random_prompt(7)["prompt_token_ids"]
VECTOR = np.random.default_rng(0).normal(size=models.SHAPE["hidden_size"]).tolist()
GREEDY = {"prompt": TOKENS, "max_tokens": 5, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    references = {
        "math": save_adapter(tiny_model, folder / "math", seed=1),
        "org/code": save_adapter(tiny_model, folder / "code", seed=2, r=20),
    }
    return folder, references | {"tiny": tiny_model}


@pytest.fixture(scope="module")
def server(served_folder, adapters):
    folder, _ = adapters
    as_json = json.dumps({"name": "org/code", "path": str(folder / "code"), "base_model_name": "b"})
    modules = [f"math={folder / 'math'}", as_json]
    with serving(served_folder, lora_modules=modules, max_logprobs=-1) as server:
        yield server


def greedy_reference(model, tokens, count):
    tokens = list(tokens)
    logprobs = []
    for _ in range(count):
        row = models.reference_logprobs(model, tokens)[-1]
        tokens.append(int(row[: models.tokenizers.SIZE + 4].argmax()))
        logprobs.append(row[tokens[-1]])
    return tokens, logprobs


def test_each_name_gives_pefts_logprobs_in_every_route(server, adapters):
    client = server.openai
    options = {"max_tokens": 4, "temperature": 0, "extra_body": {"ignore_eos": True}}

    def check(name):
        reference = adapters[1][name]
        answer = client.completions.create(model=name, prompt=TOKENS, logprobs=0, **options)
        expected = greedy_reference(reference, TOKENS, 4)[1]
        np.testing.assert_allclose(answer.choices[0].logprobs.token_logprobs, expected, atol=1e-3)

        prompt = server.answer({"model": name, "messages": HI}, "/tokenize")["tokens"]
        create = client.chat.completions.create
        chunks = list(create(model=name, messages=HI, logprobs=True, stream=True, **options))
        logprobs = [chunk.choices[0].logprobs for chunk in chunks]
        found = [entry.logprob for each in logprobs if each for entry in each.content]
        np.testing.assert_allclose(found, greedy_reference(reference, prompt, 4)[1], atol=1e-3)
        assert answer.model == chunks[0].model == name

        search = {"model": name, "use_beam_search": True, "logprobs": 0, "max_tokens": 2}
        (beam,) = server.answer(GREEDY | search)["choices"]
        np.testing.assert_allclose(beam["logprobs"]["token_logprobs"], expected[:2], atol=1e-3)

    with ThreadPoolExecutor() as pool:
        list(pool.map(check, adapters[1]))


def test_adapters_are_listed_and_no_other_name_or_path_is_served(server, adapters):
    listed = {model.id: model.parent for model in server.openai.models.list()}
    assert listed == {"tiny": None, "math": "tiny", "org/code": "b"}
    assert server.openai.models.retrieve("math").root == str(adapters[0] / "math")
    with pytest.raises(openai.NotFoundError, match="only tiny, math, org/code"):
        server.openai.completions.create(model=str(adapters[0] / "math"), prompt="a")


@pytest.mark.parametrize("pooling", [None, "mean"])
def test_steered_hidden_states_are_those_of_transformers_hooks(server, tiny_model, pooling):
    states = []
    first, last = tiny_model.model.layers
    with (
        first.register_forward_hook(lambda _, __, output: output + 2 * torch.tensor(VECTOR)),
        last.register_forward_hook(lambda _, __, output: states.append(output[0].numpy())),
    ):
        _, logprobs = greedy_reference(tiny_model, TOKENS, 5)
    expected = {"prompt_hidden_states": states[-1][:7], "hidden_states": states[-1][6:]}

    body = GREEDY | {"logprobs": 0, "hidden_states": [-1], "hidden_states_pooling": pooling}
    body["steering"] = [{"layer": 0, "vector": VECTOR, "scale": 2}]
    (choice,) = server.answer(body)["choices"]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], logprobs, atol=1e-3)
    chunks = [chunk["choices"][0] for chunk in server.chunks(body)]
    for field, rows in expected.items():
        streamed = [row for chunk in chunks if field in chunk for row in chunk[field]["-1"]]
        for found in (choice[field]["-1"], streamed):
            np.testing.assert_allclose(found, rows.mean(0) if pooling else rows, atol=1e-3)


def test_a_chat_has_hidden_states_and_obeys_token_bans(server):
    a, b = server.answer({"prompt": "ab", "add_special_tokens": False}, "/tokenize")["tokens"]
    extra = {"allowed_token_ids": [a, b], "bad_words": ["a"], "hidden_states": [0, 1]}
    answer = server.openai.chat.completions.create(
        model="tiny", messages=HI, max_tokens=3, logit_bias={a: 50}, n=2, extra_body=extra
    )
    for choice in answer.choices:
        assert choice.message.content == "bbb"
        assert np.shape(choice.hidden_states["1"]) == (3, len(VECTOR))
        assert len(choice.prompt_hidden_states["0"]) == answer.usage.prompt_tokens


def test_bans_that_leave_no_token_are_the_requests_fault(server):
    (a,) = server.answer({"prompt": "a", "add_special_tokens": False}, "/tokenize")["tokens"]
    response = server.post(GREEDY | {"allowed_token_ids": [a], "bad_words": ["a"]})
    assert response.status_code == 400 and "every token is banned" in response.text


def test_the_whole_vocabulary_needs_the_flag_and_counts_in_full(
    server, shared_server, tiny_model, monkeypatch
):
    body = GREEDY | {"max_tokens": 1, "prompt_logprobs": -1}
    found = server.answer(body)["choices"][0]["prompt_logprobs"][1]
    expected = models.reference_logprobs(tiny_model, TOKENS)[0]
    assert len(found) >= models.tokenizers.SIZE
    assert all(abs(found[key]["logprob"] - expected[int(key)]) < 1e-3 for key in found)
    chat = {"messages": HI, "max_tokens": 1, "logprobs": True, "top_logprobs": -1}
    (entry,) = server.answer(chat)["choices"][0]["logprobs"]["content"]
    assert len(entry["top_logprobs"]) >= models.tokenizers.SIZE

    for name in ("MAX_PROMPT_LOGPROBS", "MAX_OUTPUT_LOGPROBS"):
        monkeypatch.setattr(f"jaxinfer.server.output_size.{name}", 300)
    for asked in (body, chat, GREEDY | {"logprobs": -1, "echo": True}):
        assert "--max-logprobs" in shared_server.post(asked).json()["error"]["message"]
        assert "the limit is 300" in server.post(asked).json()["error"]["message"]


@pytest.mark.parametrize(
    ("field", "value", "others", "message"),
    [
        ("logits_processors", ["os:getcwd"], {}, "takes no code"),
        ("logits_processors", [{"qualname": "os.getcwd"}], {}, "takes no code"),
        ("lora_request", {"lora_path": "math"}, {}, "takes no adapter"),
        ("lora_path", "math", {}, "takes no adapter"),
        ("layer_hook", "os:getcwd", {}, "not supported"),
        ("detokenize", False, {}, "cannot be turned off"),
        ("allowed_token_ids", [1] * 65537, {}, "at most 65536"),
        ("allowed_token_ids", [9999], {}, "outside the model's vocabulary"),
        ("bad_words", ["a"] * 257, {}, "at most 256"),
        ("bad_words", ["a" * 257], {}, "at most 256"),
        ("bad_words", ["a"], {"use_beam_search": True}, "cannot honour"),
        ("steering", [{"layer": 0, "vector": [1]}], {}, "hidden size is 48"),
        ("steering", [{"layer": 0, "vector": "v.npy"}], {}, "valid tuple"),
        ("steering", [{"layer": 0, "vector": [1]}] * 129, {}, "at most 128"),
        ("steering", [{"layer": 0, "vector": VECTOR}] * 128, {"prompt": ["a"] * 700}, "limit is"),
        ("hidden_states", [2], {}, "there is no layer 2"),
        ("hidden_states", [0, 1], {"n": 128, "prompt": ["a"] * 2, "max_tokens": 100}, "pooling"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_fields_are_refused_by_name(server, field, value, others, message):
    response = server.post(GREEDY | {field: value} | others)
    error = response.json()["error"]
    assert response.status_code == 400 and message in error["message"]
    assert error["param"].partition(".")[0] == field


def test_flags_and_a_file_name_adapters_and_make_room_for_them(adapters, tiny_folder, tmp_path):
    folder, _ = adapters
    (folder / "serve.yaml").write_text("lora-modules: [a=math, {name: b, path: code}]")
    engine, settings = read_flags(["m", "--config", str(folder / "serve.yaml")])
    flags = ["m", "--lora-modules", f"a={folder / 'math'}", f"b={folder / 'code'}"]
    assert read_flags(flags)[1] == settings
    engine.model = tiny_folder
    found = with_room_for(settings.lora_modules, engine)
    assert (found.enable_lora, found.max_loras, found.max_lora_rank) == (True, 2, 20)

    engine.model = shutil.copytree(folder / "code", tmp_path / "code")
    models.edit_json(
        tmp_path / "code/adapter_config.json", base_model_name_or_path=str(tiny_folder)
    )
    found = with_room_for(settings.lora_modules[:1], engine)
    assert (found.max_loras, found.max_lora_rank) == (2, 20)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("math", "NAME=FOLDER"),
        ("a=./maths", "--lora-modules a: there is no folder './maths'"),
        ("a=.", "--lora-modules a: there is no adapter_config.json"),
        ("a=math a=code", "the name 'a' is served twice"),
        ("a=math --served-model-name a", "the name 'a' is served twice"),
        ("a=code --max-lora-rank 8", "--lora-modules a: it needs --max-lora-rank 20"),
        ("a=math --no-enable-lora", "contradicts"),
    ],
)
def test_a_bad_adapter_is_named_before_the_model_loads(
    jaxinfer, adapters, monkeypatch, flags, message
):
    monkeypatch.chdir(adapters[0])
    status, _, error = jaxinfer("serve", "./no-model", "--port=0", "--lora-modules", *flags.split())
    assert status == 1 and message in error
