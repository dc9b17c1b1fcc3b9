"""From the rows of one source to tokenised chunks, on several processes if there are many rows."""

import dataclasses
import itertools
import multiprocessing
import os
import signal
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field

from adaptgrit.dataset.encoding import Encoded, Encoder
from adaptgrit.dataset.examples import BadRow, Conversation, DroppedRow, Example, Pair, Text
from adaptgrit.dataset.layouts.detection import LayoutReader
from adaptgrit.dataset.rows import Row
from adaptgrit.dataset.store import Chunk, ChunkBuilder, Summary

ROWS_PER_CHUNK = 1000
_MAX_WORKERS = 16


@dataclass(frozen=True)
class Limits:
    """The most tokens of each kind of sequence."""

    query: int
    passage: int
    conversation: int


@dataclass(frozen=True)
class Preparer:
    layouts: LayoutReader
    encoder: Encoder
    limits: Limits
    instructions: dict[str, str] = field(default_factory=dict)

    def read_examples(self, row: Row, summary: Summary) -> list[Example]:
        """The row's examples that the mode trains on."""
        fields, layouts = self.layouts.detect(row)
        examples = []
        for layout in layouts:
            summary.layouts[layout.name] += 1
            try:
                example = layout.read(fields)
            except DroppedRow as reason:
                summary.dropped[str(reason)] += 1
                continue
            if self.layouts.mode == ("generative" if isinstance(example, Pair) else "embedding"):
                summary.dropped[f"not used by --mode {self.layouts.mode}"] += 1
            else:
                examples.append(example)
        return examples

    def prepare_chunk(self, first_number: int, rows: list[Row]) -> Chunk:
        builder = ChunkBuilder()
        summary = builder.summary
        for number, row in enumerate(rows, first_number):
            summary.num_rows += 1
            try:
                # Nothing of a row is kept until all of it has proved sound.
                encoded = [(example, self._encode(example, summary)) for example in self.read_examples(row, summary)]
            except BadRow as fault:
                summary.note_fault(row.place, fault)
                continue
            for example, sequences in encoded:
                if sequences:
                    self._record(builder, number, example, sequences)
        return builder.finish()

    def _texts(self, pair: Pair) -> list[tuple[str, Text]]:
        roles = [("query", pair.query), *(("passage", text) for text in pair.positives + pair.negatives)]
        return [(role, Text(text.text, text.instruction or self.instructions.get(role, ""))) for role, text in roles]

    def _encode(self, example: Example, summary: Summary) -> list[tuple[str, Encoded]]:
        if isinstance(example, Pair):
            texts = self._texts(example)
            return [(role, self.encoder.encode_text(text, getattr(self.limits, role))) for role, text in texts]
        try:
            sequences = self.encoder.encode_supervised(example, self.limits.conversation)
        except DroppedRow as reason:
            summary.dropped[str(reason)] += 1
            return []
        return [("conversation", sequence) for sequence in sequences]

    def _record(
        self, builder: ChunkBuilder, number: int, example: Example, sequences: list[tuple[str, Encoded]]
    ) -> None:
        summary, limits = builder.summary, dataclasses.asdict(self.limits)
        for kind, sequence in sequences:
            summary.lengths.setdefault(kind, Counter())[sequence.full_length] += 1
        summary.truncated.update({kind for kind, sequence in sequences if sequence.full_length > limits[kind]})
        tokens = [sequence.tokens for _, sequence in sequences]
        if isinstance(example, Pair):
            for role, text in self._texts(example):
                summary.note_instruction(role, text.instruction)
            builder.add_pair(number, tokens, len(example.positives))
        else:
            summary.num_chats += isinstance(example, Conversation)
            builder.add_conversation(number, tokens)


def prepare_chunks(preparer: Preparer, rows: Iterable[Row]) -> Iterator[Chunk]:
    """In input order, with a bounded number of rows in memory."""
    batches = _numbered_batches(iter(rows))
    opening = list(itertools.islice(batches, 4))
    num_workers = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
    if len(opening) < 4 or num_workers == 1 or multiprocessing.current_process().daemon:
        yield from itertools.starmap(preparer.prepare_chunk, itertools.chain(opening, batches))
        return
    # Forked workers inherit the tokenizer, and need no `__main__` guard in the user's script or notebook.
    pool = ProcessPoolExecutor(num_workers, multiprocessing.get_context("fork"), _start_worker, (preparer,))
    pending: deque[Future[Chunk]] = deque()
    try:
        for batch in itertools.chain(opening, batches):
            with warnings.catch_warnings():
                # Python warns of forking beside threads; the workers take none of their locks.
                warnings.simplefilter("ignore", DeprecationWarning)
                pending.append(pool.submit(_prepare_in_worker, *batch))
            if len(pending) > 2 * num_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _numbered_batches(rows: Iterator[Row]) -> Iterator[tuple[int, list[Row]]]:
    for first_number in itertools.count(0, ROWS_PER_CHUNK):
        if not (batch := list(itertools.islice(rows, ROWS_PER_CHUNK))):
            return
        yield first_number, batch


_worker_preparer: Preparer


def _start_worker(preparer: Preparer) -> None:
    global _worker_preparer
    _worker_preparer = preparer
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _prepare_in_worker(first_number: int, rows: list[Row]) -> Chunk:
    return _worker_preparer.prepare_chunk(first_number, rows)
