import json
import os
import signal
import socket
import sys
from contextlib import ExitStack

import httpx
import pytest

from jaxinfer.cli.serve import read_flags
from jaxinfer.config import EngineConfig
from scripts.benchmarks.server_process import server_process
from tests.engine.cluster.test_many_hosts import free_port
from tests.support import models
from tests.support.adapters import save_adapter
from tests.support.server import serving

SMALL = [f"--{key}={value}" for key, value in (models.ENGINE | {"max_num_seqs": 1}).items()]


def test_vllms_and_lmdeploys_spellings():
    line = (
        "--model org/m_1 --dtype half --served-model-name a b --tensor_parallel_size=8 "
        "--enforce-eager --speculative-model org/d --speculative-draft-tensor-parallel-size 1 "
        "--no-enable-prefix-caching --chat-template t_1.jinja --seed -5 --trust_remote_code "
        '--hf-overrides {"a_b":1e6} --enable-auto-tool-choice --tool-call-parser hermes'
    )
    engine, server = read_flags(line.split())
    assert engine == EngineConfig(
        model="org/m_1", dtype="float16", tensor_parallel_size=8, enforce_eager=True, seed=-5,
        speculative_config={"model": "org/d", "draft_tensor_parallel_size": 1},
        enable_prefix_caching=False, chat_template="t_1.jinja", trust_remote_code=True,
        hf_overrides={"a_b": 1e6}, tool_call_parser="hermes",
    )  # fmt: skip
    assert (server.served_model_name, server.host, server.api_key) == (["a", "b"], "127.0.0.1", [])
    engine, server = read_flags(["m", "--session-len", "32k", "--model-name", "z", "--tp", "2"])
    assert (engine.max_model_len, engine.tensor_parallel_size) == (32768, 2)
    assert server.served_model_name == ["z"]
    for flag in ("-ep", "--enable-expert-parallel"):
        assert read_flags(["m", flag])[0].enable_expert_parallel


def test_unseeded_requests_repeat_after_a_restart_only_with_a_seed(served_folder):
    def first_text(*flags):
        engine, _ = read_flags([str(served_folder), *SMALL, *flags])
        with serving(served_folder, engine.model_dump(exclude={"model"})) as server:
            body = {"prompt": "a", "max_tokens": 20, "temperature": 5, "ignore_eos": True}
            return server.answer(body)["choices"][0]["text"]

    assert first_text() != first_text()
    assert first_text("--seed=0") == first_text("--seed=0")
    assert read_flags(["m"])[0] == read_flags(["m"])[0]  # Hosts compare their configs.
    assert EngineConfig(model="m").seed == 0


def test_flags_outrank_the_file_and_the_file_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_API_KEY", "from the environment")
    (file := tmp_path / "serve.yaml").write_text(
        "engine: {model: ./m, dtype: bf16}\nsession-len: 64\nport: 1\napi_key: 123\n"
        "speculative-config: {method: ngram}\nno-enable-prefix-caching: true"
    )
    flags = ["--config", str(file), "--max-model-len=32", "--num-speculative-tokens=2"]
    engine, server = read_flags(flags)
    assert (engine.model, engine.dtype) == (str(tmp_path / "m"), "bfloat16")
    assert not engine.enable_prefix_caching
    speculation = engine.speculative_config
    assert (speculation.method, speculation.num_speculative_tokens) == ("ngram", 2)
    assert (engine.max_model_len, server.port, server.api_key) == (32, 1, ["123"])
    assert read_flags(["m"])[1].api_key == ["from the environment"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ([], "name a model"),
        (["m", "--max-model-length", "9"], "did you mean --max-model-len?"),
        (["m", "--port", "high"], "port: should be a valid integer"),
        (["m", "--api-key", ""], "api_key.0"),
        (["m", "--model", "other"], "two models"),
        (["m", "--config", "none.yaml"], "there is no file"),
    ],
)
def test_a_mistake_gets_one_line(jaxinfer, flags, problem):
    status, _, error = jaxinfer("serve", *flags)
    assert status == 1 and problem in error and error.count("\n") == 1


def test_a_key_from_a_variable_that_was_not_set_is_refused(tmp_path, monkeypatch):
    for value in ("", "[null]"):
        (file := tmp_path / "serve.yaml").write_text(f"api_key: {value}")
        with pytest.raises(ValueError, match="api_key"):
            read_flags(["m", "--config", str(file)])
    monkeypatch.setenv("JAXINFER_API_KEY", "")
    with pytest.raises(ValueError, match="is empty"):
        read_flags(["m"])


def test_a_taken_port_is_found_before_the_model(jaxinfer):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = jaxinfer("serve", "./none", "--port", taken.getsockname()[1])
    assert status == 1 and "already in use" in error


def test_a_missing_extra_names_its_command(jaxinfer, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "pip install 'jaxinfer[serve]'" in jaxinfer("serve", "m")[2]


def finish_despite(terminate, url, n=12):
    body = {"prompt": "a", "n": n, "max_tokens": 100, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=120) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        terminate()
        *events, last = (line.removeprefix("data: ") for line in lines)
    reasons = [json.loads(event)["choices"][0]["finish_reason"] for event in events]
    assert (last, reasons.count("length")) == ("[DONE]", n)


@pytest.mark.slow
def test_sigterm_drains(served_folder):
    with server_process(served_folder, *SMALL) as server:
        url = server.url
        assert httpx.get(f"{url}/health").status_code == 200
        finish_despite(lambda: server.process.send_signal(signal.SIGTERM), url)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "has_adapter"),
    [
        ("drain", False),
        ("lose a host", False),
        pytest.param("drain", True, marks=pytest.mark.exhaustive),
    ],
)
def test_two_hosts(served_folder, server, tiny_model, tmp_path, ending, has_adapter):
    adapted = save_adapter(tiny_model, tmp_path) if has_adapter else None
    modules = ["--lora-modules", f"mine={tmp_path}"] if has_adapter else []
    cluster = {"coordinator_address": f"127.0.0.1:{free_port()}", "num_processes": 2}
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    with ExitStack() as stack:
        leader, follower = (
            stack.enter_context(server_process(served_folder, *flags, env=environment))
            for host in range(2)
            for distributed in [
                json.dumps(cluster | {"process_id": host, "heartbeat_timeout_seconds": 20})
            ]
            for flags in [[*SMALL, "-tp", 2, "--distributed", distributed, *modules]]
        )
        body = {"prompt": "a", "n": 2, "seed": 1, "guided_regex": "[a-z]{9}", "min_tokens": 2}
        found = httpx.post(f"{leader.url}/v1/completions", json=body, timeout=120).json()
        assert found["choices"] == server.answer(body)["choices"]
        if adapted:
            body = {"model": "mine", "prompt": [9, 10], "max_tokens": 0, "prompt_logprobs": 0}
            found = httpx.post(f"{leader.url}/v1/completions", json=body, timeout=120).json()
            logprob = found["choices"][0]["prompt_logprobs"][1]["10"]["logprob"]
            assert logprob == pytest.approx(
                models.reference_logprobs(adapted, [9])[0, 10], abs=1e-3
            )
        if ending == "drain":
            both = leader.process, follower.process
            finish_despite(lambda: [process.terminate() for process in both], leader.url, n=2)
            assert [process.wait(120) for process in both] == [0, 0]
        else:
            follower.process.kill()
            assert leader.process.wait(120) != 0
