"""Tokenising happens once, and again only when its result could differ."""

import os
import shutil

import pytest

from adaptgrit.dataset.examples import Row
from adaptgrit.dataset.tokenization import preparation
from adaptgrit.utils.errors import RunError
from tests.dataset.support import chat, numbered_pairs, pair
from tests.support import tiny

ROWS = [*tiny.pair_rows(), *tiny.chat_rows()]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTGRIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def is_reused(preview):
    return lambda source, **flags: preview(source, **flags)["sources"][0]["from_cache"]


def contents(cache):
    (folder,) = (cache / "tokens").iterdir()
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_second_start_tokenises_nothing(preview, write, monkeypatch):
    path = write("rows.jsonl", ROWS)
    (first,) = preview(path)["sources"]
    monkeypatch.delattr(preparation.Preparer, "prepare_chunk")
    (second,) = preview(path, seed=1, batch_size=2)["sources"]
    assert not first["from_cache"]
    assert second == first | {"from_cache": True}


def test_the_content_of_a_file_decides_rather_than_its_name_or_date(is_reused, write):
    path = write("rows.jsonl", [pair("q", "p", "n")])
    stat = path.stat()
    assert not is_reused(path)
    assert is_reused(shutil.copy(path, path.with_name("copy.jsonl")))
    os.utime(write("rows.jsonl", [pair("q", "p", "m")]), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not is_reused(path)


def test_a_column_renamed_to_tsv_is_read_again(preview, write):
    text = "text\nyes\nno, thanks\n"
    reports = [preview(write(name, text), skip_bad_rows=True) for name in ("a.csv", "a.tsv")]
    assert [report["sources"][0]["conversations"] for report in reports] == [1, 2]


def test_python_rows_are_cached_by_content(is_reused):
    assert [is_reused(rows) for rows in (ROWS, list(ROWS), ROWS[::-1])] == [False, True, False]


def test_whatever_changes_the_tokens_makes_a_new_store(is_reused, write, tmp_path):
    path, template = write("rows.jsonl", ROWS), write("chat.jinja", "A" + tiny.CHATML)
    assert not is_reused(path)
    for flags in (
        {"query_max_len": 3},
        {"passage_max_len": 3},
        {"generative_max_len": 30},
        {"query_instruction": "ask"},
        {"pooling_method": "lasttoken"},
        {"instruction_separator": ": "},
        {"pool_instruction": True},
        {"mode": "embedding"},
        {"chat_template": template},
        {"model": tiny.save_model(tmp_path / "bare", "llama", tiny.build_tokenizer(adds_bos=False))},
        {
            "model": tiny.save_model(
                tmp_path / "other", "llama", tiny.build_tokenizer(special_tokens=[*tiny.SPECIAL_TOKENS, "la"])
            )
        },
    ):
        assert not is_reused(path, **flags), flags
    assert not is_reused(path, chat_template=write("chat.jinja", "B" + tiny.CHATML))
    assert is_reused(path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("ids.bin", lambda content: content[:-4]),
        ("ids.bin", lambda content: bytes(len(content))),
        ("mask.bin", None),
        ("index.json", lambda content: content[:20]),
        ("index.json", lambda content: b"[]"),
    ],
)
def test_a_damaged_store_is_made_again(name, damage, is_reused, cache):
    is_reused(ROWS)
    sound = contents(cache)
    (path,) = cache.glob(f"tokens/*/{name}")
    path.unlink()
    if damage:
        path.write_bytes(damage(sound[name]))
    assert not is_reused(ROWS)
    assert contents(cache) == sound


def test_a_refusal_leaves_nothing_in_the_cache(refused, write, cache):
    refused(write("rows.jsonl", [*ROWS, {"body": "b"}]))
    assert not list(cache.glob("tokens/*"))


def test_a_cache_that_cannot_be_written_is_named(refused, write):
    write("cache", "a file")
    assert "set ADAPTGRIT_CACHE to another folder" in refused(write("rows.jsonl", ROWS))


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(preparation, "_ROWS_PER_CHUNK", 7)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def test_workers_write_what_one_process_writes(preview, cache, monkeypatch, request, write):
    rows = [*tiny.pair_rows(40), {"body": "b"}, *tiny.chat_rows(40), chat("q", "a") | {"extra": lambda: None}]
    preview(rows, skip_bad_rows=True)
    serial = contents(cache)
    shutil.rmtree(cache)

    request.getfixturevalue("two_workers")
    prepare, processes = preparation.Preparer.prepare_chunk, write("processes/.keep", "").parent

    def noting_process(*arguments):
        (processes / str(os.getpid())).touch()
        return prepare(*arguments)

    monkeypatch.setattr(preparation.Preparer, "prepare_chunk", noting_process)
    preview(rows, skip_bad_rows=True)
    assert contents(cache) == serial
    assert {path.name for path in processes.iterdir()} - {".keep", str(os.getpid())}


@pytest.mark.usefixtures("two_workers")
def test_a_worker_that_dies_is_reported(preview, monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(preparation.Preparer, "prepare_chunk", lambda *_: os.getpid() == parent or os._exit(1))
    with pytest.raises(RunError, match="a tokenising process was killed"):
        preview(numbered_pairs(50))


def test_long_rows_are_read_only_a_few_ahead(job_of, monkeypatch):
    preparer = job_of(ROWS).data.preparer
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    rows = (Row("row", {"text": "a", "extra": "x" * 2**20}) for _ in range(100))
    next(preparation.prepare_chunks(preparer, rows))
    assert len(list(rows)) > 80
