"""Two processes on loopback, with two CPU devices each."""

import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest
import torch
import yaml

from tests.support import models
from tests.support.adapters import save_adapter
from tests.support.models import greedy, random_prompt, samples

PREAMBLE = f"""
import gc, json, os, signal, sys
from jaxinfer import LLM, SamplingParams
folder, host, address = sys.argv[1], int(sys.argv[2]), sys.argv[3]
cluster = dict(coordinator_address=address, num_processes=2, process_id=host,
               heartbeat_timeout_seconds=20)
def start(**settings):
    return LLM(folder, **{models.ENGINE} | dict(distributed=cluster, max_num_seqs=1) | settings)
prompts = {[random_prompt(length) for length in (30, 5, 12)]}
params = SamplingParams(n=2, seed=1, max_tokens=6, logprobs=1, prompt_logprobs=1,
                        logit_bias={{9: 1}}, min_tokens=2, presence_penalty=1)
def answer(llm):
    return [[s.token_ids, s.text, s.logprobs[0][s.token_ids[0]].rank, len(r.prompt_logprobs)]
            for r in llm.generate(prompts, params, use_tqdm=False) for s in r.outputs]
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_hosts(command_for, tmp_path, environment_for=lambda host: {}):
    """Returns each host's exit status, output and log. A hang fails the test."""
    processes = []
    for host in range(2):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"} | environment_for(host)
        with open(tmp_path / f"{host}.out", "w") as out, open(tmp_path / f"{host}.log", "w") as log:
            command = [sys.executable, *map(str, command_for(host))]
            processes.append(subprocess.Popen(command, env=environment, stdout=out, stderr=log))
    try:
        codes = [process.wait(timeout=480) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        (code, (tmp_path / f"{host}.out").read_text(), (tmp_path / f"{host}.log").read_text())
        for host, code in enumerate(codes)
    ]


@pytest.fixture
def on_two_hosts(tiny_folder, tmp_path):
    def run(script, **options):
        address, script = f"127.0.0.1:{free_port()}", PREAMBLE + textwrap.dedent(script)
        return run_hosts(
            lambda host: ["-c", script, tiny_folder, host, address], tmp_path, **options
        )

    return run


@pytest.mark.slow
def test_replicas_on_two_hosts_answer_and_leave_few_messages_behind(
    on_two_hosts, tiny_model, tmp_path
):
    adapted = save_adapter(tiny_model, tmp_path / "adapter", modules_to_save=["embed_tokens"])
    tokens = torch.tensor([random_prompt(5)["prompt_token_ids"]])
    state = adapted(tokens, output_hidden_states=True).hidden_states[1][0, -1] + 1
    hosts = on_two_hosts(f"""
        import jaxinfer.engine.cluster.broadcast
        jaxinfer.engine.cluster.broadcast.BLOCK = 4
        llm = start(tensor_parallel_size=2, data_parallel_size=2, enable_lora=True)
        params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
        first, second = llm.generate([prompts[1]] * 2, params, use_tqdm=False)
        assert first.outputs[0].token_ids == second.outputs[0].token_ids
        if host == 0:
            assert all(own.scheduler.counts.generated_tokens for own in llm._engine.replicas)
            assert 0 < len(llm._engine._hosts.get_folder("broadcast")) < 16
        from jaxinfer import BeamSearchParams
        searches = llm.beam_search([prompts[1]] * 2, BeamSearchParams(2, 4), use_tqdm=False)
        assert searches[0] == searches[1]
        print("beams", [beam.tokens for beam in searches[0].sequences])

        import numpy as np
        from jaxinfer import LoRARequest
        llm.sleep()
        llm.wake_up()
        steering = dict(layer=0, vector=np.ones(48))
        params = SamplingParams(max_tokens=1, hidden_states=[0], steering=steering)
        adapter = LoRARequest("a", 1, {str(tmp_path / "adapter")!r})
        for result in llm.generate([prompts[1]] * 2, params, use_tqdm=False, lora_request=adapter):
            for states in (result.prompt_hidden_states, result.outputs[0].hidden_states):
                np.testing.assert_allclose(states[0][-1], {state.tolist()}, atol=1e-3)
    """)
    assert [code for code, _, _ in hosts] == [0, 0], [log[-2000:] for _, _, log in hosts]
    leaders, followers = (output.partition("beams")[2] for _, output, _ in hosts)
    assert leaders == followers != ""


@pytest.mark.slow
def test_every_host_gets_one_devices_answers(on_two_hosts, tiny_folder, tmp_path):
    from jaxinfer.config import EngineConfig
    from jaxinfer.engine.convert import convert

    convert(EngineConfig(model=tiny_folder), tmp_path / "converted")
    hosts = on_two_hosts(f"""
        llm = start(tensor_parallel_size=4)
        expected = answer(start(distributed=False))
        assert answer(llm) == expected

        endless = SamplingParams(seed=0, ignore_eos=True)
        streams = [llm.stream(prompt, endless) for prompt in prompts[:2]]
        first = next(streams[0]).outputs[0].token_ids
        streams[0].close()
        print("tokens", json.dumps(first + next(streams[1]).outputs[0].token_ids))
        streams[1].close()
        assert host or llm.stats().pages_in_use == 0
        cycle = [llm.stream(prompts[0], endless)]  # left to the garbage collector
        next(cycle[0])
        cycle.append(cycle)
        del cycle
        assert answer(llm) == expected
        gc.collect()
        unexhausted = llm.stream(prompts[1], SamplingParams(max_tokens=1))
        assert next(unexhausted).finished

        from jaxinfer.nnx import Decoder
        llm.update_weights(Decoder(folder, load_format="dummy"))
        assert answer(llm) == answer(start(distributed=False, load_format="dummy")) != expected

        folder = {str(tmp_path / "converted")!r}
        replicas = start(tensor_parallel_size=2, data_parallel_size=2)
        assert answer(replicas) == expected

        import jax, safetensors.numpy
        tensors = safetensors.numpy.load_file(sys.argv[1] + "/model.safetensors")
        mesh = jax.sharding.Mesh(jax.devices(), ("fsdp",))
        for engine, axes in ((llm, jax.P("fsdp")), (replicas, jax.P())):
            engine.update_weights(jax.device_put(tensors, jax.NamedSharding(mesh, axes)))
            assert answer(engine) == expected
    """)
    assert [code for code, _, _ in hosts] == [0, 0], hosts
    printed = [[line for line in out.splitlines() if "tokens" in line] for _, out, _ in hosts]
    assert printed[0] == printed[1] != []


@pytest.mark.slow
def test_hosts_that_disagree_refuse_together(on_two_hosts):
    hosts = on_two_hosts("""
        try:
            start(tensor_parallel_size=4, max_model_len=64 + host)
        except ValueError as error:
            print(error)
        llm = start(tensor_parallel_size=4)
        import safetensors.numpy
        tensors = safetensors.numpy.load_file(folder + "/model.safetensors")
        for own in ({k: v + host for k, v in tensors.items()}, {} if host else tensors):
            try:
                llm.update_weights(own)
            except ValueError as error:
                print("refused:", error)
        llm.generate(f"host {host}")
    """)
    for code, out, log in hosts:
        assert code == 1
        assert "disagree on max_model_len: host 0 has 64 and host 1 has 65" in out
        assert "disagree on embedding" in out
        assert out.count("refused:") == 2
        assert "disagree on the prompts and parameters" in log


@pytest.mark.parametrize(
    ("victim", "death"),
    [(0, "os.kill(os.getpid(), signal.SIGKILL)"), (1, "os.kill(os.getpid(), signal.SIGTERM)")],
)
@pytest.mark.slow
def test_a_host_that_is_killed_ends_the_run(on_two_hosts, victim, death):
    hosts = on_two_hosts(f"""
        for _ in start(tensor_parallel_size=4).stream(prompts, SamplingParams(ignore_eos=True)):
            if host == {victim}:
                print("generating", flush=True)
                {death}
    """)
    assert "generating" in hosts[victim][1]
    assert all(code != 0 for code, _, _ in hosts)


def test_a_failed_collective_is_not_blamed_on_the_host_that_sees_it():
    import jax

    from jaxinfer.engine.cluster.hosts import _describe_failure

    closed = jax.errors.JaxRuntimeError("INTERNAL: Gloo all-reduce failed")
    assert "or lost another host: INTERNAL: Gloo" in _describe_failure(0, closed)
    assert _describe_failure(0, ValueError("a mistake")) == "host 0 failed: a mistake"


@pytest.mark.slow
def test_a_host_whose_program_fails_is_named_by_the_other(on_two_hosts):
    hosts = on_two_hosts("""
        llm = start(tensor_parallel_size=4)
        assert host == 0
        answer(llm)
    """)
    assert [code for code, _, _ in hosts] == [1, 1]
    assert "host 1 has exited" in hosts[0][2]


@pytest.mark.slow
def test_run_under_slurm_writes_one_folder(tiny_folder, tiny_llm, tmp_path):
    engine = {"model": str(tiny_folder), "tensor_parallel_size": 4, "distributed": True}
    config = {
        "engine": models.ENGINE | engine,
        "sampling": {"temperature": 0, "max_tokens": 8, "ignore_eos": True},
        "task": {"name": "generate", "prompts": ["hello"], "chat": False},
        "output_dir": str(tmp_path / "out"),
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    port = free_port()
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    slurm |= {
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    hosts = run_hosts(
        lambda host: ["-m", "jaxinfer", "run", tmp_path / "c.yaml"],
        tmp_path,
        lambda host: slurm | {"SLURM_PROCID": str(host), "SLURM_LOCALID": str(host)},
    )
    assert [code for code, _, _ in hosts] == [0, 0], hosts
    row = json.loads((tmp_path / "out/predictions.jsonl").read_text())
    assert [row["token_ids"]] == samples(tiny_llm.generate("hello", greedy()))
    assert len(json.loads((tmp_path / "out/manifest.json").read_text())["devices"]) == 4
