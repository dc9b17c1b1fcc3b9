"""`adaptgrit synthesize`: has a model write questions about documents, and saves those that pass the filters.

With no writer, it saves spans of the passages as their queries.
"""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from adaptgrit.config.commands import SPANS, SynthesizeConfig
from adaptgrit.dataset.examples import gist
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.reading import Passage
from adaptgrit.dataset.spans import FEWEST_WORDS_OF_A_PASSAGE, cut_spans, span_words
from adaptgrit.rag.documents.library import Library, read_library
from adaptgrit.rag.embedding import write_jsonl
from adaptgrit.rag.synthesis import writers
from adaptgrit.rag.synthesis.filters import Filters, Reason
from adaptgrit.rag.synthesis.writers import Journal, Reply, parse_reply
from adaptgrit.retrieval.bm25 import split_words
from adaptgrit.utils.errors import InputError, RunError, require_extra
from adaptgrit.utils.ownership import claiming_file

logger = logging.getLogger(__name__)

# A shorter passage, such as "See below.", has nothing to ask about.
_FEWEST_WORDS = 5
_NUM_SAMPLES = 2
_SAMPLE_KEYS = ("query", "question", "answer", "source")

Row = dict[str, Any]


def synthesize_rows(config: SynthesizeConfig) -> dict[str, Any]:
    """Write the training and the held-out rows, and return what `adaptgrit synthesize --json` prints."""
    if config.server.endpoint:
        require_extra("documents", "--endpoint", "openai")
    target = Path(config.output).expanduser()
    held_out_target = target.with_name(f"{target.name.removesuffix('.jsonl')}.heldout.jsonl")
    with ExitStack() as claims:
        write_train, write_held_out = (
            claims.enter_context(claiming_file(path, "--output", config.overwrite))
            for path in (target, held_out_target)
        )
        library = read_library(config.documents, config.texts)
        everything = library.split()
        if config.model == SPANS:
            # A span says little about real questions, so none is held out.
            rows, filters, held_documents = _span_rows(everything, config), list[Row](), set[str]()
            counts = {"num_replies": 0, "num_replies_reused": 0, "num_failed": 0}
        else:
            journal = Journal(target.with_name(f".{target.name}.replies"))
            replies, counts = _collect_replies(_choose_passages(everything, config), config, journal)
            rows, filters = _filter(replies, config)
            if not rows:
                taken = ", ".join(f"{each['reason']}: {each['count']:,}" for each in filters if each["count"])
                raise RunError(
                    f"no question passed the filters ({taken}).\nTry a larger model; {journal.path} has the replies."
                )
            held_documents = _hold_out(Counter(str(each.document) for each, _ in rows), library, config, journal)
        train, held_out = _split_rows(rows, held_documents)
        # Held-out rows of an earlier call must not outlive it: they may be training rows now.
        if held_out or held_out_target.exists():
            write_jsonl(write_held_out, held_out)
        write_jsonl(write_train, train)
    return {
        "output": str(target),
        "held_out": str(held_out_target) if held_out else None,
        "num_rows": len(train),
        "num_held_out_rows": len(held_out),
        "num_documents": len(library.documents),
        "num_held_out_documents": len(held_documents),
        "num_passages": len(everything),
        **counts,
        "skipped_files": library.skipped,
        "samples": [{key: row[key] for key in _SAMPLE_KEYS if key in row} for row in _samples_of(train)],
        "filters": filters,
    }


def _span_rows(passages: list[Passage], config: SynthesizeConfig) -> list[tuple[Passage, Row]]:
    """Return a retrieval pair for each passage, whose query is a span of it. Training cuts further ones."""
    generator = np.random.RandomState(config.seed)
    return [
        (passage, {"query": span, "pos": [passage.text.text], "source": passage.name})
        for passage in _choose_passages(passages, config, FEWEST_WORDS_OF_A_PASSAGE, span_words)
        for span in cut_spans(passage.body, 1, generator)
    ]


def _choose_passages(
    passages: list[Passage],
    config: SynthesizeConfig,
    fewest_words: int = _FEWEST_WORDS,
    words_of: Callable[[str], list[str]] = split_words,
) -> list[Passage]:
    """Return the passages to write for. Those of a smaller --max_passages are among those of a larger one."""
    usable = [each for each in passages if len(words_of(each.body)) >= fewest_words]
    if not usable:
        raise InputError(f"no passage has {fewest_words} words or more.\nGive documents with more text.")
    if num_short := len(passages) - len(usable):
        logger.info("Passages too short to ask about: %s.", f"{num_short:,}")
    shuffled = sorted(usable, key=lambda each: combine_fingerprints(config.seed, each.text.text))
    chosen = set(shuffled[: config.max_passages])
    return [each for each in usable if each in chosen]


def _collect_replies(
    passages: list[Passage], config: SynthesizeConfig, journal: Journal
) -> tuple[list[tuple[Passage, Reply]], dict[str, int]]:
    """Ask for the replies that the journal lacks. Return each passage that has one with its reply, and the counts."""
    chats = [writers.request_for(each.text.text, config.questions_per_passage) for each in passages]
    # Where the model runs is no part of a request, since a server may come back on another port.
    seed = config.seed if config.temperature and not config.server.endpoint else None
    writer = None if config.server.endpoint else writers.open_writer(config)
    settings = (
        str(config.model),
        writer and writers.describe_weights(writer),
        config.temperature,
        seed,
        config.max_new_tokens,
    )
    keys = [combine_fingerprints(settings, chat) for chat in chats]
    if not writer:
        # A server may have said something else, such as that its model is loading.
        journal.replies = {key: reply for key, reply in journal.replies.items() if reply.is_cut or parse_reply(reply)}
    requests = {key: chat for key, chat in zip(keys, chats, strict=True) if key not in journal.replies}
    if num_reused := len(keys) - len(requests):
        logger.info("Replies kept from an earlier call: %s of %s.", f"{num_reused:,}", f"{len(keys):,}")
    if requests and writer:
        writers.write_locally(writer, config, requests, journal)
    elif requests:
        from adaptgrit.rag.synthesis.endpoint import write_on_server

        write_on_server(config, requests, journal, has_replies=num_reused > 0)
    replies = [(each, journal.replies[key]) for each, key in zip(passages, keys, strict=True) if key in journal.replies]
    if num_cut := sum(reply.is_cut for _, reply in replies):
        logger.info("Replies cut by --max_new_tokens, which lose their last question: %s.", f"{num_cut:,}")
    counts = {"num_replies": len(replies), "num_replies_reused": num_reused, "num_failed": len(keys) - len(replies)}
    return replies, counts


def _filter(
    replies: list[tuple[Passage, Reply]], config: SynthesizeConfig
) -> tuple[list[tuple[Passage, Row]], list[Row]]:
    """Return the rows that pass, each with its passage, and each filter's count and samples."""
    filters, rows = Filters(), []
    dropped: dict[Reason, list[Row]] = {reason: [] for reason in Reason}
    for passage, reply in replies:
        drafts = parse_reply(reply)
        if not drafts:
            dropped[Reason.UNREADABLE].append({"reply": reply.text[:200], "source": passage.name})
        for draft in drafts[: config.questions_per_passage]:
            if reason := filters.reason_to_drop(draft, passage.text.text):
                dropped[reason].append(vars(draft) | {"source": passage.name})
                continue
            row = {"question": draft.question, "context": passage.text.text, "answer": draft.answer}
            rows.append((passage, row | {"source": passage.name, "model_written": True, "model": str(config.model)}))
    report = [{"reason": why.value, "count": len(each), "samples": _samples_of(each)} for why, each in dropped.items()]
    return rows, report


def _hold_out(num_rows: Counter[str], library: Library, config: SynthesizeConfig, journal: Journal) -> set[str]:
    """Return the documents to hold out. A draw by its name and title decides for each, whatever others there are.

    With few documents, the draws may take too many rows or none, and are then corrected. So the journal records each
    document's side, which later calls keep.
    """
    if not config.eval_fraction:
        return set()

    def draw(name: str) -> float:
        digest = combine_fingerprints(config.seed, Path(name).name, library.documents[name].title)
        return int(digest, 16) / 16 ** len(digest)

    split = combine_fingerprints(config.seed, config.eval_fraction)
    paths, earlier = {name: str(Path(name).resolve()) for name in num_rows}, journal.sides.get(split, {})
    sides = {name: earlier.get(paths[name], False) for name in num_rows}
    largest_share = min(2 * config.eval_fraction, max(config.eval_fraction, 0.5))
    room = largest_share * num_rows.total() - sum(count for name, count in num_rows.items() if sides[name])
    new = sorted((name for name in num_rows if paths[name] not in earlier), key=draw)
    for name in new:
        if draw(name) < config.eval_fraction and num_rows[name] <= room:
            sides[name] = True
            room -= num_rows[name]
    if new and len(sides) > 1 and not any(sides.values()):
        sides[min(new, key=lambda name: max(num_rows[name], room))] = True
    if new:
        journal.add_sides(split, {paths[name]: sides[name] for name in new})
    if not any(sides.values()):
        logger.warning("No document is left to hold out, so no rows are. Give more documents, or split this one.")
    return {name for name, is_held_out in sides.items() if is_held_out}


def _split_rows(rows: list[tuple[Passage, Row]], held_documents: set[str]) -> tuple[list[Row], list[Row]]:
    """Return the training and the held-out rows. A text that documents on both sides have is only trained on."""
    train = [(passage, row) for passage, row in rows if passage.document not in held_documents]
    trained = {gist(passage.body) for passage, _ in train}
    held_out = [
        row for passage, row in rows if passage.document in held_documents and gist(passage.body) not in trained
    ]
    if num_shared := len(rows) - len(train) - len(held_out):
        logger.info("Held-out rows left out, since a training document has the same text: %s.", f"{num_shared:,}")
    return [row for _, row in train], held_out


def _samples_of(rows: list[Row]) -> list[Row]:
    return rows[:: max(1, len(rows) // _NUM_SAMPLES)][:_NUM_SAMPLES]
