"""One set of rows, in every layout and every file form, is one set of examples."""

import json
import re
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dataset.support import FORMS, as_jsonl, assistant, chat, pair, read_examples, user

EXCHANGES = [("Price, in €?", "1.50"), ('Say "null"; twice', "null\r\n\tnull "), ("007", "2024-03-01")]
TRIPLES = [(*exchange, f"[{number}] no") for number, exchange in enumerate(EXCHANGES)]
CHAT_LAYOUTS = {
    "messages": chat,
    "parts": lambda q, a: {"messages": [user([{"type": "text", "text": q}]), assistant([{"type": "text", "text": a}])]},
    "ShareGPT": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "Alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "TRL": lambda q, a: {"prompt": [user(q)], "completion": [assistant(a)]},
    "gritlm turns": lambda q, a: {"text": [q, a]},
    "own exchange": lambda q, a: {"Ticket": q, "Our reply": a},
}
PAIR_LAYOUTS = {
    "gritlm": pair,
    "strings": lambda q, p, n: {"query": q, "pos": p, "neg": n},
    "Tevatron": lambda q, p, n: {
        "query": q,
        "positive_passages": [{"docid": "1", "title": "", "text": p}],
        "negative_passages": [{"docid": "2", "title": "", "text": n}],
    },
    "sentence-transformers": lambda q, p, n: {"anchor": q, "positive": p, "negative": n},
    "numbered": lambda q, p, n: {"negative_1": n, "positive": p, "anchor": q},
    "ms-swift": lambda q, p, n: {
        "messages": [user(q)],
        "positive_messages": [[user(p)]],
        "negative_messages": [[user(n)]],
    },
    "own triple": lambda q, p, n: {"search": q, "hit": p, "miss": n},
}
FLAGS = {
    "own exchange": {"dataset_field": ["Ticket", "Our reply"]},
    "own triple": {"retrieval_field": ["search", "hit", "miss"]},
}


def rows_and_examples(layout):
    make, standard, texts = (
        (CHAT_LAYOUTS[layout], chat, EXCHANGES) if layout in CHAT_LAYOUTS else (PAIR_LAYOUTS[layout], pair, TRIPLES)
    )
    return [make(*row) for row in texts], [standard(*row) for row in texts]


@pytest.mark.parametrize("layout", [*CHAT_LAYOUTS, *PAIR_LAYOUTS])
def test_every_layout_in_every_form_gives_the_same_dump(layout, preview, write, tmp_path):
    rows, examples = rows_and_examples(layout)
    sources = [*(write(name, form(rows)) for name, form in FORMS.items()), rows, datasets.Dataset.from_list(rows)]
    preview(*sources, dump=tmp_path / "dump", **FLAGS.get(layout, {}))
    assert (tmp_path / "dump").read_bytes() == as_jsonl(examples).encode() * len(sources)


def test_raw_text_keeps_its_form_in_every_file_form(dump, write):
    rows = [{"prompt": "1 + 1 =", "completion": " 2"}, {"text": '["a JSON list", 1]'}]
    assert dump(*(write(name, form(rows)) for name, form in FORMS.items())) == rows * len(FORMS)


def test_layouts_may_share_a_table(dump, write):
    rows = [pair("q", "p", "n"), chat("why", "so"), {"text": "raw"}]
    for name in ("rows.jsonl", "rows.csv", "rows.parquet"):
        assert dump(write(name, FORMS[name](rows))) == rows


def test_dump_is_in_input_order_whole_and_without_rows_left_out(dump):
    rows = [chat("a", "b"), pair("lamp " * 50, "p"), chat("lamp " * 50, "cut off"), {"query": "q"}, pair("q", "r")]
    assert dump(rows, query_max_len=4, generative_max_len=30, skip_bad_rows=True) == [rows[0], rows[1], rows[4]]


def test_dump_replaces_no_file(refused, write):
    path = write("rows.jsonl", [chat("a", "b")])
    assert "already exists" in refused(path, dump=path)
    assert json.loads(path.read_text()) == chat("a", "b")


TRICKY = ["1.50", "null", "NaN", "007", "1e5", "2024-03-01", "True", '"', "a\rb", "a\u2028b", "\ufeffa", " a ", "\\n"]
TEXTS = st.sampled_from(TRICKY) | st.text(st.characters(codec="utf-8"), max_size=20).filter(str.strip)
ROWS = st.lists(st.builds(pair, TEXTS, TEXTS, TEXTS), min_size=1, max_size=3) | st.lists(
    st.builds(lambda q, a: {"prompt": q, "completion": a}, TEXTS, TEXTS) | st.builds(chat, TEXTS, TEXTS),
    min_size=1,
    max_size=3,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(rows=ROWS, name=st.sampled_from(list(FORMS)))
def test_any_text_survives_any_form(tmp_path_factory, rows, name):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(FORMS[name](rows))
    assert read_examples(path) == rows


def test_the_manual_has_a_row_that_loads_for_each_layout(preview, write):
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
    rows = "".join(re.findall(r"```jsonl\n(.*?)```", page, re.DOTALL))
    (source,) = preview(write("rows.jsonl", rows), chat_template="qwen2_5")["sources"]
    assert source["layouts"] == {
        "grounded": 2,
        "query/pos": 4,
        "Tevatron": 1,
        "sentence-transformers": 1,
        "ms-swift": 1,
        "messages": 4,
        "ShareGPT": 1,
        "Alpaca": 1,
        "prompt/completion": 2,
        "text": 2,
    }
    assert (source["pairs"], source["conversations"], source["dropped"]) == (9, 12, {})
