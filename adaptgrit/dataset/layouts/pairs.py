"""Parses retrieval pairs: their queries, their passages, and the labels and scores that say whether they match."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

from adaptgrit.dataset.examples import BadRow, DroppedRow, Pair, Text, plain_name
from adaptgrit.dataset.layouts.conversations import Message, parse_messages
from adaptgrit.dataset.layouts.fields import (
    Fields,
    Opener,
    Use,
    as_items,
    as_list,
    ignoring,
    is_blank,
    list_of,
    optional_text,
    parse_list_cell,
    parse_serialised,
    quoted,
    required_text,
)

# A label says yes or no, unless its column holds other numbers too. A score is always graded: 1 may be 1 out of 5.
LABELS = (
    *("label", "labels", "gold_label", "binary_label", "relevance_label", "esci_label"),
    *("relevance", "relevant", "is_relevant", "match", "is_match", "is_positive"),
    *("is_duplicate", "is_paraphrase", "is_similar", "is_selected", "is_supporting", "has_answer", "hasanswer"),
)
SCORES = (
    *("score", "scores", "rating", "sim", "similarity"),
    *("similarity_score", "relatedness_score", "relevance_score", "match_score"),
)
_MATCHES = "true yes y match matched relevant related positive pos correct entailment duplicate paraphrase similar"
_MISMATCHES = (
    "false no n mismatch unmatched irrelevant unrelated negative neg hard_negative incorrect wrong dissimilar "
    "contradiction neutral refutes not_enough_info"
)
_WORDS = {
    **dict.fromkeys(_MATCHES.split(), True),
    **{f"{negation}_{word}": False for negation in ("no", "not", "non") for word in _MATCHES.split()},
    **dict.fromkeys(_MISMATCHES.split(), False),
    # SNLI's mark for a pair on which the annotators did not agree.
    plain_name("-"): False,
}
BINARY = {-1.0, 0.0, 1.0}
# The threshold that an error gives as an example lies this far up the scale.
_SUGGESTED_SHARE = 0.75

_NEGATIVE_COLUMN = re.compile(r"(hard_)?(neg|negative|negatives|negative_passages|negative_ctxs)(?:_?(\d+))?")
# The keys under which a passage that is an object has its text.
PASSAGE_TEXTS = (
    *("text", "contents", "content", "contexts"),
    *("passage_text", "paragraph_text", "page_content", "sentences"),
)
# Scores are stored in fp32.
_LARGEST_SCORE = 1e37


def read_pair(fields: Fields, query: str, positive: str, negatives: Sequence[str] | None = None) -> Pair:
    """Parse the named columns as a pair. See `read_negatives` for `negatives`."""
    objects: list[Fields] = []

    def open_positive(value: Any, what: str) -> Fields:
        objects.append(fields.opener(positive)(value, what))
        return objects[-1]

    pair = Pair(
        _noting_turns(parse_query(fields.use("query", query), query, fields.opener(query)), fields),
        parse_passages(fields.use("positive", positive), positive, open_positive),
        read_negatives(fields, negatives),
    )
    verdicts = read_passage_verdicts(objects) if len(objects) == len(pair.positives) else []
    return _keep_matches(_with_positives(pair, positive), verdicts, fields)


def read_standard(fields: Fields) -> Pair:
    """Parse gritlm's layout, or BGE's, in which "prompt" is the query's instruction.

    Under a "type" of symmetric_sts or the like, it is the passages' too.
    """
    pair = read_pair(fields, "query", "pos")
    if pair.query.instruction or is_blank(fields.get("prompt")):
        return pair
    instruction = optional_text(fields.use("instruction", "prompt"), '"prompt"')
    if not plain_name(str(fields.get("type"))).startswith("symmetric"):
        return pair.instructed(instruction, "")
    fields.use("symmetry", "type")
    return pair.instructed(instruction, instruction)


def read_swift(fields: Fields) -> Pair:
    """Parse ms-swift's layout, in which the query and each passage are lists of messages."""

    def passages(purpose: str) -> tuple[Text, ...]:
        column = f"{purpose}_messages"
        entries = list_of(fields.use(purpose, column), f'"{column}"')
        return tuple(_text_of_messages([each] if as_list(each) is None else each, fields, column) for each in entries)

    messages = parse_messages(fields.use("query", "messages"), "messages", fields.opener("messages"))
    query = _noting_turns(conversation_query(messages, "messages").instructed(_system_text(messages)), fields)
    pair = Pair(query, passages("positive"), passages(Use.NEGATIVE) + read_negatives(fields, []))
    return _with_positives(pair, "positive_messages")


def read_negatives(fields: Fields, columns: Sequence[str] | None = None) -> tuple[Text, ...]:
    """Return the passages of `columns`, or else of every column named like a negative, and any "rejected_response"."""
    if columns is None:
        numbered = [(int(match[3] or 0), name) for name in fields if (match := _NEGATIVE_COLUMN.fullmatch(name))]
        columns = [name for _, name in sorted(numbered)]
    if fields.is_unread("rejected_response") and "rejected_response" not in columns:
        columns = [*columns, "rejected_response"]
    return tuple(
        text for name in columns for text in parse_passages(fields.use(Use.NEGATIVE, name), name, fields.opener(name))
    )


def _with_positives(pair: Pair, column: str) -> Pair:
    if not pair.positives:
        raise BadRow(f'"{column}" is empty, so the query has nothing to match', "Give it at least one passage")
    return pair


def _text_of_messages(value: Any, fields: Fields, column: str) -> Text:
    """Join the messages into one text, with the system messages as its instruction."""
    messages = parse_messages(value, column, fields.opener(column))
    text = "\n".join(message["content"] for message in messages if message["role"] != "system")
    return Text(required_text(text, f'"{column}"'), _system_text(messages))


def _system_text(messages: Sequence[Message]) -> str:
    return "\n".join(message["content"] for message in messages if message["role"] == "system")


def _noting_turns(query: Text, fields: Fields) -> Text:
    if query.turns:
        fields.context.notes.append("with a conversation as the query")
    return query


def parse_query(value: Any, column: str, opener: Opener = Fields) -> Text:
    """Parse a query as `parse_text` does, or as a list of chat messages."""
    value = parse_list_cell(value)
    return parse_conversation(value, column, opener) or parse_text(value, f'"{column}"', opener)


def parse_passages(value: Any, column: str, opener: Opener = Fields) -> tuple[Text, ...]:
    """Return the passages in a column that holds one or a list of them, without blank ones."""
    present = [item for item in as_items(parse_list_cell(value)) if not is_blank(item)]
    return tuple(parse_text(item, f'a passage in "{column}"', opener) for item in present)


def parse_text(value: Any, what: str, opener: Opener = Fields) -> Text:
    """Parse a query or passage given as a string, as [instruction, text], or as an object with a title and text."""
    if isinstance(value, Mapping):
        return text_of_object(opener(value, what), what)
    items = as_list(value)
    if items is None:
        return Text(required_text(value, what))
    if len(items) not in (1, 2):
        raise BadRow(f"{what} is a list of {len(items)} items", "Make it text, or [instruction, text]")
    instruction = optional_text(items[0], what) if len(items) == 2 else ""
    return Text(required_text(items[-1], what), instruction if instruction.strip() else "")


def text_of_object(fields: Fields, what: str) -> Text:
    """Return a passage's text after its title. The text may be a list of sentences, as HotpotQA's is."""
    body = fields.use("text", *PASSAGE_TEXTS)
    if (sentences := as_list(body)) is not None:
        body = " ".join(optional_text(sentence, what).strip() for sentence in sentences)
    parts = [optional_text(fields.use("title", "title"), what), optional_text(body, what)]
    return Text(required_text(" ".join(part for part in parts if part.strip()), what))


def is_conversation(value: Any) -> bool:
    """Return whether the value is a list of chat messages."""
    first = next(iter(as_list(value) or ()), None)
    return isinstance(first, Mapping) and not {"role", "from"}.isdisjoint(map(plain_name, first))


def parse_conversation(value: Any, column: str, opener: Opener = Fields) -> Text | None:
    """Return the query of a list of messages, or of [instruction, messages]. Return None for any other value."""
    items, instruction = as_list(value) or [], ""
    if len(items) == 2 and is_conversation(items[1]):
        instruction, value = optional_text(items[0], f'the instruction in "{column}"'), items[1]
    if not is_conversation(value):
        return None
    return replace(conversation_query(parse_messages(value, column, opener), column), instruction=instruction)


def conversation_query(messages: Sequence[Message], column: str) -> Text:
    """Return what the user and the assistant have said, as a query. System messages and tool calls are left out."""
    turns = [(each["role"], each["content"]) for each in messages if each["role"] in ("user", "assistant")]
    turns = [(role, content) for role, content in turns if content.strip()]
    if not turns:
        raise BadRow(f'"{column}" has no message of the user', "Give it a question")
    return Text.of_turns(turns)


class NonMatch(DroppedRow):
    """Raised for a pair whose passages do not match its query. They can still be the query's negatives."""

    def __init__(self, reason: str, query: Text, passages: tuple[Text, ...]) -> None:
        super().__init__(reason)
        self.query, self.passages = query, passages


def apply_labels(pair: Pair, fields: Fields) -> Pair:
    """Return the pair with the passages that its row's labels and scores call non-matches among the negatives.

    Raise `NonMatch` if no positive is left, and `BadRow` for graded scores without --score_threshold.
    """
    return _keep_matches(pair, read_row_verdicts(fields, len(pair.positives)) or [], fields)


def _keep_matches(pair: Pair, verdicts: Sequence[bool | None], fields: Fields) -> Pair:
    """Move the positives whose verdict is False to the negatives. Raise `NonMatch` if that is all of them."""
    if False not in verdicts:
        return pair
    kept = [verdict is not False for verdict in verdicts]
    negatives = (*(text for text, is_kept in zip(pair.positives, kept, strict=True) if not is_kept), *pair.negatives)
    if not any(kept):
        is_scored = Use.SCORE in fields.context.uses.values()
        reason = "below --score_threshold" if is_scored else "labelled 0"
        raise NonMatch(f"{reason}, so no positive", pair.query, negatives)
    positives, evidence = tuple(compress(pair.positives, kept)), tuple(compress(pair.evidence, kept))
    return replace(pair, positives=positives, negatives=negatives, evidence=evidence)


def read_row_verdicts(fields: Fields, count: int, lists_only: bool = False) -> list[bool] | None:
    """Return whether each of `count` passages matches by the row's label and score, or None if it has neither."""
    sizes = {count} if lists_only else {1, count}
    by_label = _read_verdicts(fields, LABELS, count, sizes)
    # Beside a label, a score is a remark, unless a threshold is given.
    if by_label and fields.context.score_threshold is None:
        return by_label
    by_score = _read_verdicts(fields, SCORES, count, sizes)
    return [*map(min, by_label, by_score)] if by_label and by_score else by_label or by_score


def read_passage_verdicts(passages: Sequence[Fields]) -> list[bool | None]:
    """Return what each passage's own label says, if it has one. Its "score" is usually a retriever's, and no label."""
    columns = [next(filter(passage.is_unread, LABELS), None) for passage in passages]
    values = [as_number(passage[column]) for passage, column in zip(passages, columns, strict=True) if column]
    numbers = [value for value in values if value is not None]
    span = None if BINARY.issuperset(numbers) else (min(numbers), max(numbers))
    verdicts = []
    for passage, column in zip(passages, columns, strict=True):
        verdict = _judge(passage[column], passage, column, span) if column else None
        verdicts.append(verdict)
        if column and verdict is not None:
            passage.use(Use.LABEL, column)
    return verdicts


def _read_verdicts(fields: Fields, columns: tuple[str, ...], count: int, sizes: set[int]) -> list[bool] | None:
    """Return whether each of `count` passages matches, by the first of these columns that says, or else None."""
    for column in filter(fields.is_unread, columns):
        values = as_items(parse_serialised(fields[column]))
        # A list of another length is a teacher's scores of the positives and the negatives.
        if len(values) not in sizes:
            continue
        verdicts = [_judge(value, fields, column, fields.context.hints.graded.get(column)) for value in values]
        if None not in verdicts:
            fields.use(Use.LABEL if column in LABELS else Use.SCORE, column)
            return [bool(verdict) for verdict in verdicts] * (count // len(values))
    return None


def _judge(value: Any, fields: Fields, column: str, span: tuple[float, float] | None) -> bool | None:
    """Return whether one label or score means a match, or None for a label that is the name of a class.

    `span` is the lowest and the highest value of a column that is graded.
    """
    name, number, threshold = fields.name_of(column), as_number(value), fields.context.score_threshold
    if number is None:
        verdict = as_verdict(value)
        if verdict is None and column in SCORES:
            raise BadRow(
                f"{quoted(name)} is {quoted(value)}, which does not say whether the texts match",
                f"Make it a number, or pass {ignoring(name)} if every pair matches",
            )
        return verdict
    low, high = span or (number, number)
    if column in LABELS and not span and number in BINARY:
        return number > 0
    if threshold is None and column == "label" and high == 2 and fields.keys() >= {"premise", "hypothesis"}:
        fields.context.notes.append("with NLI's labels, where 0 is entailment and so the match")
        return number == 0
    if threshold is None:
        scale = f" on a scale that runs from {low:g} to {high:g} here" if low < high else ""
        raise BadRow(
            f"{quoted(name)} is {number:g}{scale}, which does not say whether the texts match",
            f"If higher is closer, give the least value of a match, as in --score_threshold "
            f"{low + _SUGGESTED_SHARE * (high - low):g}; or pass {ignoring(name)} if every pair matches",
        )
    return number >= threshold


def as_number(value: Any) -> float | None:
    """Return a finite number, which may have a decimal comma, or None for anything else."""
    with suppress(ValueError):
        if math.isfinite(number := float(str(value).replace(",", "."))):
            return number
    return None


def as_verdict(value: Any) -> bool | None:
    """Return whether a label says that the texts match, or None if it says neither yes nor no."""
    number = as_number(value)
    if number is not None and number in BINARY:
        return number > 0
    return _WORDS.get(plain_name(str(value)))


def with_teacher_scores(pair: Pair, fields: Fields) -> Pair:
    """Return the pair with its row's "pos_scores" and "neg_scores", as FlagEmbedding names them, if it has any."""
    given = {
        column: _parse_scores(fields.use("teacher's scores", f"{column}_scores"), f'"{column}_scores"')
        for column in ("pos", "neg")
    }
    if not any(given.values()):
        return pair
    scores: list[float] = []
    for column, texts in (("pos", pair.positives), ("neg", pair.negatives)):
        # A blank passage has been left out, and so its score is.
        items = as_list(parse_list_cell(fields.get(column))) or []
        if len(items) == len(given[column]) > len(texts):
            given[column] = [score for score, item in zip(given[column], items, strict=True) if not is_blank(item)]
        if len(given[column]) != len(texts):
            raise BadRow(
                f'"{column}_scores" has {len(given[column])} scores for {len(texts)} passages',
                "Give one score for each passage, or none in this row",
            )
        scores += given[column]
    return replace(pair, scores=tuple(scores))


def _parse_scores(value: Any, what: str) -> list[float]:
    """Parse a list of numbers, or a single one."""
    items = as_items(parse_serialised(value))
    with suppress(TypeError, ValueError, OverflowError):
        scores = [float(str(item)) for item in items]
        if all(abs(score) <= _LARGEST_SCORE for score in scores):
            return scores
    raise BadRow(f"{what} is {quoted(value)}", "Make it a list of finite numbers")
