"""Bad rows stop the run with their file, line, field and remedy, or are left out and counted."""

import json

import pytest

from tests.dataset.support import FORMS, as_jsonl, assistant, chat, numbered_pairs, pair, user


def asked(content):
    return {"messages": [user(content), assistant("a")]}


def answered(content, **details):
    return {"messages": [user("q"), assistant(content, **details)]}


BAD_ROWS = [
    ('{"query": "q", ', "not valid JSON at column 14", "Write one JSON object per line"),
    ('"words"', "the row is text", "Make it an object"),
    ({"query": "q", "pos": []}, '"pos" is empty, so the query has nothing to match', "Give it at least one passage"),
    ({"query": None, "pos": ["p"]}, '"query" is empty', "Give it some text"),
    ({"query": ["a", "b", "c"], "pos": ["p"]}, '"query" is a list of 3 items', "[instruction, text]"),
    ({"query": "q", "pos": ["p"], "neg": [{"id": 4}]}, 'a passage in "neg" is empty', "Give it some text"),
    ({"pos": ["p"]}, '"query" is missing beside "pos"', 'Use "query" and "pos"'),
    ({"title": "t", "body": "b"}, 'the columns ("title", "body") match no', "--dataset_field title body"),
    ({"text": "t", "summary": "s"}, 'the columns ("text", "summary") match no', "--dataset_field"),
    ({"query": "q", "Query": "r", "pos": "p"}, 'two fields named "query"', "Rename or remove one"),
    ({"anchor": "q", "positive": "p", "label": 0.4}, '"label" is 0.4', "--score_threshold"),
    ('{"text": "a\\ud83d"}', '"text" has a broken character at position 2', "Fix it"),
    ({"instruction": "do", "output": {"a": 1}}, '"output" is an object', "Make it text"),
    ({"instruction": "do", "output": "a", "history": ["q"]}, '"history" is not a pair', "[instruction, reply]"),
    ({"messages": []}, '"messages" is empty', "a question and a reply"),
    ({"messages": "hello"}, '"messages" is text', "Make it a list"),
    ({"messages": [user("q")]}, "no reply from the assistant", "Add one"),
    ({"messages": [{"content": "q"}]}, 'message 1 of "messages" has no role', "Use system, user, assistant or tool"),
    ({"conversations": [{"from": "bob", "value": "q"}]}, 'has the unknown role "bob"', "Use system, user"),
    (answered(" "), 'message 2 of "messages" is an empty reply', '"weight": 0'),
    (answered("a", weight="0.5\n1"), 'has the weight "0.5 1"', "Use 1 to train on a reply"),
    (answered("", tool_calls=[{"name": "f", "arguments": "{a"}]), "the arguments of a tool call", "a JSON object"),
    (asked([{"type": "image_url", "image_url": "a.png"}]), 'a part of type "image_url"', "Remove the part"),
    (asked([{"image": "a.png"}, {"text": "q"}]), 'has a part with no "text"', "Make it text"),
    (asked([{"type": ["text"], "text": "q"}]), "the type of a part", "Make it text"),
    (chat("q", "a") | {"images": ["a.png"]}, 'the row has "images"', "Remove such rows"),
    ({"prompt": "q", "chosen": "a", "rejected": "b"}, '"chosen" marks preference data', "Keep the good replies"),
    ({"prompt": "q", "completion": "a", "label": False}, '"label" marks preference data', "Keep the good replies"),
    (chat("q", "a") | {"label": False}, '"label" marks preference data', "Keep the good replies"),
    (chat("q", "a") | {"tools": [{"name": "level"}]}, "leaves out the conversation's tools", "--chat_template"),
    (pair(["lamp " * 300, "q"], "p"), "leave none for the text", "--query_max_len"),
]
LINES = [row if isinstance(row, str) else json.dumps(row) for row, _, _ in BAD_ROWS]


@pytest.mark.parametrize("number", range(len(BAD_ROWS)), ids=[cause for _, cause, _ in BAD_ROWS])
def test_a_bad_row_is_named(number, refused, write):
    path = write("rows.jsonl", as_jsonl([pair("q", "p")]) + f"\n{LINES[number]}\n")
    first, second = refused(path).splitlines()
    assert first.startswith(f"error: {path}, line 3: ")
    assert BAD_ROWS[number][1] in first
    assert BAD_ROWS[number][2] in second
    assert second.endswith(", or pass --skip_bad_rows to leave such rows out (1 of 2 here).")


def test_bad_rows_are_skipped_and_counted(dump, preview, refused, write):
    good = numbered_pairs(2)
    path = write("rows.jsonl", "\n".join([json.dumps(good[0]), *LINES, json.dumps(good[1])]))
    assert dump(path, skip_bad_rows=True) == good
    (source,) = preview(path, skip_bad_rows=True)["sources"]
    assert (source["rows"], source["dropped"]) == (len(LINES) + 2, {"bad row": len(LINES)})
    assert source["first_bad_row"].startswith("line 2: not valid JSON")
    # The store that skipping made is no licence to skip.
    assert f"({len(LINES)} of {len(LINES) + 2} here)" in refused(path)


def test_the_count_covers_rows_past_the_first_fault(refused, write):
    rows = numbered_pairs(2500)
    rows[811]["pos"] = rows[2400]["pos"] = []
    message = refused(write("rows.jsonl", rows))
    assert "line 812" in message
    assert "(2 of 2,500 here)" in message


@pytest.mark.parametrize(
    ("name", "place"), [("rows.csv", "line 3"), ("indented.json", "line 9 (row 2)"), ("rows.parquet", "row 2")]
)
def test_the_place_suits_the_form(name, place, refused, write):
    assert f'{name}, {place}: "query" is empty' in refused(write(name, FORMS[name]([pair("q", "p"), pair("", "p")])))


def test_a_file_of_bad_rows_cannot_be_skipped(refused, write):
    assert "--skip_bad_rows" not in refused(write("rows.jsonl", [{"body": "b"}]), skip_bad_rows=True)


def test_a_bad_row_stops_training_before_the_weights_are_needed(refusal, weightless, write, tmp_path):
    path = write("rows.jsonl", [pair("", "p")])
    assert "line 1" in refusal("train", model=weightless, train_data=path, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_rows_that_lose_every_label_are_dropped_or_refused(preview, refused, write):
    rows = [chat("lamp " * 50, "a"), chat("q", "a")]
    (source,) = preview(rows, generative_max_len=30)["sources"]
    assert (source["conversations"], source["dropped"]) == (1, {"no reply within --generative_max_len": 1})
    assert "Raise --generative_max_len" in refused(write("rows.jsonl", rows[:1]), generative_max_len=30)


@pytest.mark.parametrize(
    ("name", "line"), [("rows.jsonl", 2), ("rows.csv", 3), ("indented.json", 9), ("rows.parquet", 2)]
)
def test_results_give_the_line_on_which_a_row_begins(name, line, job_of, write):
    path = write(name, FORMS[name](numbered_pairs(2)))
    (part,) = job_of(f"{path}[1:]").data.train.parts
    assert part.locate(part.pairs[0]) == {"file": f"{path}[1:]", "line": line, "row": 1}


def test_only_conversations_over_the_limit_count_as_too_long(job_of):
    rows = [chat("lamp " * 50, "a"), chat("q", "a"), answered("a", weight=0)]
    (part,) = job_of(rows, generative_max_len=30).data.train.parts
    assert (part.store.summary.num_too_long, part.store.summary.dropped.total()) == (1, 2)
