"""Whom the server answers, what it lets pass, and clients that would hold it up."""

import json
import socket

import httpx
import pytest
from starlette.responses import Response

from adaptgrit.dataset.tokenization.chat import built_in_templates
from tests.support import tiny
from tests.support.ranks import wait_until
from tests.support.serving import serving

HELLO = {"role": "user", "content": "Hello"}
BROKEN_CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Ob'}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokenizer = tiny.build_tokenizer(template=built_in_templates()["qwen2_5"].read_text())
    with serving(tiny.save_model(tmp_path_factory.mktemp("model"), "llama", tokenizer)) as (server, _):
        yield server


def connect(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    return connection


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example", "Origin": "http://localhost.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://192.0.2.1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused(headers, status, server):
    assert httpx.post(f"{server.url}/embeddings", json={"input": "a"}, headers=headers).status_code == status


def test_a_proxys_name_can_be_allowed(llama):
    with serving(llama, allowed_hosts=["Chat.example"]) as (server, _):
        statuses = [
            httpx.get(f"{server.url}/models", headers={"Host": name}).status_code
            for name in ("chat.example:443", "other.example")
        ]
    assert statuses == [200, 403]


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [HELLO | {"name": "pat"}, {"role": "assistant", "content": "Hi", "name": "bot"}, HELLO]},
        {"messages": [HELLO], "metadata": {"trace": "1"}, "prompt_cache_key": "k", "service_tier": "flex"},
        {"messages": [HELLO, {"role": "assistant", "tool_calls": [BROKEN_CALL]}, {"role": "tool", "content": "bad"}]},
    ],
)
def test_what_asks_nothing_of_the_reply_is_let_pass(body, server):
    assert httpx.post(f"{server.url}/chat/completions", json=body | {"max_tokens": 1}).status_code == 200


def test_clients_that_send_nothing_or_read_nothing_are_dropped(server, monkeypatch):
    monkeypatch.setattr("adaptgrit.serving.guard._PATIENCE_SECONDS", 1)
    monkeypatch.setattr("adaptgrit.serving.service._response", lambda *_: Response(b"0" * 2**25))
    body, connections = json.dumps({"input": "a"}), server.server.server_state.connections
    with connect(server), connect(server) as dripping, connect(server) as deaf:
        dripping.sendall(b"GET /health HT")
        deaf.sendall(
            f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert deaf.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not connections)
