"""Every column and key is used or named, and each error's remedy works when it is pasted."""

import json
import re
import shlex
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import adaptgrit
from adaptgrit.cli.main import run_command
from adaptgrit.config.settings import ReadingConfig
from adaptgrit.dataset.examples import BadRow, Row
from adaptgrit.dataset.layouts import grounded, pairs
from adaptgrit.dataset.layouts.detection import LayoutReader
from adaptgrit.dataset.report import describe_columns, summarise_columns
from adaptgrit.dataset.summary import Summary
from tests.dataset.layouts.test_grounded import SPELLINGS
from tests.dataset.layouts.test_layouts import CASES
from tests.dataset.support import assistant, chat, pair, read_examples, user
from tests.support import tiny

VALID_ROWS = [row for row, _ in CASES.values()] + list(SPELLINGS.values()) + [{"prompt": "a", "completion": "b"}]
KNOWN_NAMES = [*grounded.QUESTIONS, *grounded.CONTEXTS, *grounded.ANSWERS, *pairs.LABELS, "score", "id", "title"]
KNOWN_NAMES += ["system", "text", "name", "thinking", "value", "prompt", "neg", "type", "rejected_response", "Notes 2"]
ADDED = "zebra crossing"


def objects_in(value):
    """The row, and each message and passage in it. A tool's schema and a call's arguments are passed on whole."""
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if key not in ("tools", "arguments")]
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)


@settings(derandomize=True, database=None, deadline=None, max_examples=1500, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(VALID_ROWS), st.sampled_from(KNOWN_NAMES) | st.from_regex(r"[a-zé]{3,8}", fullmatch=True), st.data()
)
def test_an_added_column_is_in_the_example_or_is_named(valid, name, data):
    row, summary = json.loads(json.dumps(valid)), Summary()
    target = data.draw(st.sampled_from(list(objects_in(row))))
    if name in map(str.lower, target):
        return
    target[name] = ADDED
    try:
        examples = LayoutReader().read_examples(Row("line 1", row), summary)
        ignored = [line for line in summarise_columns(describe_columns(summary, ReadingConfig())) if "Ignored" in line]
        output = json.dumps([example.to_json() for example in examples]), "".join(ignored)
    except BadRow as refusal:
        output = "", refusal.cause
    assert ADDED in output[0] or name in output[1] or ADDED in output[1], output


def test_data_and_train_list_the_columns_and_warn_of_the_unexpected(cli, flags, write):
    rows = [
        {"ID": n, "Hint": "x", "messages": [user("q") | {"name": "Ann"}, assistant("a", loss=True)]} for n in (1, 2)
    ]
    flags |= {"train_data": write("rows.jsonl", rows), "max_steps": 1}
    for command in ("data", "train"):
        printed = " ".join("".join(cli(command, **flags)[1:]).split())
        assert "Used: messages as messages, messages.loss as loss mark. Ignored: ID, Hint, messages.name." in printed
        assert "If that is as intended, pass --ignore_columns Hint messages.name." in printed
    assert "warning" not in cli("data", **flags, ignore_columns=["hint", "messages.name"])[2]


MARKS = {"loss": False, "loss_weight": 0.0, "loss_scale": 0, "train": False, "Training": "false", "masked": True}


@pytest.mark.parametrize("mark", MARKS)
def test_a_mark_that_switches_off_a_reply_is_honoured(mark, write):
    row = {"messages": [user("a"), assistant("b", **{mark: MARKS[mark]}), user("c"), assistant("d")]}
    expected = {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")]}
    assert read_examples(write("rows.jsonl", [row])) == [expected]


FAULTS = {
    "graded.jsonl": [pair("q", f"p{score}") | {"Score": score} for score in (0, 5)],
    "worded.jsonl": [pair("q", "p") | {"score": "high"}],
    "own columns, then scores.jsonl": [{"sentence 1": "q", "sentence2": f"p{n}", "score": n} for n in (0.0, 1.0)],
    "ambiguous.jsonl": [{"question": "q", "answer": "a"}],
    "one column.jsonl": [{"id": "a1", "body": "text"}],
    "half a weight.jsonl": [{"messages": [user("q"), assistant("a", loss_weight=0.5)]}],
    "partial mask.jsonl": [{"conversations": [user("q"), assistant("a", training_details=[{"train": False}])]}],
    "row mask.jsonl": [chat("q", "a") | {"loss_mask": [0, 1]}],
    "rejected.jsonl": [chat("q", "a") | {"rejected_response": "b"}],
    "labelled reply.jsonl": [{"question": "q", "answer": f"a{label}", "label": label} for label in (0, 1)],
    "one bad row.jsonl": [pair("q", "p"), pair("q", "")],
    "triples.tsv": "when is high tide\tAt noon, mostly.\tGulls nest.\nwhere is fuel\tAt pontoon C.\tIt shuts.\n",
    "labelled.csv": 'when is high tide;"At noon; mostly.";1\nwhen is high tide;Gulls nest.;0\n',
    "score first.tsv": "5.0\tA boat leaves.\tA boat departs.\n0.2\tA gull lands.\tIt is shut.\n",
    "chapters.txt": "Chapter One\nModels read images, text, and audio.\nThey are big, slow, and dear.\n",
    "document.txt": 'The port opens at six, shuts at ten, and is "lit.\n\nFees are paid here.\n',
}


@pytest.mark.parametrize("name", FAULTS)
def test_every_flag_that_an_error_suggests_leads_to_examples(name, weightless, write, capsys):
    def follow(words, depth):
        status = run_command(["data", "--json", "--model", str(weightless), "--train_data", *words])
        output, errors = capsys.readouterr()
        if status == 0:
            (source,) = json.loads(output)["sources"]
            assert depth
            assert source["pairs"] + source["conversations"]
            return
        assert depth < 2, errors
        remedy = errors.splitlines()[-1]
        suggestions = re.findall(r"--\w+.*?(?= to | if |[,;]|\.$)", remedy)
        assert len(suggestions) == remedy.count("--") > 0, errors
        for suggestion in suggestions:
            follow([*words, *shlex.split(suggestion)], depth + 1)

    follow([str(write(name, FAULTS[name]))], 0)


def test_files_without_a_header_are_named_as_such_and_read_whole_with_names(dump, refused, write):
    triples, document = (write(name, FAULTS[name]) for name in ("triples.tsv", "document.txt"))
    assert "values rather than a header" in refused(triples)
    assert "is a document" in refused(document)
    assert "is a document" in refused(write("chapters.txt", FAULTS["chapters.txt"]))
    with_header = write("other.csv", "anchor,positive\nq,p\n")
    assert dump(triples, with_header, column_names=["query", "pos", "neg"]) == [
        pair("when is high tide", "At noon, mostly.", "Gulls nest."),
        pair("where is fuel", "At pontoon C.", "It shuts."),
        pair("q", "p"),
    ]
    assert dump(document, column_names=["text"]) == [
        {"text": line} for line in FAULTS["document.txt"].split("\n")[:3:2]
    ]
    assert "most lines of" in refused(triples, column_names=["query", "pos"])


def test_a_resumed_run_never_changes_its_examples_without_a_word(flags, cli, refusal, write):
    rows = [row | {"score": number} for number, row in enumerate(tiny.pair_rows())]
    flags |= {"train_data": write("rows.jsonl", rows), "score_threshold": 2, "save_steps": 1}
    run = adaptgrit.train(**flags).output_dir
    assert "--score_threshold would change the examples" in refusal(
        "train", **flags | {"score_threshold": 1}, resume=True
    )

    def resume(**changes):
        shutil.rmtree(run / "checkpoint-2")
        path = run / "checkpoint-1" / "adaptgrit.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        status, _, errors = cli("train", **flags | {"score_threshold": 1.5}, resume=True)
        assert status == 0
        return errors

    assert "warning" not in resume()
    assert "has no record of its examples" in resume(example_fingerprints=None)
