"""Runs each page's commands and programs in order, on tiny models and on files with the names that the page uses."""

import dataclasses
import re
import shlex
import shutil
import subprocess
import tomllib

import httpx
import pytest
import transformers

from adaptgrit.config.commands import ServeConfig
from adaptgrit.config.flags import from_keywords
from adaptgrit.serving import server
from tests.inference.test_external import save_bert
from tests.support import tiny
from tests.support.chat_server import chat_server
from tests.support.reference import cases
from tests.test_docs import PAGES, ROOT, blocks_of, shell_lines_of

# These install or test the project, so a test below checks only that their targets and extras exist.
SETUP = re.compile(r"pip install |make ")
# tests/export/test_real_tools.py runs the line that has the second mark.
MARKED = re.compile(r"# not tested: needs |# tested where llama.cpp is installed")
MODEL_NAMES = r"HuggingFaceTB/\S+|Qwen/\S+|\bMODEL\b|\bBASE\b"


def commands_of(page):
    return [line for line in shell_lines_of(page) if not SETUP.match(line) and not MARKED.search(line)]


def test_no_block_of_commands_escapes_these_tests():
    for page in PAGES:
        assert set(re.findall(r"(?m)^```(.*)", page.read_text())[::2]) <= {"sh", "python", "json", "jsonl", "text"}


def test_the_make_targets_and_the_extras_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    targets = set(" ".join(re.findall(r"(?m)(?:^|`)make ((?:[a-z][a-z0-9-]* ?)+)", text)).split())
    assert {"demo", "test"} < targets
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
    extras = {extra for names in re.findall(r'pip install "\.\[(.*)]"', text) for extra in names.split(",")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {"serve"} < extras <= set(project["optional-dependencies"])


@pytest.fixture
def workplace(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "pairs": tiny.pair_rows(24),
        "rows": tiny.pair_rows(24) + tiny.chat_rows(8),
        "new": tiny.pair_rows(12, 1) + tiny.chat_rows(8, 1),
    }
    files |= {"chats": tiny.chat_rows(32), "heldout": tiny.pair_rows(6, 2) + tiny.chat_rows(2, 2)}
    files |= {"gsm8k": [{"question": "how", "answer": "#### 4"}]}
    for name, rows in files.items():
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
    tiny.write_jsonl(tmp_path / "math.json", [{"query": row["query"], "response": "lamp"} for row in files["pairs"]])
    texts = [row["pos"][0] for row in tiny.pair_rows(12, 3)]
    tiny.write_jsonl(
        tmp_path / "rows.heldout.jsonl",
        [{"question": "Which lamp does basil need in winter?", "context": texts[0], "answer": "lamp"}],
    )
    for folder in ("manuals", "beir_folder", "beir_folder/qrels"):
        (tmp_path / folder).mkdir()
    contents = {f"manuals/{number}.md": f"Page{number} {text} end{number}." for number, text in enumerate(texts)}
    contents |= {f"manuals/long{number}.md": " ".join(texts[number:]) for number in range(2)}
    tiny.write_jsonl(
        tmp_path / "questions.jsonl", [{"query": f"why {n}", "pos": [contents["manuals/0.md"]]} for n in range(39)]
    )
    contents |= {
        "passages.txt": "\n".join([*texts, files["heldout"][0]["pos"][0]]),
        "prompts.txt": "why\nhow",
        "chats.csv": "instruction,output\nwhy,lamp",
        "sft.yaml": f"model_name_or_path: {llama}\ndataset_name: chats.jsonl\nper_device_train_batch_size: 4",
        "beir_folder/corpus.jsonl": '{"_id": "d", "text": "lamp"}',
        "beir_folder/queries.jsonl": '{"_id": "q", "text": "why"}',
        "beir_folder/qrels/test.tsv": "query-id\tcorpus-id\tscore\nq\td\t1",
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    return tmp_path


@pytest.mark.parametrize(
    "page",
    cases([page for page in PAGES if commands_of(page)], keep=[ROOT / "README.md"]),
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_pages_commands_run(page, workplace, llama, trained, cli, monkeypatch):
    text, answers = "\n".join(commands := commands_of(page)), []
    if not re.search(r"--output_dir run\b", text) or "--resume" in text:
        shutil.copytree(trained, workplace / "run")
    if not re.search(r"--output_dir merged\b", text):
        shutil.copytree(trained / "merged", workplace / "merged")
    if "--output rows.jsonl" in text:
        (workplace / "rows.jsonl").unlink()
        (workplace / "rows.heldout.jsonl").unlink()

    def serve_once(config):
        with server.running_server(dataclasses.replace(config, port=0)) as running:
            for route, body in re.findall(r"curl \S+/v1(\S+) -d '(.*)'", text):
                answers.append(httpx.post(running.url + route, content=body, timeout=60).json()["answer"])
            assert httpx.get(f"{running.url}/models").is_success

    monkeypatch.setattr(server, "serve_until_stopped", serve_once)
    with chat_server() as writer:
        stand_ins = {
            r"synthesize (?!spans)\S+( --endpoint \S+)?": f"synthesize NAME --endpoint {writer.url}",
            MODEL_NAMES: str(llama),
            r"sentence-transformers/\S+": save_bert(workplace / "encoder", transformers.BertModel),
            r"cross-encoder/\S+": save_bert(workplace / "reranker", transformers.BertForSequenceClassification),
        }
        for line in (line for line in commands if not line.startswith("curl")):
            for pattern, stand_in in stand_ins.items():
                line = re.sub(pattern, stand_in, line)
            program, *words = shlex.split(line, comments=True)
            if words[0] == "train" and "--resume" not in words and words[-1] == "run":
                shutil.rmtree(workplace / "run", ignore_errors=True)
            status, _, errors = cli(*words)
            assert (program, status) == ("adaptgrit", 0), f"{line}\n{errors}"
    assert len(answers) == text.count("curl")


@pytest.mark.parametrize(
    "page",
    cases([page for page in PAGES if blocks_of(page, "python")], keep=[ROOT / "docs" / "using.md"]),
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_a_pages_programs_run(page, workplace, llama, trained, capsys):
    shutil.copytree(trained, workplace / "run")
    shutil.copytree(trained / "merged", workplace / "merged")
    with server.running_server(from_keywords(ServeConfig, model="merged", port=0)) as running:
        for block in blocks_of(page, "python"):
            names = {}
            exec(re.sub(MODEL_NAMES, str(llama), block).replace("http://127.0.0.1:8000/v1", running.url), names)
            assert names.keys() & {"model", "run", "reply"}
    assert ("generated_text" in capsys.readouterr().out) == (page.name == "serving.md")
