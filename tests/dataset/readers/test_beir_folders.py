"""BEIR folders in MTEB's Parquet forms."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adaptgrit import InputError
from adaptgrit.config.commands import TextReadingConfig
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.readers.source import FileSource, ReadOptions, combine_fingerprints
from adaptgrit.dataset.reading import open_passages
from adaptgrit.evaluation.eval_set import collection_of_beir

OPTIONS = ReadOptions(lambda names: 0)
CORPUS = [
    {"_id": "d1", "title": "Tides", "text": "At noon."},
    {"_id": "d2", "title": "", "text": "Pontoon C."},
    {"_id": "d3", "title": "", "text": "Unjudged."},
]
QUERIES = [{"_id": "1", "text": "high tide"}, {"_id": "2", "text": "diesel"}]
QRELS = [
    {"query-id": 1, "corpus-id": "d1", "score": 2},
    {"query-id": 1, "corpus-id": "d2", "score": 0},
    {"query-id": 2, "corpus-id": "d2", "score": 1},
]
TIDES, FUEL = {"title": "Tides", "text": "At noon."}, {"title": "", "text": "Pontoon C."}
ROWS = [{"query": "high tide", "pos": [TIDES], "neg": [FUEL]}, {"query": "diesel", "pos": [FUEL], "neg": []}]


def save(path, rows, key="_id"):
    """Write one Parquet file or, if the name has a * for the numbers, a shard for each row."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{key if name == "_id" else name: value for name, value in row.items()} for row in rows]
    parts = [[row] for row in rows] if "*" in path.name else [rows]
    for index, part in enumerate(parts):
        name = path.name.replace("*", f"{index:05}-of-{len(parts):05}")
        pq.write_table(pa.Table.from_pylist(part), path.with_name(f"{name}.parquet"))


def source_of(entry, side=None):
    (source,) = locate_sources(str(entry), OPTIONS, side)
    return source


def rows_of(entry, side=None):
    return [row.value for row in source_of(entry, side).rows()]


def texts_of(entry, role):
    return [(each.name, each.text.text) for each in open_passages(str(entry), role, TextReadingConfig())]


@pytest.fixture
def mteb(tmp_path):
    for part, rows in (("corpus", CORPUS), ("queries", QUERIES), ("qrels", QRELS)):
        save(tmp_path / "set" / part / "test-*", rows)
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("names", "key"),
    [
        ("corpus/test-00000-of-00001 queries/test-00000-of-00001 qrels/test-00000-of-00001", "_id"),
        ("corpus/corpus-* queries/queries-* data/test-*", "id"),
        ("corpus/train-*-9f2c queries/train-*-01ab default/dev-*-77e0", "_id"),
        ("corpus queries qrels/test", "id"),
        ("corpus queries qrels", "_id"),
    ],
)
def test_each_form_is_read_to_train_to_evaluate_and_to_embed(names, key, tmp_path):
    for name, rows in zip(names.split(), (CORPUS, QUERIES, QRELS), strict=True):
        save(tmp_path / name, rows, key)
    assert rows_of(tmp_path) == ROWS
    collection = collection_of_beir(source_of(tmp_path, side="held_out"))
    assert (collection.ids, collection.judged) == (["d1", "d2", "d3"], [{0: 2, 1: 0}, {1: 1}])
    assert texts_of(tmp_path, "document") == [("d1", "Tides At noon."), ("d2", "Pontoon C."), ("d3", "Unjudged.")]
    assert texts_of(tmp_path, "query") == [("1", "high tide"), ("2", "diesel")]


def test_a_split_takes_its_own_queries(mteb, caplog):
    save(mteb / "qrels/train-*", QRELS[2:])
    save(mteb / "queries/train-*", [{"_id": "2", "text": "fuel"}])
    assert rows_of(mteb) == [ROWS[1] | {"query": "fuel"}]
    assert rows_of(mteb, side="held_out") == ROWS
    with pytest.raises(InputError, match=r"no split dev; its splits are: test, train\.\nName one, as in .*set@test"):
        rows_of(f"{mteb}@dev")
    assert rows_of(f"{mteb}@test") == ROWS
    assert not caplog.text
    assert texts_of(mteb, "query")[1] == ("2", "diesel")
    assert "holds the splits test, train, and only test is read" in caplog.text


@pytest.mark.parametrize("part", ["corpus", "queries", "qrels"])
def test_a_missing_shard_is_refused(part, mteb):
    shard = next(mteb.glob(f"{part}/test-00001-*"))
    hidden = shard.rename(mteb / "elsewhere")
    with pytest.raises(InputError, match="Download the missing shards"):
        rows_of(mteb)
    hidden.rename(shard)
    assert rows_of(mteb) == ROWS


def test_a_fault_names_its_shard_and_every_shard_is_fingerprinted(mteb):
    before = source_of(mteb).fingerprint()
    save(mteb / "qrels/test-00002-of-00003", [QRELS[2] | {"score": "high"}])
    assert source_of(mteb).fingerprint() != before
    with pytest.raises(InputError, match=r'row 1 of test-00002-of-00003\.parquet: "score" is "high"'):
        rows_of(mteb)


def test_a_folder_without_qrels_is_not_trained_on_as_text(mteb):
    (mteb / "qrels").rename(mteb / ".qrels")
    with pytest.raises(InputError, match="has no qrels"):
        rows_of(mteb)


def test_instructions_beside_the_queries_are_pointed_out(mteb, caplog):
    save(mteb / "instruction/test-*", [{"query-id": "1", "instruction": "Only neap tides."}])
    assert rows_of(mteb) == ROWS
    assert "instruction is not used" in caplog.text


def test_other_folders_with_such_names_are_plain_files(tmp_path):
    save(tmp_path / "corpus/train-*", CORPUS[:1])
    save(tmp_path / "data/train-*", [{"prompt": "a", "completion": "b"}])
    assert [type(source) for source in locate_sources(str(tmp_path), OPTIONS)] == [FileSource, FileSource]


def test_jsonl_takes_precedence_and_is_fingerprinted_by_its_three_files(mteb):
    files = [mteb / "corpus.jsonl", mteb / "queries.jsonl", mteb / "qrels/test.jsonl"]
    for path, rows in zip(files, (CORPUS, QUERIES, QRELS[2:]), strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert rows_of(mteb) == ROWS[1:]
    expected = combine_fingerprints(*(FileSource(str(path), path, OPTIONS).fingerprint() for path in files))
    assert source_of(mteb).fingerprint() == expected


def test_the_data_command_reads_the_shards(mteb, cli, llama, tmp_path):
    status, _, errors = cli("data", model=llama, train_data=mteb, dump=tmp_path / "rows.jsonl")
    assert status == 0, errors
    first = json.loads((tmp_path / "rows.jsonl").read_text().splitlines()[0])
    assert first == {"query": "high tide", "pos": ["Tides At noon."], "neg": ["Pontoon C."]}
