"""Tokenises the rows of one source in chunks, in forked processes if there are many rows.

`ProcessPoolExecutor` is unsuitable: its workers wait for ever once the parent is killed, and the parent waits for ever
if a worker is killed while it sends a result. Here each worker has a separate pipe, which the parent sees close.
"""

import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from adaptgrit.dataset.examples import (
    BadRow,
    Completion,
    Conversation,
    DroppedRow,
    Example,
    Pair,
    Row,
    Text,
    check_limits,
)
from adaptgrit.dataset.layouts.detection import LayoutReader
from adaptgrit.dataset.summary import LOST_EVIDENCE, Summary
from adaptgrit.dataset.tokenization.encoding import Encoded, Encoder
from adaptgrit.dataset.tokenization.store import Chunk, ChunkBuilder
from adaptgrit.utils.errors import RunError

Result = TypeVar("Result")

_STOP_SIGNALS = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM}
_PARENT_POLL_SECONDS = 0.2


def starmap_in_workers(
    function: Callable[..., Result], inputs: Iterable[tuple[Any, ...]], num_workers: int
) -> Generator[Result, None, None]:
    """Yield `function(*arguments)` for each input, in order, like `itertools.starmap`.

    Each worker has one input at a time. Closing the generator kills the workers.
    """
    with ExitStack() as workers:
        pipes = [_start_worker(function, workers) for _ in range(num_workers)]
        pending: deque[Callable[[], Result]] = deque()
        for pipe, arguments in zip(itertools.cycle(pipes), inputs):
            # The oldest pending input is this worker's. Send its next input before yielding, to keep it busy.
            finished = [pending.popleft()()] if len(pending) == num_workers else []
            pending.append(_submit(pipe, function, arguments))
            yield from finished
        yield from (fetch() for fetch in pending)


def _submit(pipe: Connection, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Callable[[], Result]:
    """Send an input to a worker, and return a function that waits for its result."""
    try:
        pickled = pickle.dumps(arguments)
    except (pickle.PicklingError, AttributeError, TypeError):
        # Rows held in Python may have any object in an extra column, so unpicklable inputs run in this process.
        return partial(function, *arguments)
    with _reporting_death():
        pipe.send_bytes(pickled)
    return partial(_receive, pipe)


def _receive(pipe: Connection) -> Any:
    with _reporting_death():
        result = pipe.recv()
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def _reporting_death() -> Iterator[None]:
    """Turn a broken pipe to a worker into a RunError."""
    try:
        yield
    except (EOFError, OSError):
        raise RunError(
            "a tokenising process was killed, probably for lack of memory.\n"
            "Free some memory, or allow fewer cores, as with `taskset -c 0`."
        ) from None


def _start_worker(function: Callable[..., Any], workers: ExitStack) -> Connection:
    """Fork a worker, register its clean-up with `workers`, and return the parent's end of its pipe.

    A forked worker inherits the tokenizer, and needs no `__main__` guard in the user's script or notebook.
    """
    parent_end, worker_end = multiprocessing.Pipe()
    workers.enter_context(parent_end)
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(function, worker_end, os.getpid()), daemon=True
    )
    # Block signals until the worker has replaced the handlers that it inherits.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        # Python warns of forking beside threads; the workers take none of their locks.
        with worker_end, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
        workers.callback(process.join)
        workers.callback(process.kill)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return parent_end


def _serve(function: Callable[..., Any], pipe: Connection, parent: int) -> None:
    """Run a worker's loop: receive an input, call the function, and send back its result or exception."""
    # Garbage collection writes to every inherited object, so copy-on-write would duplicate them all in each worker.
    gc.freeze()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Ctrl-C and a hang-up reach every process of the terminal, and it is for the parent to act on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            pickled = pipe.recv_bytes()
            try:
                result = function(*pickle.loads(pickled))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                result = error
            pipe.send(result)


def _exit_with_parent(parent: int) -> None:
    """End this process once its parent has ended, however that came about. An orphan's parent id changes."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


ROWS_PER_CHUNK = 1000
CHARACTERS_PER_CHUNK = 2 * 2**20
_MAX_WORKERS = 16


@dataclass(frozen=True)
class Limits:
    """The maximum length, in tokens, of each kind of sequence."""

    query: int
    passage: int
    conversation: int


@dataclass(frozen=True)
class Preparer:
    """Parses and tokenises rows. `instructions` holds the default instruction of queries and of passages."""

    layouts: LayoutReader
    encoder: Encoder
    limits: Limits
    instructions: dict[str, str] = field(default_factory=dict)

    def prepare_chunk(self, first_number: int, rows: list[Row]) -> Chunk:
        """Tokenise consecutive rows, numbered from `first_number`. Bad rows are counted in the chunk's summary."""
        builder = ChunkBuilder()
        summary = builder.summary
        for number, row in enumerate(rows, first_number):
            summary.num_rows += 1
            try:
                # Encode all of a row's examples before recording any, so that a bad row leaves no tokens behind.
                encoded = [
                    (example, self._encode(example, summary)) for example in self.layouts.read_examples(row, summary)
                ]
            except BadRow as bad_row:
                summary.note_bad_row(row.place, bad_row)
                continue
            for example, sequences in encoded:
                if sequences:
                    builder.add(number, row.line(number), example, [sequence.tokens for _, sequence in sequences])
                    self._count(summary, example, sequences)
        return builder.finish()

    def _texts(self, pair: Pair) -> list[tuple[str, Text]]:
        """Return (role, text) for the query and each passage, with default instructions filled in."""
        roles = [("query", pair.query), *(("passage", text) for text in pair.positives + pair.negatives)]
        return [(role, text.instructed(self.instructions.get(role, ""))) for role, text in roles]

    def _encode(self, example: Example, summary: Summary) -> list[tuple[str, Encoded]]:
        """Return (kind, tokens) for each of the example's sequences, or nothing if the example is dropped."""
        if isinstance(example, Pair):
            texts = self._texts(example)
            return [(role, self.encoder.encode_text(text, getattr(self.limits, role))) for role, text in texts]
        try:
            sequences = self.encoder.encode_supervised(example, self.limits.conversation)
        except DroppedRow as reason:
            summary.dropped[str(reason)] += 1
            return []
        return [("conversation", sequence) for sequence in sequences]

    def _count(self, summary: Summary, example: Example, sequences: list[tuple[str, Encoded]]) -> None:
        """Add a tokenised example's lengths and instructions to the chunk's summary."""
        limits = vars(self.limits)
        for kind, sequence in sequences:
            summary.lengths.setdefault(kind, Counter())[sequence.full_length] += 1
            if sequence.is_estimate:
                summary.num_estimated_lengths += 1
        summary.truncated.update(cut := {kind for kind, sequence in sequences if sequence.full_length > limits[kind]})
        if isinstance(example, Pair):
            for role, text in self._texts(example):
                summary.note_instruction(role, text.instruction)
            if "passage" in cut and self._loses_evidence(example):
                summary.notes[LOST_EVIDENCE] += 1
        if isinstance(example, Completion) and example.completion.rstrip().endswith(
            self.encoder.backend.id_to_token(self.encoder.eos)
        ):
            summary.notes["already ending in the EOS token"] += 1
        if isinstance(example, Conversation):
            summary.num_chats += 1
            summary.num_with_calls += any("tool_calls" in message for message in example.messages)
            if self.encoder.quotes_special_token(example):
                summary.notes["with a special token in a message, which --split_special_tokens makes text"] += 1

    def _loses_evidence(self, pair: Pair) -> bool:
        """Return whether truncation takes the answer out of a positive that quotes it."""
        limit, positives = self.limits.passage, (text for _, text in self._texts(pair)[1:])
        return any(
            end and self.encoder.encode_text(Text(text.text[:end], text.instruction), limit).full_length > limit
            for text, end in zip(positives, pair.evidence, strict=False)
        )


def prepare_chunks(preparer: Preparer, rows: Iterable[Row]) -> Generator[Chunk, None, None]:
    """Yield the tokenised chunks in input order, with a bounded number of rows in memory."""
    batches = _numbered_batches(rows)
    first_batches = list(itertools.islice(batches, 4))
    num_workers = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
    if len(first_batches) < 4 or num_workers == 1 or multiprocessing.current_process().daemon:
        yield from itertools.starmap(preparer.prepare_chunk, itertools.chain(first_batches, batches))
    else:
        yield from starmap_in_workers(preparer.prepare_chunk, itertools.chain(first_batches, batches), num_workers)


def _numbered_batches(rows: Iterable[Row]) -> Iterator[tuple[int, list[Row]]]:
    """Yield (index of the first row, rows) for each chunk.

    Chunks are bounded in characters as well as rows, or a file of long documents would be held in memory nearly whole.
    """
    batch: list[Row] = []
    first_number = num_characters = 0
    for row in rows:
        try:
            num_characters += check_limits(row.value)
            batch.append(row)
        except BadRow as bad_row:
            batch.append(Row(row.place, BadRow(bad_row.cause, bad_row.remedy)))
        if len(batch) == ROWS_PER_CHUNK or num_characters >= CHARACTERS_PER_CHUNK:
            yield first_number, batch
            batch, first_number, num_characters = [], first_number + len(batch), 0
    if batch:
        yield first_number, batch
