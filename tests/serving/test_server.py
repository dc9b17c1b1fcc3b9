"""The key, the limits, clients that leave, and stopping."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import openai
import pytest

from adaptgrit.serving import guard
from adaptgrit.serving import server as server_module
from adaptgrit.utils import errors
from tests.support.ranks import wait_until
from tests.support.serving import serving

KEY = {"Authorization": "Bearer none"}
LONG = {"model": "tiny", "messages": [{"role": "user", "content": "water"}], "max_tokens": 2000}


@pytest.fixture(scope="module")
def server(llama):
    with serving(llama, api_key="none", max_body_size="2KiB", max_requests=2, max_running=1) as (server, _):
        server.service.engine.stop_ids = ()
        yield server


def send(server, body, length=None):
    """Return a connection that has sent a request for a chat."""
    connection, body = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)), json.dumps(body)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer none\r\n"
    head += f"Content-Length: {length or len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def load_of(server):
    return httpx.get(server.url.removesuffix("/v1") + "/health").json()


@pytest.mark.parametrize("header", [None, "Bearer other", "none", "Bearer é".encode()])
def test_all_but_health_needs_the_key(header, server):
    response = httpx.get(f"{server.url}/models", headers={"Authorization": header} if header else {})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert httpx.get(f"{server.url}/models", headers=KEY).status_code == 200
    assert load_of(server)["status"] == "ok"


def test_a_large_or_slow_body_is_refused_without_waiting_for_it(server, monkeypatch):
    with send(server, {}, length=10**12) as connection:
        assert b" 413 " in connection.recv(4096)
    assert httpx.post(f"{server.url}/embeddings", content=iter([b" " * 1000] * 3), headers=KEY).status_code == 413
    monkeypatch.setattr(guard, "_BODY_SECONDS", 0.01)
    with send(server, {}, length=100) as connection:
        assert b" 408 " in connection.recv(4096)


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_gives_429_until_its_clients_leave(stream, server):
    with ExitStack() as clients:
        for _ in range(2):
            clients.enter_context(send(server, LONG | {"stream": stream}))
        wait_until(lambda: (load_of(server)["running"], load_of(server)["waiting"]) == (1, 1))
        refused = httpx.post(f"{server.url}/embeddings", json={"input": "a"}, headers=KEY)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        scheduler = server.service.scheduler
        generations = [*scheduler._running, *scheduler._waiting]
    wait_until(lambda: load_of(server) == {"status": "ok", "running": 0, "waiting": 0, "cached_tokens": 0})
    assert all(len(each.ids) < each.max_length for each in generations)
    assert httpx.post(f"{server.url}/embeddings", json={"input": "a"}, headers=KEY).status_code == 200


def test_faults_are_named_before_the_model_loads(server, llama, refusal, monkeypatch):
    monkeypatch.setattr(server_module, "_load", None)
    assert "Give another --host or --port" in refusal("serve", llama, port=httpx.URL(server.url).port)
    assert "let anyone in" in refusal("serve", llama, api_key="")
    assert "Give --corpus" in refusal("serve", llama, num_sources=5)
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    assert "adaptgrit[serve]" in refusal("serve", llama)


@pytest.mark.parametrize(
    ("flags", "warns"), [({}, False), ({"host": "0.0.0.0"}, True), ({"host": "0.0.0.0", "api_key": "k"}, False)]
)
def test_an_open_server_without_a_key_warns(flags, warns, llama, caplog, monkeypatch):
    monkeypatch.setattr(server_module, "_load", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), serving(llama, **flags):
        pass
    assert ("Set --api_key" in caplog.text) == warns


def test_sigterm_lets_a_running_reply_finish(llama):
    command = [sys.executable, "-m", "adaptgrit", "serve", str(llama), "--port", "0", "--served_model_name", "tiny"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+/v1", line)))
            chunks = openai.OpenAI(base_url=url, api_key="-").chat.completions.create(
                **LONG | {"max_tokens": 400}, stream=True
            )
            next(chunks)
            process.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].choices[0].finish_reason == "length"
            assert process.communicate(timeout=60)[0] == ""
            assert process.returncode == 0
        finally:
            process.kill()
