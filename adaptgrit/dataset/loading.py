"""Loads the data that the flags name as tokenised corpora, through the on-disk token cache."""

import itertools
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from adaptgrit.config.settings import DataConfig, ReadingConfig, TrainConfig
from adaptgrit.dataset.builtin import RETENTION_CHATS
from adaptgrit.dataset.cache import cache_folder, private_folder, record_sources
from adaptgrit.dataset.corpus import Corpus, TokenizedDataset, distinct
from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.layouts.detection import GROUNDED, LayoutReader, hinted_rows
from adaptgrit.dataset.layouts.refusals import DATASET_FIELD, RETRIEVAL_FIELD, TEXT_FIELD
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.readers.source import Source, combine_fingerprints, number_python_sources, system_refusal
from adaptgrit.dataset.splits import KnownRows, hold_out
from adaptgrit.dataset.summary import Summary
from adaptgrit.dataset.tokenization.distractors import DistractedSource
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.preparation import Preparer, prepare_chunks
from adaptgrit.dataset.tokenization.store import Chunk, TokenStore, open_store, write_store
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.progress import track

# After a bad row, this many more are read to count the bad ones for the error message.
_MAX_ROWS_COUNTED = 200_000
# Each chat's targets are cached, on the host and in every checkpoint.
MAX_RETENTION_CHATS = 1000


@dataclass(frozen=True)
class WeightedSource:
    """A source, with the --source_weights and --source_max_rows values of the entry that named it."""

    source: Source
    weight: float = 1.0
    max_rows: int | None = None


@dataclass(frozen=True)
class Sources:
    """The training and held-out sources, located but not yet read."""

    train: list[WeightedSource]
    held_out: list[WeightedSource]
    # Those of --retention_data.
    retention: list[WeightedSource] = field(default_factory=list)


@dataclass(frozen=True)
class Data:
    """The tokenised training and held-out data, and the preparer that tokenised them."""

    sources: Sources
    train: Corpus
    held_out: Corpus
    preparer: Preparer
    # The rows that this run and earlier ones have trained on or held out.
    known_rows: KnownRows

    @property
    def encoder(self) -> Encoder:
        return self.preparer.encoder

    @property
    def reply_ends(self) -> list[str]:
        """The tokens that the training data has at the end of a reply in words."""
        num_chats = sum(part.store.summary.num_chats for part in self.train.parts)
        tokens = [self.encoder.chat.terminator] if num_chats else []
        if sum(len(part.store.conversations) for part in self.train.parts) > num_chats:
            tokens.append(self.encoder.eos_text)
        return list(dict.fromkeys(tokens))

    @property
    def retention_fingerprints(self) -> list[str]:
        return [each.source.fingerprint() for each in self.sources.retention]


def locate_data(config: TrainConfig, trained_on: Collection[str] = ()) -> Sources:
    """Resolve --train_data and --eval_data to sources. `trained_on` has the fingerprints of a resumed run's.

    This needs no model, so a mistyped path is reported before anything is downloaded.
    """
    data = config.data
    options = _layout_reader(config).read_options
    train = [
        WeightedSource(source, data.weight_of(number), data.max_rows_of(number))
        for number, entry in enumerate(data.train_data)
        for source in locate_sources(entry, options, "train", trained_on)
    ]
    held_out = [
        WeightedSource(source) for entry in data.eval_data for source in locate_sources(entry, options, "held_out")
    ]
    retention = [
        WeightedSource(source)
        for entry in config.retention.retention_data
        for source in locate_sources(entry, _retention_reader(config.reading).read_options)
    ]
    # Sources that are held in Python are numbered across all three flags.
    groups = train, held_out, retention
    named = iter(number_python_sources([each.source for group in groups for each in group]))
    return Sources(*([replace(each, source=next(named)) for each in group] for group in groups))


def load_data(
    sources: Sources,
    config: TrainConfig,
    encoder: Encoder,
    rows_seen: Callable[[Corpus], KnownRows],
    splits_by_order: bool,
) -> Data:
    """Tokenise the sources or open their cached tokens, apply --eval_fraction, and return the corpora.

    Args:
        sources: From `locate_data`.
        config: The settings, with --mode as it was given, since that decides how rows are read.
        encoder: Holds the tokenizer, the chat template and the sink token.
        rows_seen: Given the training data, returns the rows that earlier runs trained on or held out.
        splits_by_order: See `hold_out`.
    """
    objective, batch = config.objective, config.batch
    limits = {"query": batch.query_max_len, "passage": batch.passage_max_len, "conversation": batch.generative_max_len}
    instructions = objective.query_instruction or "", objective.passage_instruction or ""
    preparer = Preparer(_layout_reader(config), encoder, limits, instructions)
    train = Corpus(tuple(_load_part(each, preparer, config.optimizer.seed) for each in sources.train))
    held_out = Corpus(tuple(_load_part(each, preparer, config.optimizer.seed) for each in sources.held_out))
    check_fields_used([part.store.summary for part in train.parts + held_out.parts], config.reading)
    known = rows_seen(train)
    if config.data.eval_fraction:
        train, held_out = hold_out(
            train, config.data.eval_fraction, KnownRows() if splits_by_order else known, splits_by_order
        )
    known = known.after(train, held_out if config.data.eval_fraction else Corpus(()))
    return _with_distractors(Data(sources, train, held_out, preparer, known), config.data)


def load_retention_chats(sources: Sources, config: TrainConfig, encoder: Encoder) -> list[Tokens]:
    """Return a seeded shuffle of --retention_data or else of the built-in chats, less any that the template refuses."""
    reader = _retention_reader(config.reading)
    located = [each.source for each in sources.retention]
    if not located:
        reader = _retention_reader(ReadingConfig(skip_bad_rows=True))
        located = locate_sources(str(RETENTION_CHATS), reader.read_options)
    preparer = Preparer(reader, encoder, {"conversation": config.batch.generative_max_len})
    stores = []
    for source in located:
        store, _ = _open_or_write(source, preparer, source.fingerprint())
        if sources.retention:
            check_rows(source, store.summary, reader.reading.skip_bad_rows)
        stores.append(store)
    chats = [(store, entry) for store in stores for entry in store.conversations]
    order = np.random.RandomState(config.optimizer.seed).permutation(len(chats))[:MAX_RETENTION_CHATS]
    return [tokens for store, entry in (chats[index] for index in order) for tokens in store.read_example(entry)]


def _layout_reader(config: TrainConfig) -> LayoutReader:
    # --mode unified reads rows as --mode auto does, so the two share their token stores.
    mode = "auto" if config.objective.mode == "unified" else config.objective.mode
    return LayoutReader(mode, config.reading, reads_scores=config.objective.distill_weight > 0)


def _retention_reader(reading: ReadingConfig) -> LayoutReader:
    """The flags that name columns describe the training rows, so retention's chats are in a standard layout."""
    standard = ReadingConfig(data_encoding=reading.data_encoding, skip_bad_rows=reading.skip_bad_rows)
    return LayoutReader("generative", standard)


def _load_part(weighted: WeightedSource, preparer: Preparer, seed: int) -> TokenizedDataset:
    """Open or write one source's token store, and return its examples within --source_max_rows."""
    source = weighted.source
    fingerprint = source.fingerprint()
    store, is_cached = _open_or_write(source, preparer, fingerprint)
    check_rows(source, store.summary, preparer.layouts.reading.skip_bad_rows)
    pairs, conversations = store.pairs, store.conversations
    if weighted.max_rows is not None:
        rows = distinct(np.concatenate([pairs["row"], conversations["row"]]))
        kept = np.zeros(store.summary.num_rows, bool)
        kept[np.random.RandomState(seed).permutation(rows)[: weighted.max_rows]] = True
        pairs, conversations = (examples[kept[examples["row"]]] for examples in (pairs, conversations))
    return TokenizedDataset(
        source, fingerprint, store, pairs, conversations, preparer.encoder, weighted.weight, is_cached
    )


def _with_distractors(data: Data, config: DataConfig) -> Data:
    """Tokenise the sources of grounded rows again, with distractors that stay on their own side of the split."""
    if not (config.distractor_fraction or config.abstain_fraction):
        return data

    def distracted(*sides: TokenizedDataset) -> Sequence[TokenizedDataset]:
        rows = [part.conversations["row"] for part in sides]
        if not (sides[0].store.summary.layouts[GROUNDED] and any(map(len, rows))):
            return sides
        source = DistractedSource(sides[0].source, rows, config, data.preparer)
        store, _ = _open_or_write(source, data.preparer, sides[0].fingerprint + source.recipe)
        return [part.in_store(store, source) for part in sides]

    if config.eval_fraction and data.held_out.parts:
        train, held_out = zip(*map(distracted, data.train.parts, data.held_out.parts), strict=True)
    else:
        train, held_out = (tuple(distracted(part)[0] for part in side.parts) for side in (data.train, data.held_out))
    return replace(data, train=replace(data.train, parts=train), held_out=replace(data.held_out, parts=held_out))


def _open_or_write(source: Source, preparer: Preparer, fingerprint: str) -> tuple[TokenStore, bool]:
    """Return the token store of the source with this fingerprint, and whether it was in the cache already."""
    folder = private_folder("tokens") / combine_fingerprints(fingerprint, preparer.recipe)
    cache, remedy = f"the token cache in {cache_folder()}", "or set ADAPTGRIT_CACHE to another folder"
    try:
        store = open_store(folder)
    except OSError as error:
        raise system_refusal(f"{cache} cannot be read", error, f"Check its permissions, {remedy}") from None
    is_cached = store is not None
    try:
        with closing(_checked_chunks(source, preparer)) as chunks:
            store = store or write_store(folder, chunks)
    except OSError as error:
        raise system_refusal(f"{cache} cannot be written", error, f"Free some space, {remedy}") from None
    record_sources(folder, source.paths)
    return store, is_cached


def _checked_chunks(source: Source, preparer: Preparer) -> Generator[Chunk, None, None]:
    """Yield the source's tokenised chunks. Raise InputError at a bad row, unless bad rows are skipped."""
    seen = Summary()
    rows = hinted_rows(source, preparer.layouts)
    with closing(prepare_chunks(preparer, track(rows, f"Tokenising {source.name}"))) as chunks:
        for chunk in chunks:
            seen.add(chunk.summary)
            if seen.num_bad_rows and not preparer.layouts.reading.skip_bad_rows:
                more_rows = _count_remaining_bad_rows(source, preparer.layouts, seen)
                raise _bad_row_error(source, seen, more_rows)
            yield chunk


def _count_remaining_bad_rows(source: Source, layouts: LayoutReader, seen: Summary) -> bool:
    """Read on without tokenising, and add to `seen` for the count in the error message.

    Return whether rows are left uncounted.
    """
    if seen.num_bad_rows == seen.num_rows:
        return False
    rows = itertools.islice(hinted_rows(source, layouts), seen.num_rows, None)
    for row in itertools.islice(rows, _MAX_ROWS_COUNTED):
        seen.num_rows += 1
        try:
            layouts.read_outcomes(row)
        except BadRow as bad_row:
            seen.note_bad_row(row.place, bad_row)
    return next(rows, None) is not None


def check_rows(source: Source, summary: Summary, skip_bad_rows: bool) -> None:
    """Raise InputError if the source is empty, has only bad rows, or has bad rows that are not to be skipped."""
    if not summary.num_rows:
        raise InputError(f"{source.name} has no rows.\nGive a file with data, or leave it out.")
    if summary.num_bad_rows and (not skip_bad_rows or summary.num_bad_rows == summary.num_rows):
        raise _bad_row_error(source, summary)


def _bad_row_error(source: Source, summary: Summary, more_rows: bool = False) -> InputError:
    place, cause, remedy = summary.first_bad_row
    if summary.num_bad_rows < summary.num_rows:
        total = f"the first {summary.num_rows:,}" if more_rows else f"{summary.num_rows:,}"
        remedy += f", or pass --skip_bad_rows to leave such rows out ({summary.num_bad_rows:,} of {total} here)"
    # The location or the cause may quote text from the row, so its line breaks are removed.
    return InputError(" ".join(f"{source.name}, {place}: {cause}.".splitlines()) + f"\n{remedy}.")


def check_fields_used(summaries: Sequence[Summary], config: ReadingConfig) -> None:
    """Raise InputError if a column-mapping flag, such as --dataset_field, matched no row of any source."""
    used = {name for summary in summaries for name in summary.layouts}
    mapped = {
        DATASET_FIELD: config.dataset_field,
        RETRIEVAL_FIELD: config.retrieval_field,
        TEXT_FIELD: (config.text_field,) if config.text_field and config.text_field != "text" else (),
    }
    for flag, columns in mapped.items():
        if columns and flag not in used:
            raise InputError(
                f"no source has all the columns of {flag} {' '.join(columns)}.\nCheck their names, or drop the flag."
            )
