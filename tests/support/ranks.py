"""Real processes on loopback. They are forked, which spares each the import of torch."""

import gc
import importlib
import multiprocessing
import os
import socket
import time
import traceback
from contextlib import contextmanager

from safetensors.torch import load_file

from tests.support import tiny

_SECONDS = 120


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def started_ranks(size, work):
    """Yields the processes, and a function that waits for what `work(rank)` returned or raised in each."""
    # Sharding imports this on first use, which each rank would otherwise do again.
    importlib.import_module("torch.distributed.fsdp")
    context, port = multiprocessing.get_context("fork"), free_port()
    pipes = [context.Pipe(duplex=False) for _ in range(size)]

    def run(rank):
        # A collection would visit all of the parent's objects, and so copy their pages.
        gc.freeze()
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        try:
            outcome = work(rank)
        except BaseException as error:
            traceback.print_exc()
            outcome = f"{type(error).__name__}: {error}"
        pipes[rank][1].send(outcome)

    def outcomes():
        for process in processes:
            process.join(_SECONDS)
            assert not process.is_alive(), "a rank hangs"
        return [reader.recv() if reader.poll() else None for reader, _ in pipes]

    processes = [context.Process(target=run, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    try:
        yield processes, outcomes
    finally:
        for process in processes:
            process.kill()


def in_ranks(size, work):
    with started_ranks(size, work) as (_, outcomes):
        return outcomes()


def wait_until(condition):
    deadline = time.monotonic() + _SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def steps_of(folder):
    path = folder / "metrics.jsonl"
    return [line for line in tiny.read_jsonl(path) if "loss" in line] if path.exists() else []


def stored(folder, step, name):
    return load_file(folder / f"checkpoint-{step}" / f"{name}.safetensors")
