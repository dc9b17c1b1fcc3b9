"""`adaptgrit data`, and the short form that `train` prints."""

import json

import pytest

from tests.dataset.support import chat, pair


@pytest.fixture
def arguments(llama, write):
    # With its BOS, the query of n words is n + 1 tokens.
    pairs = [pair(" the" * count, f" root{count}") for count in range(1, 101)]
    chats = [chat("why", "so"), chat("why", "so"), chat(" lamp" * 60, "lost"), {"messages": []}]
    return {
        "model": llama,
        "train_data": [write("pairs.jsonl", pairs), write("chats.jsonl", chats)],
        "eval_data": write(
            "held.jsonl", [pair(" the", "new"), pair("new", " root2"), chat("why", "so"), chat("a", "b")]
        ),
        "query_max_len": 96,
        "generative_max_len": 40,
        "skip_bad_rows": True,
    }


def test_json(cli, arguments):
    status, output, _ = cli("data", "--json", **arguments, batch_size=32)
    report = json.loads(output)
    pairs, chats = report.pop("sources")
    assert (status, report.pop("eval_sources")[0]["rows"]) == (0, 4)
    assert report == {
        "mode": "unified",
        "steps_per_epoch": 4,
        "num_steps": 4,
        "stop_tokens": ["<|im_end|>"],
        "eval_overlap": {"queries": 1, "passages": 1, "conversations": 1},
        "contradictions": [],
    }
    assert (pairs["layouts"], pairs["rows"], pairs["pairs"]) == ({"query/pos": 100}, 100, 100)
    assert pairs["lengths"]["query"] == {"min": 2, "p50": 51, "p90": 91, "p99": 100, "max": 101}
    assert (pairs["truncated"], pairs["dropped"], pairs["duplicates"]) == ({"query": 5}, {}, 0)
    assert pairs["samples"][0] == {"kind": "query", "spans": [{"text": "<s> the", "marked": True}]}
    assert (chats["rows"], chats["conversations"], chats["duplicates"]) == (4, 2, 1)
    assert chats["dropped"] == {"no reply within --generative_max_len": 1, "bad row": 1}
    assert chats["samples"][0]["spans"] == [
        {"text": "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n", "marked": False},
        {"text": "so<|im_end|>", "marked": True},
    ]


@pytest.mark.parametrize("width", [60, 120])
def test_text_fits_and_needs_no_colour(width, cli, arguments, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    _, output, _ = cli("data", **arguments)
    assert "\x1b" not in output
    assert max(len(line) for line in output.splitlines() if ".jsonl" not in line) <= width
    words = " ".join(output.split())
    for expected in (
        "100 rows give 100 pairs (query/pos); 5 cut by --query_max_len.",
        "query 2 51 91 100 101",
        "1 left out (no reply within --generative_max_len); 1 left out (bad row); 1 repeated.",
        'The first bad row is line 4: "messages" is empty.',
        "<|im_start|>assistant\\n ⟦so<|im_end|>⟧",
        "Held out but also trained on: 1 query, 1 passage, 1 conversation.",
        "Replies end in <|im_end|>.",
    ):
        assert expected in words


def test_rows_cannot_draw_on_the_terminal(cli, weightless, write):
    _, output, _ = cli("data", model=weightless, train_data=write("rows.jsonl", [{"text": "[red]a\x1b[2J:smile:"}]))
    assert "⟦[red]a\\x1b[2J:smile:<|endoftext|>⟧" in output


def test_a_long_sample_is_cut_between_words(cli, weightless, write):
    _, output, _ = cli("data", model=weightless, train_data=write("rows.jsonl", [{"text": "abcdefgh " * 40 + "z"}]))
    sample = output[output.index("⟦") + 1 : output.index("⟧")]
    assert set(sample.split()) == {"abcdefgh", "…", "z<|endoftext|>"}


def test_train_prints_the_short_form(cli, arguments, tmp_path):
    status, _, errors = cli("train", **arguments, output_dir=tmp_path / "run", max_steps=1, lora_r=2)
    assert status == 0
    assert "pairs.jsonl: 100 pairs (query/pos); 5 cut by --query_max_len." in errors
    assert "warning: --eval_data shares 1 query, 1 passage, 1 conversation with --train_data" in errors
