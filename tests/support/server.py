"""A server on loopback inside the test's process, where its engine can be watched and held."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import openai

from jaxinfer.config import EngineConfig
from jaxinfer.engine.background_engine import BackgroundEngine
from jaxinfer.server.models import with_room_for
from jaxinfer.server.process import HttpServer, bind
from jaxinfer.server.service import Service
from jaxinfer.server.settings import ServerSettings
from tests.support import models, tokenizers

HI = [{"role": "user", "content": "hi"}]
CALL = '{"name": "add", "arguments": {"x": 1}}'
# Each is one token, so that `saying` can put it in the model's mouth.
PIECES = ["Sure. ", "<tool_call>", CALL, "</tool_call>"]
TEMPLATE = (
    "{{ note }}{% for tool in tools or () %}[{{ tool.function.name }}]{% endfor %}"
    + tokenizers.TEMPLATE.removeprefix("{{ bos_token }}")
)


def save_model(model, folder):
    tokenizer = tokenizers.byte_level(TEMPLATE)
    tokenizer.add_tokens(PIECES)
    return models.save(model, folder, tokenizer)


def saying(*pieces):
    """Fields that make any model write these tokens, once each, and then stop."""
    ids = [tokenizers.SIZE + PIECES.index(x) if x in PIECES else x for x in pieces]
    biases = {token: 1000 - 100 * n for n, token in enumerate([*ids, tokenizers.EOS])}
    return {"logit_bias": biases, "repetition_penalty": 100, "temperature": 0}


def with_key(key):
    return {"headers": {"authorization": f"Bearer {key}"}}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Server:
    def __init__(self, llm, **settings):
        self.llm = llm
        settings = ServerSettings(port=0, served_model_name="tiny", **settings)
        self.service = Service(llm, settings)
        listener = bind(settings)
        self.address = listener.getsockname()
        self.http = HttpServer(self.service, listener)
        self.url = self.http.url
        self.client = httpx.Client(base_url=self.url, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0)

    @property
    def stats(self):
        return self.llm.loop.stats

    @property
    def slots_taken(self):
        return sum(client.queue.slots_taken for client in self.service.clients)

    def post(self, body, route=None, **options):
        route = route or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        return self.client.post(route, json=body, **options)

    @property
    def live_samples(self):
        stats = self.llm._engine.stats()  # The loop's own are as of its last step.
        return stats.running_sequences + stats.waiting_sequences

    def answer(self, body, route=None, **options):
        response = self.post(body, route, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, body):
        response = self.post(body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, end = response.text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def send_only(self, body, key="-"):
        """A client that reads nothing."""
        data = json.dumps(body).encode()
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(self.address)
        head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
        head += f"Authorization: Bearer {key}\r\n"
        client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return client

    @contextmanager
    def stepping(self):
        """The engine takes a step only for each release of the semaphore."""
        engine, steps, held = self.llm._engine, threading.Semaphore(0), True

        def step(inbox):
            while held and not inbox and not steps.acquire(timeout=0.01):
                if not self.llm.loop._orders.empty():
                    return []
            return type(engine).step(engine, inbox)

        engine.step = step
        try:
            yield steps
        finally:
            held = False
            vars(engine).pop("step")


@contextmanager
def serving(folder, engine=None, **settings):
    config = EngineConfig(model=folder, **models.ENGINE | (engine or {}))
    llm = BackgroundEngine(with_room_for(ServerSettings(**settings).lora_modules, config))
    server = Server(llm, **settings)
    thread = threading.Thread(target=llm.run, daemon=True)
    thread.start()
    server.service.is_warm = True
    try:
        yield server
    finally:
        server.client.close()
        server.http.drain()
        thread.join(60)
        assert not thread.is_alive()


def fail_steps_that_ignore_eos(server, monkeypatch, message):
    """A step raises if it starts a request with `ignore_eos`. Other steps run as usual."""
    runner = server.llm._engine.runners[0]
    launch = runner.launch

    def failing(batch):
        if any(new.params.ignore_eos for new in batch.new_sequences):
            raise RuntimeError(message)
        return launch(batch)

    monkeypatch.setattr(runner, "launch", failing)
