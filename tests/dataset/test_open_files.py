"""The limit on open files bounds no number of sources, and is never taken for damage."""

import errno
import os
import resource
from pathlib import Path

import psutil
import pytest

from adaptgrit.dataset.readers import files
from adaptgrit.dataset.tokenization import store
from tests.dataset.support import decode, numbered_pairs


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTGRIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def few_open_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def too_many(*_, **__):
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


@pytest.mark.parametrize("fewest_bytes_mapped", [1, 2**16])
@pytest.mark.usefixtures("few_open_files")
def test_more_sources_than_files_may_be_open(fewest_bytes_mapped, job_of, write, monkeypatch):
    monkeypatch.setattr(store, "_FEWEST_BYTES_MAPPED", fewest_bytes_mapped)
    job = job_of(*(write(f"{number}.jsonl", numbered_pairs(2, f"{number}")) for number in range(40)))
    firsts = [decode(job.data.encoder, part.store.read(0).ids) for part in job.data.train.parts]
    assert firsts == [f"<s>{number}q0" for number in range(40)]


def test_a_source_that_cannot_be_opened_is_not_called_damaged(refused, write, monkeypatch):
    monkeypatch.setattr(files, "open_bytes", too_many)
    message = refused(write("rows.jsonl", numbered_pairs(2)))
    assert "rows.jsonl cannot be read: Too many open files" in message
    assert "ulimit -n" in message


@pytest.mark.parametrize("name", ["rows.jsonl", "chat.jinja", "ids.bin"])
def test_the_limit_is_named_and_a_sound_store_is_kept(name, preview, refused, write, monkeypatch):
    path, template = write("rows.jsonl", numbered_pairs(2)), write("chat.jinja", "{{ messages }}")
    preview(path, chat_template=template)
    with monkeypatch.context() as patch:
        usual = Path.open
        patch.setattr(Path, "open", lambda path, *a, **k: (too_many if path.name == name else usual)(path, *a, **k))
        assert "ulimit -n" in refused(path, chat_template=template)
    assert preview(path, chat_template=template)["sources"][0]["from_cache"]
