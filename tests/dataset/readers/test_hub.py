"""Hub data sets, from a stand-in for the Hub on 127.0.0.1 and from a folder put in place of one."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import pytest

from tests.dataset.support import FORMS

COMMIT = "c" * 40
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: "en/train-*"}
  - {split: validation, path: en/validation.jsonl}
- config_name: de
  data_files:
  - {split: train, path: de/train.parquet}
---
"""
FILES = {
    "README.md": CARD.encode(),
    "en/train-0.jsonl": b'{"text": "1.50"}\n{"text": 2.50}\n',
    "en/train-1.jsonl": b'{"text": "null"}\n{"text": "2024-03-01"}\n',
    "en/validation.jsonl": b'{"text": "held out"}\n',
    "de/train.parquet": FORMS["rows.parquet"]([{"text": "eins"}, {"text": "zwei"}]),
}
TRAIN = ["1.50", "2.50", "null", "2024-03-01"]
ENTRIES = {path.partition("/")[0]: {"type": "directory", "size": 0} for path in FILES if "/" in path}
ENTRIES |= {path: {"type": "file", "size": len(content)} for path, content in FILES.items()}


class Hub(BaseHTTPRequestHandler):
    """Serves FILES as the data set acme/notes."""

    def answer(self):
        url = urlsplit(self.path)
        path, posted = unquote(url.path), self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        entries = [{"path": name, "oid": COMMIT, **entry} for name, entry in ENTRIES.items()]
        if "/acme/notes" not in path:
            return self.send(b"", "RepoNotFound")
        if match := re.search("/resolve/[^/]+/(.+)", path):
            return self.send(FILES[match[1]]) if match[1] in FILES else self.send(b"", "EntryNotFound")
        if match := re.search("/tree/[^/]+/?(.*)", path):
            depth = ".+" if "recursive=true" in url.query.lower() else "[^/]+"
            value = [entry for entry in entries if re.fullmatch(f"{match[1]}/{depth}".lstrip("/"), entry["path"])]
            if not value:
                return self.send(b"", "EntryNotFound")
        elif "/paths-info/" in path:
            value = [entry for entry in entries if entry["path"] in parse_qs(posted)["paths"]]
        else:
            value = {"id": "acme/notes", "sha": COMMIT}
        return self.send(json.dumps(value).encode())

    do_GET = do_HEAD = do_POST = answer

    def send(self, content, error=None):
        self.send_response(404 if error else 200)
        headers = {"Content-Length": len(content), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def test_configs_splits_and_slices_over_http(tmp_path):
    expected = {
        ("acme/notes:en", "train"): TRAIN,
        ("acme/notes:en@train[1:3]", "train"): TRAIN[1:3],
        ("acme/notes:de[50%:]", "train"): ["zwei"],
        ("acme/notes:en", "held_out"): ["held out"],
        ("acme/notes", "train"): r"needs one of its configs: .*'en', 'de'.*\nName it, as in acme/notes:CONFIG\.$",
        ("acme/notes:fr", "train"): r"needs one of its configs: .*'en', 'de'",
        ("acme/notes:en@test", "train"): r"its splits are: train, validation\.\nName one, as in acme/notes:en@train\.$",
        ("acme/other", "train"): r"the Hub gave no data set of that name .*\nCheck the spelling",
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not re.match("HF_|.*(?i:proxy)$", name)}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        command = [sys.executable, Path(__file__).with_name("hub_client.py"), json.dumps(list(expected))]
        try:
            output = subprocess.check_output(command, env=environment, cwd=tmp_path, timeout=120)
        finally:
            server.shutdown()
    for (case, wanted), found in zip(expected.items(), json.loads(output), strict=True):
        assert re.search(wanted, found) if isinstance(wanted, str) else found == wanted, (case, found)


@pytest.fixture
def hub_folder(write, monkeypatch, tmp_path):
    for name, content in FILES.items():
        write(f"hub/{name}", content)
    load = datasets.load_dataset_builder
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda _, config: load(str(tmp_path / "hub"), config, cache_dir=tmp_path)
    )


@pytest.mark.usefixtures("hub_folder")
def test_a_hub_split_is_one_source_whose_text_stays_as_typed(dump, preview):
    assert dump("acme/notes:en@train[:3]") == [{"text": text} for text in TRAIN[:3]]
    report = preview("acme/notes:en", eval_data="acme/notes:en")
    assert [(source["name"], source["rows"]) for source in report["sources"]] == [("acme/notes:en", 4)]
    assert report["eval_sources"][0]["rows"] == 1


@pytest.mark.usefixtures("hub_folder")
def test_a_bad_row_of_a_hub_split_names_its_file(refused, write):
    write("hub/en/train-1.jsonl", [{"text": "a"}, {"text": ""}])
    assert 'acme/notes:en, train-1.jsonl, line 2: "text" is empty' in refused("acme/notes:en")
