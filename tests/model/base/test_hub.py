"""Hub models, against a stand-in for the Hub on this machine."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import yaml
from huggingface_hub import constants, hf_api
from transformers import AutoModelForCausalLM

import adaptgrit

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def point_hub_at(monkeypatch, tmp_path):
    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    return point


@pytest.fixture
def hub(llama, point_hub_at):
    """Serves the tiny Llama as team/open and, without its files, as team/gated. Yields the paths asked for."""
    files = {path.name: path.read_bytes() for path in llama.iterdir()}
    files["original/params.json"] = b"{}"
    requested = []

    def answer(path):
        if "team/open" not in path and "team/gated" not in path:
            return 404, "RepoNotFound", b""
        if "/revision/" in path and not path.endswith(("main", COMMIT)):
            return 404, "RevisionNotFound", b""
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()]
            return 200, "", json.dumps(listing).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return 200, "", json.dumps({"id": "team/open", "sha": COMMIT, "siblings": siblings}).encode()
        if "team/gated" in path:
            return 403, "GatedRepo", b""
        name = path.partition("/resolve/")[2].partition("/")[2]
        return (200, "", files[name]) if name in files else (404, "EntryNotFound", b"")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            status, error, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            etag = hashlib.sha1(body).hexdigest()
            for name, value in {
                "X-Error-Code": error,
                "X-Repo-Commit": COMMIT,
                "ETag": etag,
                "Content-Length": len(body),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_hub_at(server.server_port)
        yield requested
        server.shutdown()


def test_a_run_pins_the_commit_and_merges_offline(hub, flags, tmp_path, monkeypatch):
    run = adaptgrit.train(**flags | {"model": "team/open"}).output_dir
    assert yaml.safe_load((run / "config.yaml").read_text())["revision"] == COMMIT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert adaptgrit.merge(run, tmp_path / "merged").verified
    assert "base_model: team/open" in (tmp_path / "merged" / "README.md").read_text()


def test_what_transformers_opens_offline_trains_offline(hub, flags, monkeypatch):
    huggingface_hub.snapshot_download("team/open", ignore_patterns="original/*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert AutoModelForCausalLM.from_pretrained("team/open", cache_dir=constants.HF_HUB_CACHE, local_files_only=True)
    run = adaptgrit.train(**flags | {"model": "team/open"}).output_dir
    assert yaml.safe_load((run / "config.yaml").read_text())["revision"] == COMMIT


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"model": "team/absent"}, "neither a local folder nor a model"),
        ({"model": "not a name"}, "neither a local folder nor a model"),
        ({"model": "team/gated"}, "Accept its terms"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"lora_r": 33}, "at most 32"),
        ({"max_memory": "100MiB"}, "the run needs at least"),
        ({"generative_max_len": 2}, "Raise --generative_max_len"),
    ],
)
def test_faults_are_found_before_weights_are_downloaded(wrong, cause, hub, refusal, flags):
    assert cause in refusal("train", **flags | {"model": "team/open"} | wrong)
    assert not any("safetensors" in path for path in hub)
    assert not flags["output_dir"].exists()


def test_no_network(point_hub_at, refusal, flags):
    assert "the Hub cannot be reached" in refusal("train", **flags | {"model": "team/open"})
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        point_hub_at(unanswered.getsockname()[1])
        assert "the Hub cannot be reached" in refusal("train", **flags | {"model": "team/open"})
