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
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from multiprocessing.connection import Connection

from adaptgrit.dataset.examples import (
    BadRow,
    Conversation,
    DroppedRow,
    Example,
    Pair,
    Row,
    Text,
    check_limits,
)
from adaptgrit.dataset.layouts.detection import LayoutReader
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.summary import LOST_EVIDENCE, Summary
from adaptgrit.dataset.tokenization.encoding import Encoded, Encoder
from adaptgrit.dataset.tokenization.store import STORE_VERSION, Chunk, ChunkBuilder
from adaptgrit.utils.errors import RunError

_STOP_SIGNALS = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM}
_PARENT_POLL_SECONDS = 0.2

_ROWS_PER_CHUNK = 1000
_CHARACTERS_PER_CHUNK = 2 * 2**20
_MAX_WORKERS = 16
_FEWEST_CHUNKS_FOR_WORKERS = 4


@dataclass(frozen=True)
class Preparer:
    """Parses and tokenises rows."""

    layouts: LayoutReader
    encoder: Encoder
    # The maximum length, in tokens, of a "query", a "passage" and a "conversation".
    limits: dict[str, int]
    # The default instructions of queries and of passages.
    instructions: tuple[str, str] = ("", "")

    @cached_property
    def recipe(self) -> str:
        """A hash of all that decides how a source's rows become tokens."""
        # A store holds the same with --skip_bad_rows as without.
        layouts = replace(self.layouts, reading=replace(self.layouts.reading, skip_bad_rows=False))
        return combine_fingerprints(
            STORE_VERSION, astuple(layouts), self.limits, self.instructions, self.encoder.recipe
        )

    def prepare_chunk(self, first_number: int, rows: list[Row]) -> Chunk:
        """Tokenise consecutive rows, numbered from `first_number`. Bad rows are counted in the chunk's summary."""
        builder = ChunkBuilder()
        summary = builder.summary
        for number, row in enumerate(rows, first_number):
            summary.num_rows += 1
            try:
                examples = [self._instructed(example) for example in self.layouts.read_examples(row, summary)]
                # Encode all of a row's examples before recording any, so that a bad row leaves no tokens behind.
                encoded = [self._encode(example, summary) for example in examples]
            except BadRow as bad_row:
                summary.note_bad_row(row.place, bad_row)
                continue
            for example, sequences in zip(examples, encoded, strict=True):
                if sequences:
                    builder.add(number, row.line(number), example, [sequence.tokens for _, sequence in sequences])
                    self._count(summary, example, sequences)
        return builder.finish()

    def _instructed(self, example: Example) -> Example:
        return example.instructed(*self.instructions) if isinstance(example, Pair) else example

    def _encode(self, example: Example, summary: Summary) -> list[tuple[str, Encoded]]:
        """Return (kind, tokens) for each of the example's sequences, or nothing if no reply is within the limit."""
        if isinstance(example, Pair):
            return [(role, self.encoder.encode_text(text, self.limits[role])) for role, text in _texts_of(example)]
        try:
            sequences = self.encoder.encode_supervised(example, self.limits["conversation"])
        except DroppedRow as reason:
            summary.dropped[str(reason)] += 1
            summary.num_too_long += 1
            return []
        return [("conversation", sequence) for sequence in sequences]

    def _count(self, summary: Summary, example: Example, sequences: list[tuple[str, Encoded]]) -> None:
        """Add a tokenised example's lengths and instructions to the chunk's summary."""
        for kind, sequence in sequences:
            summary.lengths.setdefault(kind, Counter())[sequence.full_length] += 1
            summary.num_estimated_lengths += sequence.is_estimate
        truncated = {kind for kind, sequence in sequences if sequence.full_length > self.limits[kind]}
        summary.truncated.update(truncated)
        if isinstance(example, Pair):
            for role, text in _texts_of(example):
                summary.note_instruction(role, text.instruction)
            if "passage" in truncated and self._loses_evidence(example):
                summary.notes[LOST_EVIDENCE] += 1
        elif isinstance(example, Conversation):
            summary.num_chats += 1
            summary.num_with_calls += any("tool_calls" in message for message in example.messages)
            if self.encoder.quotes_special_token(example):
                summary.notes["with a special token in a message, which --split_special_tokens makes text"] += 1
        elif example.completion.rstrip().endswith(self.encoder.backend.id_to_token(self.encoder.eos)):
            summary.notes["already ending in the EOS token"] += 1

    def _loses_evidence(self, pair: Pair) -> bool:
        """Return whether truncation takes the answer out of a positive that quotes it."""
        limit = self.limits["passage"]
        return any(
            end and self.encoder.encode_text(Text(text.text[:end], text.instruction), limit).full_length > limit
            for text, end in zip(pair.positives, pair.evidence, strict=False)
        )


def _texts_of(pair: Pair) -> list[tuple[str, Text]]:
    return [("query", pair.query), *(("passage", text) for text in pair.positives + pair.negatives)]


def prepare_chunks(preparer: Preparer, rows: Iterable[Row]) -> Generator[Chunk, None, None]:
    """Yield the tokenised chunks in input order, with a bounded number of rows in memory.

    Each worker has one batch of rows at a time. Closing the generator kills the workers.
    """
    unread = _numbered_batches(rows)
    first_batches = list(itertools.islice(unread, _FEWEST_CHUNKS_FOR_WORKERS))
    batches = itertools.chain(first_batches, unread)
    num_workers = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
    # A daemon process may not have children.
    if len(first_batches) < _FEWEST_CHUNKS_FOR_WORKERS or num_workers == 1 or multiprocessing.current_process().daemon:
        yield from itertools.starmap(preparer.prepare_chunk, batches)
        return
    with ExitStack() as workers:
        pipes = [_start_worker(preparer, workers) for _ in range(num_workers)]
        pending: deque[Callable[[], Chunk]] = deque()
        for pipe, batch in zip(itertools.cycle(pipes), batches):
            # The oldest pending batch is this worker's. Send its next one before yielding, to keep it busy.
            finished = [pending.popleft()()] if len(pending) == num_workers else []
            pending.append(_submit(pipe, preparer, batch))
            yield from finished
        yield from (fetch() for fetch in pending)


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
            batch.append(replace(row, value=BadRow(bad_row.cause, bad_row.remedy)))
        if len(batch) == _ROWS_PER_CHUNK or num_characters >= _CHARACTERS_PER_CHUNK:
            yield first_number, batch
            batch, first_number, num_characters = [], first_number + len(batch), 0
    if batch:
        yield first_number, batch


def _start_worker(preparer: Preparer, workers: ExitStack) -> Connection:
    """Fork a worker, register its clean-up with `workers`, and return the parent's end of its pipe.

    A forked worker inherits the tokenizer, and needs no `__main__` guard in the user's script or notebook.
    """
    parent_end, worker_end = multiprocessing.Pipe()
    workers.enter_context(parent_end)
    context = multiprocessing.get_context("fork")
    process = context.Process(target=_serve, args=(preparer, worker_end, os.getpid()), daemon=True)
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


def _serve(preparer: Preparer, pipe: Connection, parent: int) -> None:
    """Run a worker's loop: receive a batch of rows, and send back its chunk or an exception."""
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
                result: Chunk | Exception = preparer.prepare_chunk(*pickle.loads(pickled))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                result = error
            pipe.send(result)


def _exit_with_parent(parent: int) -> None:
    """End this process once its parent has ended, however that came about. An orphan's parent id changes."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _submit(pipe: Connection, preparer: Preparer, batch: tuple[int, list[Row]]) -> Callable[[], Chunk]:
    """Send a batch to a worker, and return a function that waits for its chunk."""
    try:
        pickled = pickle.dumps(batch)
    except (pickle.PicklingError, AttributeError, TypeError):
        # Rows held in Python may have any object in an extra column, so an unpicklable batch runs in this process.
        return partial(preparer.prepare_chunk, *batch)
    with _reporting_death():
        pipe.send_bytes(pickled)
    return partial(_receive, pipe)


def _receive(pipe: Connection) -> Chunk:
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
