"""Describes the data that a run would train on, as JSON-ready values, and writes its examples out.

`adaptgrit data` shows all of it, and `train` one line per source.
"""

import itertools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from adaptgrit.config.settings import ReadingConfig, TrainConfig
from adaptgrit.dataset.corpus import Corpus, Kind, TokenizedDataset, distinct, is_among
from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.layouts.detection import hinted_rows
from adaptgrit.dataset.layouts.fields import Use, ignoring, is_metadata, plain_path
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.summary import LOST_EVIDENCE, Summary
from adaptgrit.dataset.tokens import Tokens

logger = logging.getLogger(__name__)

_NUM_CONTRADICTIONS_SHOWN = 10

# An entry of a source's `pairs` or `conversations`, with that source.
_Entry = tuple[TokenizedDataset, Any]

# Nobody needs to be told what these are read as.
_STANDARD_COLUMNS = ("messages", "messages.role", "messages.content", "query", "pos", "neg")
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_LIMIT_FLAGS = {"query": "query_max_len", "passage": "passage_max_len", "conversation": "generative_max_len"}


def describe_briefly(data: Data, config: TrainConfig, uses_default_template: bool) -> None:
    """Log one line per source, and any bad rows, overlap with held-out data or use of the default template."""
    for label, corpus in (("Data", data.train), ("Held out", data.held_out)):
        for source in (describe_source(part, config.reading) for part in corpus.parts):
            logger.info("%s: %s: %s.", label, source["name"], summarise_source(source))
            log_columns(source["name"], source["columns"])
            if count := source["notes"].get(LOST_EVIDENCE):
                logger.warning(
                    "In %s, the model has to find a passage without seeing the answer in it. Raise "
                    "--passage_max_len, or split the contexts.",
                    _counted(count, "pairs"),
                )
            if source["first_bad_row"]:
                logger.warning("The first bad row of %s is %s.", source["name"], source["first_bad_row"])
    if shared := summarise_overlap(find_overlap(data.train, data.held_out)):
        logger.warning("--eval_data shares %s with --train_data, which flatters its scores.", shared)
    if uses_default_template and data.train.has_chats and not config.data.chat_template:
        logger.info("The model has no chat template, so the built-in one named plain is used and exported.")


def describe_source(part: TokenizedDataset, reading: ReadingConfig) -> dict[str, Any]:
    """Return one source's entry in the report: its counts, token lengths, and the rows truncated or left out."""
    summary = part.store.summary
    dropped, notes = summary.left_out, dict(summary.notes)
    if len(part.pairs) and any("no_in_batch_neg" in f"{path.parent.name}/{path.name}" for path in part.source.paths):
        note = "with in-batch negatives, which FlagEmbedding turns off for this name (--batch_size 1 does)"
        notes[note] = len(part.pairs)
    num_kept = len(part.pairs) + len(part.conversations) + part.num_split_off
    num_over = len(part.store.pairs) + len(part.store.conversations) - num_kept
    if num_over:
        dropped["over --source_max_rows"] = num_over
    return {
        "name": part.source.name,
        "layouts": dict(summary.layouts),
        "rows": summary.num_rows,
        "pairs": len(part.pairs),
        "conversations": len(part.conversations),
        "split_off": part.num_split_off,
        "weight": part.weight,
        "lengths": {kind: _percentiles(counts) for kind, counts in summary.lengths.items()},
        "estimated_lengths": summary.num_estimated_lengths,
        "truncated": dict(summary.truncated),
        "dropped": dropped,
        "notes": notes,
        "columns": describe_columns(summary, reading),
        "first_bad_row": ": ".join(summary.first_bad_row[:2]) or None,
        "duplicates": sum(len(kind) - len(distinct(kind["key"])) for kind in (part.pairs, part.conversations)),
        "from_cache": part.from_cache,
    }


def _percentiles(counts: Counter[int]) -> dict[str, int]:
    """Return the report's percentiles of a histogram of lengths."""
    lengths = sorted(counts)
    cumulative = np.cumsum([counts[length] for length in lengths])
    return {
        name: lengths[cumulative.searchsorted(cumulative[-1] * share / 100)] for name, share in _PERCENTILES.items()
    }


def summarise_source(source: dict[str, Any]) -> str:
    """Return a one-line summary of a `describe_source` result."""
    counts = [_counted(source[kind], kind) for kind in ("pairs", "conversations") if source[kind]]
    notes = [f"{count:,} cut by --{_LIMIT_FLAGS[kind]}" for kind, count in source["truncated"].items()]
    if source["estimated_lengths"]:
        notes.append(f"{source['estimated_lengths']:,} too long to count, with a length estimated from the opening")
    notes += [f"{count:,} left out ({reason})" for reason, count in source["dropped"].items()]
    notes += [f"{count:,} {note}" for note, count in source["notes"].items()]
    if source["duplicates"]:
        notes.append(f"{source['duplicates']:,} repeated")
    if notes and source["split_off"]:
        notes[0] = f"before the split, {notes[0]}"
    layouts = f" ({', '.join(source['layouts'])})" if source["layouts"] else ""
    return "; ".join([(" and ".join(counts) or "nothing") + layouts, *notes])


def _counted(count: int, plural: str) -> str:
    """Return the count with its noun, in the singular or the plural."""
    return f"{count:,} {plural if count > 1 else plural.replace('ies', 'y').removesuffix('s')}"


def describe_columns(summary: Summary, reading: ReadingConfig) -> dict[str, Any]:
    """Return what each column is `used` as, the rows in which each is `ignored`, and the `unexpected` among those."""
    on_purpose = set(map(plain_path, reading.ignore_columns))
    unexpected = [name for name in summary.ignored_columns if not (is_metadata(name) or plain_path(name) in on_purpose)]
    return {"used": dict(summary.used_columns), "ignored": dict(summary.ignored_columns), "unexpected": unexpected}


def summarise_columns(columns: dict[str, Any]) -> list[str]:
    """Return a sentence on the columns that are used, and one on those that are ignored, where there are any.

    The keys of nested objects are listed only where they say more than that the object is read.
    """
    used = [
        f"{name} as {purpose}"
        for name, purpose in columns["used"].items()
        if "." not in name or purpose in (Use.LOSS_MARK, Use.LABEL, Use.REASONING)
    ]
    ignored = [
        f"{name} (in {_counted(count, 'rows')})" if name in columns["used"] else name
        for name, count in columns["ignored"].items()
    ]
    return [f"{title}: {', '.join(names)}." for title, names in (("Used", used), ("Ignored", ignored)) if names]


def log_columns(source: str, columns: dict[str, Any]) -> None:
    """Log what becomes of a source's columns, and warn of those that may have been meant as part of its examples."""
    if sentences := summarise_columns(columns):
        is_plain = not columns["ignored"] and all(name in _STANDARD_COLUMNS for name in columns["used"])
        logger.log(logging.DEBUG if is_plain else logging.INFO, "  %s", " ".join(sentences))
    warn_of_unused_columns(source, columns)


def warn_of_unused_columns(source: str, columns: dict[str, Any]) -> None:
    if names := columns["unexpected"]:
        logger.warning(
            "%s has columns that are not trained on: %s. If that is as intended, pass %s.",
            source,
            ", ".join(names),
            ignoring(*names),
        )


def find_overlap(train: Corpus, held_out: Corpus) -> dict[str, int]:
    """Count the distinct held-out queries, positive passages and conversations that are also trained on."""

    def count_shared(keys_of: Callable[[TokenizedDataset], np.ndarray]) -> int:
        trained, held = (np.concatenate([keys_of(part) for part in corpus.parts]) for corpus in (train, held_out))
        return int(is_among(distinct(held), distinct(trained)).sum())

    if not held_out.parts:
        return {}
    return {
        "queries": count_shared(lambda part: part.sequence_keys("queries")),
        "passages": count_shared(lambda part: part.sequence_keys("positives")),
        "conversations": count_shared(lambda part: part.conversations["key"]),
    }


def summarise_overlap(overlap: dict[str, int]) -> str:
    """Return a `find_overlap` result as text, which is empty if nothing is shared."""
    return ", ".join(_counted(count, kind) for kind, count in overlap.items() if count)


def find_contradictions(corpus: Corpus) -> list[dict[str, Any]]:
    """Return for each kind of contradiction its `count`, and the two `rows` of each of the first few."""
    found: dict[str, list[tuple[_Entry, _Entry]]] = {}
    for entries in _same_questions(corpus, "pairs"):
        if conflict := _compare_pairs(entries):
            found.setdefault(conflict[0], []).append(conflict[1:])
    for entries in _same_questions(corpus, "conversations"):
        if rivals := _compare_replies(entries):
            found.setdefault("the same prompt has different replies", []).append(rivals)
    return [
        {
            "kind": kind,
            "count": len(cases),
            "rows": [[part.locate(entry) for part, entry in case] for case in cases[:_NUM_CONTRADICTIONS_SHOWN]],
        }
        for kind, cases in found.items()
    ]


def _same_questions(corpus: Corpus, kind: Kind) -> Iterator[list[_Entry]]:
    """Yield the examples of each question that has more than one."""
    if not corpus.parts:
        return
    questions = np.sort(np.concatenate([part.examples(kind)["question"] for part in corpus.parts]))
    repeated = distinct(questions[1:][questions[1:] == questions[:-1]])
    by_question: dict[int, list[_Entry]] = {}
    for part in corpus.parts:
        examples = part.examples(kind)
        for entry in examples[is_among(examples["question"], repeated)]:
            by_question.setdefault(int(entry["question"]), []).append((part, entry))
    yield from by_question.values()


def _compare_pairs(entries: list[_Entry]) -> tuple[str, _Entry, _Entry] | None:
    """Return the kind of contradiction among the pairs of one query, and two pairs that show it."""
    positives: dict[int, _Entry] = {}
    negatives: dict[int, _Entry] = {}
    rival = None
    for own in entries:
        part, entry = own
        passages = part.store.sequences["text"][entry["first"] + 1 : entry["first"] + entry["count"]].tolist()
        matches = passages[: entry["num_positives"]]
        if positives and positives.keys().isdisjoint(matches):
            rival = rival or own
        for key in matches:
            positives.setdefault(key, own)
        for key in passages[len(matches) :]:
            negatives.setdefault(key, own)
    if shared := positives.keys() & negatives.keys():
        key = min(shared)
        return "a passage is both a positive and a negative of one query", positives[key], negatives[key]
    if rival:
        return "the same query has different positives, which is right if both match", entries[0], rival
    return None


def _compare_replies(entries: list[_Entry]) -> tuple[_Entry, _Entry] | None:
    """Return two conversations that differ in their replies. Their system messages and tools must be equal."""
    by_opening: dict[bytes, _Entry] = {}
    for part, entry in entries:
        tokens = part.store.read(entry["first"])
        first = by_opening.setdefault(tokens.ids[: tokens.mask.argmax()].tobytes(), (part, entry))
        if first[1]["key"] != entry["key"]:
            return first, (part, entry)
    return None


def sample_rows(part: TokenizedDataset, tokenizer: Any, count: int) -> list[dict[str, Any]]:
    """Return the first `count` pairs and conversations, decoded from their stored tokens.

    Each text is a list of spans, in which trained or pooled tokens are marked.
    """
    shown = []
    for entry in part.pairs[:count]:
        query, *passages = part.store.read_example(entry)
        negatives = passages[entry["num_positives"] :]
        shown += [("query", query), ("positive", passages[0]), *(("negative", tokens) for tokens in negatives[:1])]
    for entry in part.conversations[:count]:
        shown += [("conversation", tokens) for tokens in part.store.read_example(entry)]
    return [{"kind": kind, "spans": _spans(tokens, tokenizer)} for kind, tokens in shown]


def _spans(tokens: Tokens, tokenizer: Any) -> list[dict[str, Any]]:
    """Decode the tokens, and return a span of text for each run of equal mask values."""
    spans, end, shown = [], 0, ""
    for marked, run in itertools.groupby(tokens.mask.tolist()):
        end += len(list(run))
        # Decode from the start each time, because SentencePiece drops the leading space of a run decoded alone.
        text = tokenizer.backend_tokenizer.decode(tokens.ids[:end].tolist(), skip_special_tokens=False)
        spans.append({"text": text[len(shown) :], "marked": marked})
        shown = text
    return spans


def dump_examples(path: Path, data: Data) -> None:
    """Write the training examples to `path` as JSONL.

    Texts are written whole, even where their tokens are truncated.
    """
    with path.open("w", encoding="utf-8") as file:
        for part in data.train.parts:
            has_pair = np.zeros(part.store.summary.num_rows, bool)
            has_conversation = np.zeros(part.store.summary.num_rows, bool)
            has_pair[part.pairs["row"]] = True
            has_conversation[part.conversations["row"]] = True
            entries = iter(part.pairs)
            for number, row in enumerate(hinted_rows(part.source, data.preparer.layouts)):
                if not has_pair[number] and not has_conversation[number]:
                    continue
                for example in data.preparer.layouts.read_examples(row, Summary()):
                    is_kept = has_pair[number] if isinstance(example, Pair) else has_conversation[number]
                    if not is_kept:
                        continue
                    if isinstance(example, Pair):
                        example = _without_excluded(example, part, next(entries), data.train.excluded_negatives)
                    file.write(json.dumps(example.to_json(), ensure_ascii=False) + "\n")


def _without_excluded(pair: Pair, part: TokenizedDataset, entry: np.void, excluded_negatives: np.ndarray) -> Pair:
    """Return the pair without the negatives whose keys are in `excluded_negatives`."""
    keys = part.store.sequences["key"][entry["first"] + 1 + entry["num_positives"] : entry["first"] + entry["count"]]
    is_kept = (~is_among(keys, excluded_negatives)).tolist()
    scores = itertools.compress(pair.scores, [True] * len(pair.positives) + is_kept)
    return Pair(pair.query, pair.positives, tuple(itertools.compress(pair.negatives, is_kept)), tuple(scores))
