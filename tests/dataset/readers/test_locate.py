"""Folders, globs, slices, BEIR folders and rows held in Python."""

import itertools

import datasets
import numpy as np
import pandas as pd
import pytest

from adaptgrit.utils.errors import InputError
from tests.dataset.support import FORMS, chat, numbered_pairs, pair

ROWS = numbered_pairs(10)


@pytest.fixture
def folder(write):
    write("set/b.csv", FORMS["rows.csv"](ROWS[2:4]))
    write("set/c/d.jsonl.gz", FORMS["rows.jsonl.gz"](ROWS[4:6]))
    write("set/README.md", "Notes")
    write("set/.ipynb_checkpoints/a.jsonl", ROWS[8:])
    return write("set/a.jsonl", ROWS[:2]).parent


def test_a_folder_gives_its_data_files_in_name_order(folder, dump):
    assert dump(folder) == ROWS[:6]


@pytest.mark.parametrize(
    ("pattern", "expected"), [("*.jsonl", ROWS[:2]), ("**/*.gz", ROWS[4:6]), ("*", ROWS[:6]), ("**", ROWS[:6])]
)
def test_globs(pattern, expected, folder, dump):
    assert dump(folder / pattern) == expected


def test_a_held_out_file_in_a_training_folder_is_left_out_and_named(folder, write, cli, refused, weightless):
    write("set/test.jsonl", ROWS[6:])
    assert "are left out: test.jsonl" in cli("data", model=weightless, train_data=folder)[2]
    assert "has no split train" in refused(f"{folder}@train")


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("[:3]", ROWS[:3]), ("@train[2:5]", ROWS[2:5]), ("@[-2:]", ROWS[-2:]), ("[80%:]", ROWS[8:]), ("[:99]", ROWS)],
)
def test_slices(suffix, expected, dump, write):
    assert dump(f"{write('rows.jsonl', ROWS)}{suffix}") == expected


def test_a_name_may_hold_the_signs_of_the_syntax(dump, write):
    assert dump(write("me@work/rows[1:2]", ROWS)) == ROWS


def test_what_is_not_there_is_refused(folder, refused, tmp_path):
    assert "Did you mean a.jsonl?" in refused(folder / "aa.jsonl")
    assert "no file matches" in refused(folder / "*.parquet")
    assert "~nobody_at_all/rows.jsonl does not exist" in refused("~nobody_at_all/rows.jsonl")
    assert "me@work.jsonl does not exist" in refused("me@work.jsonl")
    assert "has no split test" in refused(f"{folder}/a.jsonl@test")
    assert "has no rows" in refused(f"{folder}/a.jsonl[5:]")
    (tmp_path / "empty").mkdir()
    assert "holds no data files" in refused(tmp_path / "empty")
    (tmp_path / "link.jsonl").symlink_to("gone")
    assert "is a link to a file that does not exist" in refused(tmp_path / "link.jsonl")


def test_a_saved_dataset(dump, tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert dump(tmp_path / "saved") == ROWS


def test_a_dataset_is_read_as_its_owner_sees_it(dump):
    dataset = datasets.Dataset.from_list(ROWS)
    assert dump(dataset.select([3, 1]).with_format("numpy")) == [ROWS[3], ROWS[1]]
    transformed = dataset.select([0]).with_transform(lambda batch: {"text": batch["query"]})
    assert dump(transformed) == [{"text": "q0"}]


def test_python_rows_as_pandas_gives_them(dump):
    rows = [{"query": np.int64(7), "pos": np.array(["a", "b"]), "neg": float("nan")}, {"text": ("why", "so")}]
    assert dump(rows) == [{"query": "7", "pos": ["a", "b"], "neg": []}, chat("why", "so")]


def stream(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset()


def splits(**rows):
    return datasets.DatasetDict({name: datasets.Dataset.from_list(each) for name, each in rows.items()})


CONTAINERS = {
    "DataFrame": pd.DataFrame,
    "DataFrame of arrays": lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
    "DatasetDict": lambda rows: splits(test=ROWS[:1], train=rows),
    "IterableDataset": stream,
    "formatted IterableDataset": lambda rows: stream(rows).with_format("arrow"),
    "IterableDatasetDict": lambda rows: datasets.IterableDatasetDict(train=stream(rows)),
}


def with_tool(name, parameter):
    return chat("q", name) | {"tools": [{"name": name, "parameters": {"properties": {parameter: {"type": "string"}}}}]}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("rows", [ROWS, [chat("why", "so"), chat("how", "thus")]], ids=["pairs", "chats"])
def test_each_container_gives_the_examples_of_the_plain_list(container, rows, dump):
    assert dump(train_data=CONTAINERS[container](rows)) == dump(rows) == rows


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_null_keys_that_arrow_adds_reach_no_example(container, dump):
    rows = [with_tool("tide", "port"), with_tool("wind", "day")]
    flags = {"chat_template": "qwen3"}
    assert dump(train_data=CONTAINERS[container](rows), **flags) == dump(rows, **flags)


def test_the_empty_cells_of_a_dataframe_are_absent(dump):
    rows = [pair("q", "p", "n"), {"query": "r", "pos": ["s"]}, chat("why", "so"), {"text": "plain"}]
    frame = pd.DataFrame(rows).assign(id=pd.array([1, None, 3, None], "Int64"), date=pd.NaT)
    assert dump(train_data=frame) == dump(train_data=frame.convert_dtypes()) == dump(rows)


def test_a_dataframe_may_hold_arrays_and_stand_beside_other_sources(dump):
    frame = pd.DataFrame({"query": ["q", "r"], "pos": [np.array(["a", "b"]), np.array(["c"])]}, index=[7, 7])
    expected = [{"query": "q", "pos": ["a", "b"], "neg": []}, pair("r", "c"), *ROWS]
    assert dump(frame, splits(train=ROWS[:5]), ROWS[5:]) == expected


@pytest.mark.parametrize("name", ["test", "dev", "validation"])
def test_eval_data_takes_the_held_out_split(name, preview):
    both = splits(train=ROWS[:7], **{name: ROWS[7:]})
    report = preview(train_data=both, eval_data=both)
    assert (report["sources"][0]["rows"], report["eval_sources"][0]["rows"]) == (7, 3)


def test_a_missing_split_is_named(preview):
    with pytest.raises(InputError, match=r'--train_data has the splits test, and no train\.\n.*data\["test"\]'):
        preview(train_data=splits(test=ROWS))
    with pytest.raises(InputError, match="--eval_data has the splits train, and no test or dev or validation"):
        preview(ROWS, eval_data=splits(train=ROWS))


def test_an_endless_stream_is_refused(dump, monkeypatch):
    monkeypatch.setattr("adaptgrit.config.flags.MAX_STREAMED_ROWS", len(ROWS))
    assert dump(stream(ROWS)) == ROWS
    with pytest.raises(InputError, match="is a stream of more than 10 rows"):
        dump(datasets.IterableDataset.from_generator(lambda: itertools.cycle(ROWS)))


@pytest.fixture
def beir(write):
    passages = [
        {"_id": "007", "title": "Bond", "text": "agent"},
        {"_id": 7, "text": "seven"},
        {"_id": "x", "text": "x"},
    ]
    write("beir/queries.jsonl", [{"_id": name, "text": text} for name, text in [("01", "who"), ("1", "how many")]])
    write("beir/qrels/train.tsv", "query-id\tcorpus-id\tscore\n01\t007\t2\n01\t7\t0\n1\tx\t0\n")
    write("beir/qrels/test.tsv", "query-id\tcorpus-id\tscore\r\n1\t7\t1\r\n")
    return write("beir/corpus.jsonl", passages).parent


def test_beir_ids_are_strings_and_a_score_of_0_is_not_relevant(beir, dump, preview):
    assert dump(beir) == [pair("who", "Bond agent", "seven")]
    assert dump(f"{beir}@test") == [pair("how many", "seven")]
    report = preview(beir, eval_data=beir)
    assert report["sources"][0]["dropped"] == {"no passage scored above 0": 1}
    assert report["eval_sources"][0]["name"] == f"{beir}@test"


def test_faults_of_a_beir_folder(beir, refused, write):
    assert "its splits are: test, train" in refused(f"{beir}@dev")
    write("beir/qrels/train.tsv", "query-id\tcorpus-id\tscore\n01\t8\t1\n")
    assert 'query "01": corpus.jsonl has no id "8"' in refused(beir)
    faults = {"7\thigh": '"score" is "high"', "7\tNaN": '"score" is "NaN"', "\t1": '"corpus-id" is empty'}
    for cells, cause in faults.items():
        write("beir/qrels/train.tsv", f"query-id\tcorpus-id\tscore\n01\t{cells}\n")
        assert f"train.tsv, line 2: {cause}" in refused(beir)
    write("beir/qrels/train.tsv", "query-id\tcorpus-id\n01\t7\n")
    assert 'there is no column "score"' in refused(beir)
    (beir / "qrels").rename(beir / ".qrels")
    assert "has no qrels/*.tsv" in refused(beir)
