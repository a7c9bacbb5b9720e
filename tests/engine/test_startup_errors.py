"""A hub that refuses or is out of reach, and too little memory. The hub is a mock on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub import constants, errors

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.cli.serve import read_flags
from jaxinfer.config import EngineConfig
from jaxinfer.engine.startup import load_tokenizer
from tests.support import models


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def point_at(port):
        address, template = f"http://127.0.0.1:{port}", constants.HUGGINGFACE_CO_URL_TEMPLATE
        files = template.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", address)

    return point_at


@pytest.fixture
def hub(hub_at, monkeypatch):
    """A hub with one model. `failures` lists the statuses with which its listings first answer."""
    state = SimpleNamespace(files={"config.json": b"{}"}, failures=[], downloads=[], requests=[])
    commit = "a" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append((self.path, self.headers["Authorization"]))
            if "/resolve/" in self.path:
                name = self.path.partition(f"/resolve/{commit}/")[2]
                state.downloads.append(name)
                self.answer(200, state.files[name])
            elif not self.path.startswith("/api/models/"):
                self.answer(404, b"")
            elif state.failures:
                if status := state.failures.pop(0):  # With None, the connection just closes.
                    self.answer(status, b"")
            elif "/tree/" in self.path:
                tree = [
                    {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                    for name, data in state.files.items()
                ]
                self.answer(200, json.dumps(tree).encode())
            else:
                siblings = [{"rfilename": name} for name in state.files]
                info = {"id": "a/b", "sha": commit, "siblings": siblings}
                self.answer(200, json.dumps(info).encode())

        do_HEAD = do_GET

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", digest(body))
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    monkeypatch.setattr("jaxinfer.checkpoint.hub.RETRY_SECONDS", (0, 0, 0), raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        yield state
        server.shutdown()


def digest(data):
    return hashlib.sha1(data).hexdigest()


def refusal(jaxinfer, *settings):
    status, _, error = jaxinfer("run", "quickstart", *(f"engine.{own}" for own in settings))
    assert (status, error.count("\n")) == (1, 1), error
    return error


@pytest.mark.parametrize("failures", [[503], [429, 500, 502], [None]], ids=str)
def test_a_listing_that_fails_is_tried_again(hub, failures):
    hub.files["model.safetensors"] = b"weights"
    hub.failures = list(failures)
    (path,) = ModelFiles("a/b").weight_files()
    assert path.read_bytes() == b"weights"


@pytest.mark.parametrize(
    ("status", "attempts", "message"),
    [(503, 4, "the hub answered 503"), (403, 1, "did not supply")],
)
def test_only_a_passing_failure_is_tried_again_and_not_for_ever(hub, status, attempts, message):
    hub.failures = [status] * 20
    with pytest.raises(ValueError, match=message):
        ModelFiles("a/b")
    assert len(hub.failures) == 20 - attempts


def test_weights_in_a_subfolder_on_the_hub_are_named_and_not_downloaded(hub):
    hub.files["final/model.safetensors"] = b"weights"
    with pytest.raises(ValueError, match=r"hf download a/b --include 'final/\*'"):
        ModelFiles("a/b").weight_files()
    assert set(hub.downloads) == {"config.json"}


def test_weights_in_a_subfolder_are_not_downloaded_beside_the_models_own(hub):
    hub.files |= {"gptq-4bit.safetensors": b"weights", "step-1/model.safetensors": b"other"}
    assert [path.name for path in ModelFiles("a/b").weight_files()] == ["gptq-4bit.safetensors"]
    assert "step-1/model.safetensors" not in hub.downloads


@pytest.mark.parametrize("moved", [["model.safetensors"], ["model.safetensors", "config.json"]])
def test_weights_in_a_local_subfolder_are_named(jaxinfer, copied_folder, moved):
    subfolder = copied_folder / "checkpoint-500"
    subfolder.mkdir()
    for name in moved:
        (copied_folder / name).rename(subfolder / name)
    assert f"such as '{subfolder}'" in refusal(jaxinfer, f"model={copied_folder}")


def test_no_network(jaxinfer, hub_at):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        hub_at(unheard.getsockname()[1])
        assert "the hub cannot be reached" in refusal(jaxinfer)


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_gated_model(jaxinfer, hub_at, lists_files):
    class Gate(BaseHTTPRequestHandler):
        """The real hub lists a gated model's files, and then withholds them."""

        def do_GET(self):
            body = b""
            if lists_files and "/tree/" in self.path:
                body = b'[{"type": "file", "path": "config.json", "size": 2, "oid": "1"}]'
            elif lists_files and self.path.startswith("/api/"):
                body = b'{"id": "a/b", "sha": "%s", "siblings": [{"rfilename": "config.json"}]}'
                body %= b"1" * 40
            self.send_response(200 if body else 401)
            self.send_header("Content-Length", str(len(body)))
            if not body:
                self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub_at(server.server_port)
        try:
            assert "is gated; accept its licence" in refusal(jaxinfer, "model=a/b")
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("settings", "needed"),
    [
        (["model=llama-3.1-8b"], "15.0 GiB"),
        (["model=llama-3.1-70b", "quantization=int4"], "35.8 GiB"),
        (
            ["model=zephyr-7b", "hf_overrides.num_hidden_layers=1", "kv_cache_memory_bytes=9GiB"],
            "9.9 GiB",
        ),
    ],
)
def test_too_little_memory_on_a_cpu(jaxinfer, monkeypatch, settings, needed):
    monkeypatch.setattr("jaxinfer.runner.host_memory.host_memory", lambda: 8 << 30)
    error = refusal(jaxinfer, "load_format=dummy", *settings)
    assert f"need at least {needed}, and this machine allows 8.0 GiB" in error


def test_offline_a_cache_that_lacks_only_files_nobody_needs_is_enough(monkeypatch, tiny_folder):
    def incomplete(*_, **__):
        raise errors.IncompleteSnapshotError("original/params.json", snapshot_path=str(tiny_folder))

    monkeypatch.setattr("jaxinfer.checkpoint.hub.snapshot_download", incomplete)
    files = ModelFiles("a/b")
    assert files.weight_files() == [tiny_folder / "model.safetensors"]
    with pytest.raises(ValueError, match="weights that could not be downloaded"):
        files.fetch(["*.safetensors"])


def test_a_download_that_breaks_off(jaxinfer, monkeypatch):
    def dropped(*_, **__):
        raise httpx.RemoteProtocolError("peer closed connection")

    monkeypatch.setattr("jaxinfer.checkpoint.hub.snapshot_download", dropped)
    monkeypatch.setattr("jaxinfer.checkpoint.hub.RETRY_SECONDS", (0,))
    assert "cannot be reached (peer closed connection)" in refusal(jaxinfer)


def test_offline_mode_is_named(jaxinfer, hub_at, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal(jaxinfer)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_a_half_downloaded_file_is_named(jaxinfer, copied_folder, name):
    path = copied_folder / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    error = refusal(jaxinfer, f"model={copied_folder}")
    assert f"{path} is " in error
    assert "fetch it again" in error


def test_the_hubs_flags_reach_the_hub(hub, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    hub.files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.25}')
    flags = ["a/b", "--hf-token=secret", "--tokenizer-revision=v2", "--max-model-len=auto"]
    flags += [f"--download-dir={tmp_path / 'mine'}", f"--generation-config={tmp_path}"]
    config, _ = read_flags(flags)
    checkpoint = Checkpoint(config)
    assert load_tokenizer(config, checkpoint)
    assert checkpoint.files.folder.is_relative_to(tmp_path / "mine")
    assert not (tmp_path / "hub").exists()
    assert any(path.endswith("/revision/v2") for path, _ in hub.requests)
    assert {key for path, key in hub.requests if "a/b" in path} == {"Bearer secret"}
    assert "secret" not in config.model_dump_json()
    assert (checkpoint.spec.max_length, checkpoint.default_sampling().temperature) == (128, 0.25)


def test_the_models_own_sampling_can_be_ignored(tiny_model, tmp_path):
    models.edit_json(models.save(tiny_model, tmp_path) / "generation_config.json", top_k=7)
    for source, top_k in (("auto", 7), ("vllm", 0)):
        checkpoint = Checkpoint(EngineConfig(model=tmp_path, generation_config=source))
        assert checkpoint.default_sampling().top_k == top_k
        assert checkpoint.stop_ids
