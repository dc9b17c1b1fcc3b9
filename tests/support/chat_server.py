"""A stand-in for an OpenAI-compatible server, on a free loopback port."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(content, finish_reason="stop"):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content}}
    return 200, json.dumps({"id": "1", "object": "chat.completion", "choices": [choice]})


def questions_about(passage):
    """Ask about the passage's first and last word, in a way that passes every filter."""
    first, *_, last = passage.split("\n\n")[-1].rstrip(".").split()
    return completion(f"Question: Which word ends my {first} note?\nAnswer: {last}")


@contextmanager
def chat_server(respond=questions_about):
    """`respond(passage)` returns a status, a body and any headers. The server records each request."""
    state = SimpleNamespace(passages=[], requests=[], keys=[], headers=[], respond=respond)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            passage = request["messages"][-1]["content"].removeprefix("Passage:\n").rpartition("\n\n")[0]
            state.passages.append(passage)
            state.requests.append(request)
            state.keys.append(self.headers["Authorization"])
            state.headers.append(str(self.headers))
            status, body, *headers = state.respond(passage)
            self.send_response(status)
            for header in [("Content-Type", "application/json"), ("Content-Length", len(body.encode())), *headers]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
