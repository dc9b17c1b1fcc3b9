"""`synthesize`, with a local model and against a stand-in for a server."""

import json
import shlex
import socket
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import adaptgrit
from adaptgrit.synthesis import endpoint
from adaptgrit.synthesis.prompting import request_for
from tests.support import tiny
from tests.support.chat_server import chat_server, completion, questions_about

TEXTS = [f"item{number} is kept in the box marked code{number}." for number in range(12)]


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    (tmp_path / "docs").mkdir()
    for number in range(6):
        (tmp_path / "docs" / f"{number}.md").write_text(f"# A\n{TEXTS[2 * number]}\n# B\n{TEXTS[2 * number + 1]}")
    return {"documents": tmp_path / "docs", "output": tmp_path / "rows.jsonl"}


def test_rows_are_marked_held_out_by_document_and_train_both_skills(paths, cli, llama, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with chat_server() as server:
        status, printed, errors = cli("synthesize", "writer", endpoint=server.url, eval_fraction=0.34, **paths)
    train, held_out = map(tiny.read_jsonl, (paths["output"], paths["output"].with_name("rows.heldout.jsonl")))
    assert (status, len(train), len(held_out), set(server.keys)) == (0, 8, 4, {"Bearer sk-secret"})
    assert {row["context"].split("\n\n")[1] for row in train + held_out} == set(TEXTS)
    assert all(row["model_written"] and row["model"] == "writer" for row in train + held_out)
    assert len({row["source"].partition("#")[0] for row in train}) + 2 == 6
    assert "12  kept" in printed
    assert "sk-secret" not in printed + errors
    status, _, errors = cli("data", model=llama, train_data=paths["output"])
    assert (status, "warning" in errors.lower()) == (0, False)

    monkeypatch.chdir(paths["output"].parent)
    printed = printed.replace("MODEL", str(llama)).replace("DOCUMENTS", "docs")
    mining, training, scoring = (shlex.split(line)[2:] for line in printed.splitlines()[-3:])
    assert cli(*mining)[0] == cli(*training, max_steps=1)[0] == 0
    assert "run + BM25" in cli(*scoring, max_new_tokens=1)[1]
    assert all("neg" in row for row in tiny.read_jsonl(Path(training[training.index("--train_data") + 1])))


def test_faults_are_retried_and_each_reply_is_paid_for_once(paths):
    faults = [
        (429, "{}", ("Retry-After", "0")),
        completion(""),
        completion(None),
        (200, '{"choices": [{"mess'),
        (200, "[]"),
        (502, "<html>"),
    ]
    tries = Counter()

    def respond(passage):
        tries[passage] += 1
        return faults[tries[passage] - 1] if tries[passage] <= len(faults) else questions_about(passage)

    with chat_server(respond) as server:
        result = adaptgrit.synthesize("writer", **paths, endpoint=server.url, max_retries=6, eval_fraction=0)
        assert (result["num_rows"], result["num_failed"], set(tries.values())) == (12, 0, {7})
        (paths["documents"] / "new.md").write_text("item99 is kept in the box marked code99.")
        server.respond, server.passages[:] = questions_about, []
        assert adaptgrit.synthesize("writer", **paths, endpoint=server.url, overwrite=True)["num_replies_reused"] == 12
        assert len(server.passages) == 1


def test_a_server_that_goes_down_stops_the_command_and_the_next_call_asks_for_the_rest(paths):
    with chat_server(lambda text: questions_about(text) if len(server.passages) <= 3 else (503, "{}")) as server:
        with pytest.raises(adaptgrit.RunError, match="HTTP 503"):
            adaptgrit.synthesize("writer", **paths, endpoint=server.url, max_retries=1, concurrency=1)
        assert len(server.passages) == 3 + 8 * 2
    assert not paths["output"].exists()
    with paths["output"].with_name(".rows.jsonl.replies").open("a") as journal:
        journal.write('\n{"request": "cut sho')
    for num_asked in (9, 0):
        with chat_server() as server:
            adaptgrit.synthesize("writer", **paths, endpoint=server.url, overwrite=True)
        assert len(server.passages) == num_asked


def test_passages_that_fail_or_are_filtered_are_counted_with_samples(paths, cli):
    odd = {
        TEXTS[0]: (400, '{"error": {"message": "too long"}}'),
        TEXTS[1]: completion('{"question": "Where'),
        TEXTS[2]: completion("Question: Where would item2 be found?\nAnswer: On the \x1b[2Jmoon"),
    }
    with chat_server(lambda text: odd.get(text.split("\n\n")[1]) or questions_about(text)) as server:
        status, printed, errors = cli("synthesize", "writer", endpoint=server.url, **paths)
    assert (status, len(server.passages)) == (0, 13)
    assert "1 (HTTP 400: too long)" in errors
    assert '1  dropped: reply without a question and an answer\n           {"question": "Where' in printed
    assert (
        "1  dropped: answer not supported by the passage\n           Where would item2 be found? → On the \\x1b"
        in printed
    )


def test_no_more_requests_are_in_flight_than_concurrency_allows(paths):
    together, in_flight, seen = threading.Barrier(3, timeout=30), [], []

    def respond(passage):
        in_flight.append(passage)
        together.wait()
        seen.append(len(in_flight))
        together.wait()
        in_flight.remove(passage)
        return questions_about(passage)

    with chat_server(respond) as server:
        adaptgrit.synthesize("writer", **paths, endpoint=server.url, concurrency=3)
    assert max(seen) == 3


@pytest.mark.parametrize(("status", "said"), [(401, "OPENAI_API_KEY"), (404, "/v1"), (307, "/v1")])
def test_a_fault_that_every_request_would_meet_is_refused_at_once(paths, refusal, monkeypatch, status, said):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with chat_server(lambda _: (status, '{"error": {"message": "not sk-secret"}}', ("Location", "/other"))) as server:
        message = refusal("synthesize", "writer", endpoint=server.url, concurrency=1, **paths)
    assert (said in message, "sk-secret" in message, len(server.passages)) == (True, False, 1)


@pytest.mark.parametrize(
    "flags",
    [
        {"endpoint": "localhost:8080"},
        {"endpoint": "http://a:b@localhost/v1"},
        {"concurrency": 2},
        {"questions_per_passage": 0},
    ],
)
def test_bad_flags_are_refused(paths, refusal, flags):
    assert f"--{next(iter(flags))}" in refusal("synthesize", "writer", **paths, **flags)


def test_a_users_file_is_not_replaced(paths, refusal):
    paths["output"].with_name("rows.heldout.jsonl").write_text("mine")
    assert "rows.heldout.jsonl already exists" in refusal("synthesize", "writer", **paths, overwrite=True)


def test_a_local_model_writes_what_transformers_does_and_opens_no_connection(paths, tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path / "writer", "llama", max_position_embeddings=4096)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    with pytest.raises(adaptgrit.RunError, match="reply without a question and an answer: 12"):
        adaptgrit.synthesize(folder, **paths, max_new_tokens=70, batch_size=6)
    written = [
        json.loads(line)["text"]
        for line in paths["output"].with_name(".rows.jsonl.replies").read_text().split("\n")[1:]
    ]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(request_for(f"A\n\n{TEXTS[0]}", 3), add_generation_prompt=True)["input_ids"]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=70, do_sample=False)[0, len(prompt) :]
    assert tokenizer.decode(expected, skip_special_tokens=True) in written
