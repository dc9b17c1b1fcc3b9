"""Tokenising processes end with their parent, and what they leave is cleared away."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from adaptgrit.dataset.cache import using_cache
from adaptgrit.dataset.tokenization import preparation
from adaptgrit.utils.errors import Interrupted
from tests.dataset.support import numbered_pairs

FORK = multiprocessing.get_context("fork")
# Only a failing test waits this long.
PATIENCE = 20


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTGRIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(preparation, "_ROWS_PER_CHUNK", 7)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    return tmp_path / "cache" / "tokens"


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def survivors(processes):
    deadline = time.monotonic() + PATIENCE
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return [*filter(is_alive, processes)]


@pytest.fixture
def tokenising(preview, monkeypatch):
    """A process that unwinds on signals, its two workers, which never finish a chunk, and whether they handle any."""
    reports = FORK.Queue()

    def interrupt(number, _):
        raise Interrupted(number)

    def stall(*_):
        reports.put((os.getpid(), any(callable(signal.getsignal(n)) for n in (signal.SIGTERM, signal.SIGHUP))))
        time.sleep(10 * PATIENCE)

    def command():
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, interrupt)
        with suppress(Interrupted):
            preview(numbered_pairs(50))

    monkeypatch.setattr(preparation.Preparer, "prepare_chunk", stall)
    (parent := FORK.Process(target=command)).start()
    pids, handles = zip(*(reports.get(timeout=3 * PATIENCE) for _ in range(2)), strict=True)
    processes = [psutil.Process(pid) for pid in (parent.pid, *pids)]
    yield processes, any(handles)
    for process in filter(is_alive, processes):
        process.kill()
    parent.join()


def test_sigterm_ends_busy_workers_and_leaves_no_partial_store(tokenising, cache):
    processes, workers_handle_signals = tokenising
    assert list(cache.glob(".*.partial"))
    processes[0].terminate()
    assert not survivors(processes)
    assert not list(cache.iterdir())
    assert not workers_handle_signals


def test_workers_die_with_a_parent_that_is_killed(tokenising):
    processes, _ = tokenising
    processes[0].kill()
    assert not survivors(processes)


def test_a_partial_store_goes_once_no_other_command_runs(preview, cache):
    (partial := cache / f".{'a' * 32}.0123abcd.partial").mkdir(parents=True)
    with using_cache():
        preview(numbered_pairs(3))
        assert partial.exists()
    assert not partial.exists()
