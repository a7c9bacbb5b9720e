"""A hub that refuses or is out of reach, and too little memory. The hub is a mock on loopback."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from huggingface_hub import constants, errors

from jaxinfer.model_files import ModelFiles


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


def refusal(jaxinfer, *settings):
    status, _, error = jaxinfer("run", "quickstart", *(f"engine.{own}" for own in settings))
    assert (status, error.count("\n")) == (1, 1), error
    return error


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

    monkeypatch.setattr("jaxinfer.model_files.snapshot_download", incomplete)
    files = ModelFiles("a/b")
    assert files.weight_files() == [tiny_folder / "model.safetensors"]
    with pytest.raises(ValueError, match="weights that could not be downloaded"):
        files.fetch(["*.safetensors"])


def test_a_download_that_breaks_off(jaxinfer, monkeypatch):
    def dropped(*_, **__):
        raise httpx.RemoteProtocolError("peer closed connection")

    monkeypatch.setattr("jaxinfer.model_files.snapshot_download", dropped)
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
