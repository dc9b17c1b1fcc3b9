"""`merge --push_to_hub`, with the real client and a stand-in for the Hub on 127.0.0.1."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        state, path = self.server.state, self.path.partition("?")[0]
        posted = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, value = 200, {}
        if path.endswith("/whoami-v2"):
            value = {"name": "acme"}
        elif path.endswith("/repos/create"):
            request = json.loads(posted)
            state.setdefault("private", request.get("private") or request.get("visibility") == "private")
            value = {"url": f"{constants.ENDPOINT}/acme/model"}
        elif "/preupload/" in path:
            value = {
                "files": [
                    {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for f in json.loads(posted)["files"]
                ]
            }
        elif "/commit/" in path:
            files = [entry["value"] for entry in map(json.loads, posted.splitlines()) if entry["key"] == "file"]
            state["files"] = {file["path"]: base64.b64decode(file["content"]) for file in files}
            status = 403 if state.get("is_full") else 200
            value = {"commitUrl": f"{constants.ENDPOINT}/acme/model/commit/{'c' * 40}", "commitOid": "c" * 40}
        elif "/tree/" in path:
            value = []
        elif path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in state.get("files", {})]
            status = 200 if "private" in state else 404
            value = {"id": "acme/model", "sha": "c" * 40, "private": state.get("private"), "siblings": siblings}
        self.send_response(status)
        self.send_header("Content-Length", len(content := json.dumps(value).encode()))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.state = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "stand-in")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server.state
        server.shutdown()


def test_the_verified_folder_goes_to_a_private_repository(trained, hub, cli, refusal, tmp_path):
    folder = tmp_path / "merged"
    assert cli("merge", trained, output_dir=folder, push_to_hub="acme/model")[0] == 0
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert hub == {"private": True, "files": files}
    assert "already holds a model" in refusal("merge", trained, output_dir=tmp_path / "m", push_to_hub="acme/model")


def test_publishing_has_to_be_asked_for(trained, hub, cli, refusal, tmp_path):
    options = {"output_dir": tmp_path / "merged", "push_to_hub": "acme/model", "overwrite": True}
    assert cli("merge", trained, "--public", **options)[0] == 0
    assert hub["private"] is False
    assert "is a public repository" in refusal("merge", trained, **options)


def test_a_failed_upload_leaves_the_folder(trained, hub, cli, tmp_path):
    hub["is_full"] = True
    status, _, errors = cli("merge", trained, output_dir=tmp_path / "merged", push_to_hub="acme/model")
    assert (status, "hf upload acme/model" in errors) == (1, True)
    assert (tmp_path / "merged" / "model.safetensors").exists()
