"""Loads the data that the flags name as tokenised corpora, through the on-disk token cache."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from adaptgrit.config.settings import ReadingConfig, TrainConfig
from adaptgrit.dataset.builtin import RETENTION_CHATS
from adaptgrit.dataset.cache import cache_folder, private_folder, record_sources
from adaptgrit.dataset.corpus import Corpus, TokenizedDataset, distinct
from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.layouts.detection import LayoutReader, hinted_rows
from adaptgrit.dataset.layouts.refusals import DATASET_FIELD, RETRIEVAL_FIELD, TEXT_FIELD
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.readers.source import Source, combine_fingerprints, number_python_sources, system_refusal
from adaptgrit.dataset.splits import KnownRows, hold_out
from adaptgrit.dataset.summary import Summary
from adaptgrit.dataset.tokenization.distractors import DistractedSource
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.preparation import Limits, Preparer, prepare_chunks
from adaptgrit.dataset.tokenization.store import (
    STORE_VERSION,
    Chunk,
    TokenStore,
    open_store,
    write_store,
)
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.progress import track

_MAX_ROWS_COUNTED = 200_000
# Each chat's targets are cached, on the host and in every checkpoint.
MAX_RETENTION_CHATS = 1000
_RETENTION_READER = LayoutReader.for_flags("generative", ReadingConfig(), reads_scores=False)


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
    retention: list[WeightedSource] = dataclasses.field(default_factory=list)


@dataclass(frozen=True)
class Data:
    """The tokenised training and held-out data, and the preparer that tokenised them."""

    sources: Sources
    train: Corpus
    held_out: Corpus
    preparer: Preparer
    # With this run's own rows.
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
    options = _layout_reader(config).read_options(config.reading)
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
        for source in locate_sources(entry, _RETENTION_READER.read_options(_retention_reading(config)))
    ]
    groups = train, held_out, retention
    named = iter(number_python_sources([each.source for group in groups for each in group]))
    return Sources(*([dataclasses.replace(each, source=next(named)) for each in group] for group in groups))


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
    preparer = Preparer(
        _layout_reader(config),
        encoder,
        Limits(batch.query_max_len, batch.passage_max_len, batch.generative_max_len),
        {"query": objective.query_instruction or "", "passage": objective.passage_instruction or ""},
    )
    recipe = _recipe_of(preparer, config.reading)

    def load(weighted: Sequence[WeightedSource]) -> Corpus:
        return Corpus(tuple(_load_part(entry, preparer, recipe, config) for entry in weighted))

    train, held_out = load(sources.train), load(sources.held_out)
    check_fields_used([part.store.summary for part in train.parts + held_out.parts], config.reading)
    known = rows_seen(train)
    if config.data.eval_fraction:
        train, held_out = hold_out(train, config.data.eval_fraction, known, splits_by_order)
    known = known.after(train, held_out if config.data.eval_fraction else Corpus(()))
    return _with_distractors(Data(sources, train, held_out, preparer, known), recipe, config)


def load_retention_chats(sources: Sources, config: TrainConfig, encoder: Encoder) -> list[Tokens]:
    """Return a seeded shuffle of --retention_data or else of the built-in chats, less any that the template refuses."""
    reading, located = _retention_reading(config), [each.source for each in sources.retention]
    if not located:
        reading = ReadingConfig(skip_bad_rows=True)
        located = locate_sources(str(RETENTION_CHATS), _RETENTION_READER.read_options(reading))
    length = config.batch.generative_max_len
    preparer = Preparer(_RETENTION_READER, encoder, Limits(length, length, length), {"query": "", "passage": ""})
    recipe = _recipe_of(preparer, reading)
    stores = []
    for source in located:
        key = combine_fingerprints(source.fingerprint(), recipe)
        store, _ = _open_or_write(key, source, preparer, reading.skip_bad_rows)
        if sources.retention:
            check_rows(source, store.summary, reading.skip_bad_rows)
        stores.append(store)
    chats = [(store, entry) for store in stores for entry in store.conversations]
    order = np.random.RandomState(config.optimizer.seed).permutation(len(chats))[:MAX_RETENTION_CHATS]
    return [tokens for store, entry in (chats[index] for index in order) for tokens in store.read_example(entry)]


def _retention_reading(config: TrainConfig) -> ReadingConfig:
    """The flags that name columns describe the training rows, so retention's chats are in a standard layout."""
    return ReadingConfig(data_encoding=config.reading.data_encoding, skip_bad_rows=config.reading.skip_bad_rows)


def _recipe_of(preparer: Preparer, reading: ReadingConfig) -> str:
    """Return a hash of all that decides how a source's rows become tokens."""
    return combine_fingerprints(
        STORE_VERSION,
        dataclasses.astuple(preparer.layouts),
        dataclasses.astuple(preparer.limits),
        preparer.instructions,
        preparer.encoder.recipe,
        reading.data_encoding,
        reading.column_names,
    )


def _with_distractors(data: Data, recipe: str, config: TrainConfig) -> Data:
    """Tokenise the sources of grounded rows again, with distractors that stay on their own side of the split."""
    preparer = data.preparer

    def distracted(*sides: TokenizedDataset) -> Sequence[TokenizedDataset]:
        rows = [part.conversations["row"] for part in sides]
        settings = config.data.distractor_fraction, config.data.abstain_fraction
        if not (any(settings) and sides[0].store.summary.layouts["grounded"] and any(map(len, rows))):
            return sides
        source = DistractedSource(sides[0].source, rows, config.data, preparer)
        key = combine_fingerprints(sides[0].fingerprint, recipe, source.recipe)
        store, _ = _open_or_write(key, source, preparer, config.reading.skip_bad_rows)
        return [part.in_store(store, source) for part in sides]

    if config.data.eval_fraction and data.held_out.parts:
        train, held_out = zip(*map(distracted, data.train.parts, data.held_out.parts), strict=True)
    else:
        train, held_out = (tuple(distracted(part)[0] for part in side.parts) for side in (data.train, data.held_out))
    return dataclasses.replace(
        data,
        train=dataclasses.replace(data.train, parts=train),
        held_out=dataclasses.replace(data.held_out, parts=held_out),
    )


def _layout_reader(config: TrainConfig) -> LayoutReader:
    # --mode unified reads rows as --mode auto does, so the two share their token stores.
    mode = "auto" if config.objective.mode == "unified" else config.objective.mode
    return LayoutReader.for_flags(mode, config.reading, reads_scores=config.objective.distill_weight > 0)


def _load_part(weighted: WeightedSource, preparer: Preparer, recipe: str, config: TrainConfig) -> TokenizedDataset:
    """Open or write one source's token store, and return its examples within --source_max_rows."""
    source, skip_bad_rows = weighted.source, config.reading.skip_bad_rows
    fingerprint = source.fingerprint()
    store, is_cached = _open_or_write(combine_fingerprints(fingerprint, recipe), source, preparer, skip_bad_rows)
    summary = store.summary
    check_rows(source, summary, skip_bad_rows)
    pairs, conversations = store.pairs, store.conversations
    if weighted.max_rows is not None:
        rows = distinct(np.concatenate([pairs["row"], conversations["row"]]))
        kept = np.zeros(summary.num_rows, bool)
        kept[np.random.RandomState(config.optimizer.seed).permutation(rows)[: weighted.max_rows]] = True
        pairs, conversations = (examples[kept[examples["row"]]] for examples in (pairs, conversations))
    return TokenizedDataset(source, fingerprint, store, pairs, conversations, weighted.weight, from_cache=is_cached)


def _open_or_write(key: str, source: Source, preparer: Preparer, skip_bad_rows: bool) -> tuple[TokenStore, bool]:
    """Return the token store with this key, and whether it was in the cache already."""
    folder = private_folder("tokens") / key
    cache, remedy = f"the token cache in {cache_folder()}", "or set ADAPTGRIT_CACHE to another folder"
    try:
        store = open_store(folder)
    except OSError as error:
        raise system_refusal(f"{cache} cannot be read", error, f"Check its permissions, {remedy}") from None
    is_cached = store is not None
    try:
        with closing(_checked_chunks(source, preparer, skip_bad_rows)) as chunks:
            store = store or write_store(folder, chunks)
    except OSError as error:
        raise system_refusal(f"{cache} cannot be written", error, f"Free some space, {remedy}") from None
    record_sources(folder, source.paths)
    return store, is_cached


def _checked_chunks(source: Source, preparer: Preparer, skip_bad_rows: bool) -> Generator[Chunk, None, None]:
    """Yield the source's tokenised chunks. Raise InputError at a bad row, unless bad rows are skipped."""
    seen = Summary()
    rows = hinted_rows(source, preparer.layouts)
    with closing(prepare_chunks(preparer, track(rows, f"Tokenising {source.name}"))) as chunks:
        for chunk in chunks:
            seen.add(chunk.summary)
            if seen.num_bad_rows and not skip_bad_rows:
                raise _bad_row_error(source, seen, _count_remaining_bad_rows(source, preparer, seen))
            yield chunk


def _count_remaining_bad_rows(source: Source, preparer: Preparer, seen: Summary) -> bool:
    """Read on without tokenising, and add to `seen` for the count in the error message.

    Return whether rows are left uncounted.
    """
    if seen.num_bad_rows == seen.num_rows:
        return False
    rows = itertools.islice(hinted_rows(source, preparer.layouts), seen.num_rows, None)
    for row in itertools.islice(rows, _MAX_ROWS_COUNTED):
        seen.num_rows += 1
        try:
            preparer.layouts.read_examples(row, Summary())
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
    place, cause, remedy = summary.first_fault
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
