"""`synthesize`, with a local model and against a stand-in for a server."""

import json
import shlex
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import adaptgrit
from adaptgrit.inference.engine import Engine
from adaptgrit.rag.synthesis import endpoint
from adaptgrit.rag.synthesis.writers import request_for
from tests.support import tiny
from tests.support.chat_server import chat_server, completion, questions_about

TEXTS = [f"item{number} is kept in the box marked code{number}." for number in range(12)]


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_WAIT_SECONDS", 0)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    (tmp_path / "docs").mkdir()
    for number in range(6):
        (tmp_path / "docs" / f"{number}.md").write_text(f"# A\n{TEXTS[2 * number]}\n# B\n{TEXTS[2 * number + 1]}")
    return {"documents": tmp_path / "docs", "output": tmp_path / "rows.jsonl"}


def test_rows_are_marked_held_out_by_document_and_train_both_skills(paths, cli, llama, monkeypatch):
    monkeypatch.setenv("ADAPTGRIT_ENDPOINT_KEY", "sk-secret")
    with chat_server() as server:
        status, printed, errors = cli("synthesize", "writer", endpoint=server.url, eval_fraction=0.34, **paths)
    train, held_out = map(tiny.read_jsonl, (paths["output"], paths["output"].with_name("rows.heldout.jsonl")))
    assert (status, len(train), len(held_out), set(server.keys)) == (0, 6, 6, {"Bearer sk-secret"})
    assert {row["context"].split("\n\n")[1] for row in train + held_out} == set(TEXTS)
    assert all(row["model_written"] and row["model"] == "writer" for row in train + held_out)
    assert len({row["source"].partition("#")[0] for row in train}) == 3
    assert "12  kept" in printed
    assert "sk-secret" not in printed + errors
    status, _, errors = cli("data", model=llama, train_data=paths["output"])
    assert (status, "warning" in errors.lower()) == (0, False)

    monkeypatch.chdir(paths["output"].parent)
    printed = printed.replace("MODEL", str(llama)).replace("DOCUMENTS", "docs")
    mining, training, evaluating = (shlex.split(line)[2:] for line in printed.splitlines()[-3:])
    assert cli(*mining)[0] == cli(*training, max_steps=1)[0] == 0
    assert "run + BM25" in cli(*evaluating, max_new_tokens=1)[1]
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
        # The last is the request that tests the server.
        assert len(server.passages) == 3 + 8 * 2 + 1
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


@pytest.mark.parametrize(("status", "said"), [(401, "ADAPTGRIT_ENDPOINT_KEY"), (404, "/v1"), (307, "/v1")])
def test_a_fault_that_every_request_would_meet_is_refused_at_once(paths, refusal, monkeypatch, status, said):
    monkeypatch.setenv("ADAPTGRIT_ENDPOINT_KEY", "sk-secret")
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


def test_openais_key_and_its_other_settings_go_to_no_other_server(paths, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: secret")
    with chat_server() as server:
        adaptgrit.synthesize("writer", **paths, endpoint=server.url)
    assert "secret" not in "".join(server.headers)
    # Ollama reads only this name.
    assert server.requests[0]["max_tokens"] == 4096


@pytest.mark.parametrize("fraction", [0.01, 0.4])
def test_a_document_stays_on_its_side_as_more_are_written_for(fraction, paths):
    sides = {}
    with chat_server() as server:
        for count in (4, 12, 30):
            for number in range(12, count):
                (paths["documents"] / f"{number}.md").write_text(
                    f"item{number} is kept in the box marked code{number}."
                )
            options = {"max_passages": count, "eval_fraction": fraction, "overwrite": True}
            result = adaptgrit.synthesize("writer", **paths, endpoint=server.url, **options)
            for side in ("output", "held_out"):
                for row in tiny.read_jsonl(Path(result[side])):
                    assert sides.setdefault(row["source"].partition("#")[0], side) == side


def test_what_was_no_question_is_asked_for_again(paths):
    with chat_server(lambda _: completion("Warming up, please wait")) as server:
        with pytest.raises(adaptgrit.RunError):
            adaptgrit.synthesize("writer", **paths, endpoint=server.url)
        server.respond = questions_about
        assert adaptgrit.synthesize("writer", **paths, endpoint=server.url, eval_fraction=0)["num_rows"] == 12


def test_a_local_writer_with_other_weights_is_asked_again(paths, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(Engine, "generate_ids", lambda _, prompts, __: asked.extend(prompts) or [[5]] * len(prompts))
    for size in (64, None, 32):
        if size:
            tiny.save_model(tmp_path / "writer", "llama", intermediate_size=size)
        with pytest.raises(adaptgrit.RunError):
            adaptgrit.synthesize(tmp_path / "writer", **paths, max_passages=2)
    assert len(asked) == 4


@pytest.mark.parametrize("status", [400, 500])
def test_passages_that_a_server_never_takes_do_not_stop_the_others(status, paths):
    def respond(passage):
        return (status, "{}") if any(text in passage for text in TEXTS[:10]) else questions_about(passage)

    with chat_server(respond) as server:
        options = {"concurrency": 1, "max_retries": 0, "eval_fraction": 0, "overwrite": True}
        for _ in range(2):
            assert adaptgrit.synthesize("writer", **paths, endpoint=server.url, **options)["num_rows"] == 2


def test_the_timeout_is_for_the_whole_reply(paths):
    def drip(listener):
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 60\r\n\r\n")
            for _ in range(60):
                time.sleep(0.05)
                connection.sendall(b" ")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, args=[listener], daemon=True).start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with pytest.raises(adaptgrit.RunError, match="no reply within --timeout"):
            adaptgrit.synthesize("writer", **paths, endpoint=address, timeout=0.5, max_retries=0, max_passages=1)


def test_a_loaded_model_writes_about_rows_from_python(llama, paths, monkeypatch):
    reply = tiny.build_tokenizer().encode("Question: Which word ends my item0 note?\nAnswer: code0")
    monkeypatch.setattr(Engine, "generate_ids", lambda _, prompts, __: [reply] * len(prompts))
    result = adaptgrit.synthesize(adaptgrit.load(llama), [{"id": "a", "text": TEXTS[0]}], paths["output"])
    (row,) = tiny.read_jsonl(paths["output"])
    assert (row["model"], row["source"]) == (str(llama), "<rows from Python>#a")
    assert json.loads(json.dumps(result)) == result


def test_only_an_endpoint_needs_the_openai_package(paths, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    for name in ("endpoint", "synthesize", "writers"):
        monkeypatch.delitem(sys.modules, f"adaptgrit.rag.synthesis.{name}", raising=False)
        monkeypatch.delattr(f"adaptgrit.rag.synthesis.{name}", raising=False)
    with chat_server() as server:
        assert "--endpoint needs openai" in refusal("synthesize", "writer", endpoint=server.url, **paths)
