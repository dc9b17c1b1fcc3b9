"""Runs llama-server on loopback for as long as a check takes."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from adaptgrit.errors import RunError, summarise
from adaptgrit.export.gguf.tools import last_line

# Takes a route and a body, and returns the JSON that answers them.
Post = Callable[[str, dict[str, Any]], Any]
_START_SECONDS, _REQUEST_SECONDS = 60, 3600


@contextmanager
def running_llama_server(program: Path, presets: Path) -> Iterator[Post]:
    """Serve the presets as their user will, but one at a time, so that one copy of the weights is in memory."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [
        str(program),
        "--models-preset",
        presets.name,
        "--models-max",
        "1",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    # The user's own settings for llama.cpp would override the presets.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(
            words,
            cwd=presets.parent,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RunError(f"llama-server did not start: {last_line(log.read())}")
                time.sleep(0.1)
            yield lambda route, body: _post(port, route, body)
        finally:
            # The router has a process for each model.
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _is_listening(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _post(port: int, route: str, body: dict[str, Any]) -> Any:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=_REQUEST_SECONDS)) as connection:
            connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
    except (OSError, HTTPException) as error:
        raise RunError(f"llama-server broke off at {route}: {summarise(error)}") from None
    if response.status != 200:
        raise RunError(f"llama-server answered {route} with status {response.status}: {last_line(text)}")
    return json.loads(text)
