"""Parses the layouts of retrieval pairs."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from adaptgrit.dataset.examples import BadRow, DroppedRow, Pair, Text
from adaptgrit.dataset.layouts.conversations import parse_messages
from adaptgrit.dataset.layouts.fields import (
    Fields,
    as_boolean,
    as_list,
    is_blank,
    list_of,
    optional_text,
    parse_if_string,
    parse_list_cell,
    quoted,
    required_text,
)

NEGATIVE_COLUMN = re.compile(r"(hard_)?(neg|negative|negatives|negative_passages)(?:_?(\d+))?")
# Scores are stored in fp32.
_LARGEST_SCORE = 1e37


def read_pair(fields: Fields, query: str, positive: str, negatives: Sequence[str] | None = None) -> Pair:
    """Parse the named columns as a pair. Without `negatives`, every column named like a negative is used."""
    if negatives is None:
        numbered = [(int(match[3] or 0), name) for name in fields if (match := NEGATIVE_COLUMN.fullmatch(name))]
        negatives = [name for _, name in sorted(numbered)]
    pair = Pair(
        parse_text(parse_list_cell(fields[query]), f'"{query}"'),
        parse_passages(fields[positive], positive),
        tuple(text for column in negatives for text in parse_passages(fields.get(column), column)),
    )
    return _with_positives(pair, positive)


def read_standard(fields: Fields) -> Pair:
    """Parse gritlm's layout, or BGE's, in which "prompt" is the query's instruction."""
    pair = read_pair(fields, "query", "pos")
    instruction = optional_text(fields.get("prompt"), '"prompt"')
    if pair.query.instruction or not instruction.strip():
        return pair
    return dataclasses.replace(pair, query=Text(pair.query.text, instruction))


def read_labelled(fields: Fields, query: str, positive: str, negatives: Sequence[str] | None = None) -> Pair:
    """Parse a pair that may carry sentence-transformers' "label". A row labelled 0 is dropped."""
    label = fields.get("label")
    if as_boolean(label) is False:
        raise DroppedRow("labelled 0, so no positive")
    if as_boolean(label) is None and re.fullmatch(r"-?[\d.]+", str(label).strip()):
        raise BadRow(
            f'"label" is {label}, which does not say whether the texts match',
            "Use 1 for a match and 0 for none, or remove the column",
        )
    return read_pair(fields, query, positive, negatives)


def read_swift(fields: Fields) -> Pair:
    """Parse ms-swift's layout, in which the query and each passage are lists of messages."""

    def passages(column: str) -> tuple[Text, ...]:
        entries = list_of(fields.get(column), f'"{column}"')
        return tuple(_text_of_messages(entry if as_list(entry) is not None else [entry], column) for entry in entries)

    query = _text_of_messages(fields["messages"], "messages")
    return _with_positives(
        Pair(query, passages("positive_messages"), passages("negative_messages")), "positive_messages"
    )


def with_teacher_scores(pair: Pair, fields: Fields) -> Pair:
    """Return the pair with its row's "pos_scores" and "neg_scores", as FlagEmbedding names them, if it has any."""
    given = {column: _parse_scores(fields.get(f"{column}_scores"), f'"{column}_scores"') for column in ("pos", "neg")}
    if not any(given.values()):
        return pair
    scores: list[float] = []
    for column, texts in (("pos", pair.positives), ("neg", pair.negatives)):
        # A blank passage has been left out, and so its score is.
        if len(items := as_list(parse_list_cell(fields.get(column))) or []) == len(given[column]) > len(texts):
            given[column] = [score for score, item in zip(given[column], items, strict=True) if not is_blank(item)]
        if len(given[column]) != len(texts):
            raise BadRow(
                f'"{column}_scores" has {len(given[column])} scores for {len(texts)} passages',
                "Give one score for each passage, or none in this row",
            )
        scores += given[column]
    return dataclasses.replace(pair, scores=tuple(scores))


def _parse_scores(value: Any, what: str) -> list[float]:
    """Parse a list of numbers, or a single one."""
    items = [] if is_blank(value) else as_list(parse_if_string(value))
    with suppress(TypeError, ValueError, OverflowError):
        scores = [float(str(item)) for item in ([value] if items is None else items)]
        if all(abs(score) <= _LARGEST_SCORE for score in scores):
            return scores
    raise BadRow(f"{what} is {quoted(value)}", "Make it a list of finite numbers")


def _with_positives(pair: Pair, column: str) -> Pair:
    if not pair.positives:
        raise BadRow(f'"{column}" is empty, so the query has nothing to match', "Give it at least one passage")
    return pair


def _text_of_messages(value: Any, column: str) -> Text:
    """Join the messages into one text, with the system messages as its instruction."""
    messages = parse_messages(value, column)
    instruction = "\n".join(message["content"] for message in messages if message["role"] == "system")
    text = "\n".join(message["content"] for message in messages if message["role"] != "system")
    return Text(required_text(text, f'"{column}"'), instruction)


def parse_passages(value: Any, column: str) -> tuple[Text, ...]:
    """Return the passages in a column that holds one or a list of them, without blank ones."""
    items = as_list(parse_list_cell(value))
    present = [item for item in ([value] if items is None else items) if not is_blank(item)]
    return tuple(parse_text(item, f'a passage in "{column}"') for item in present)


def parse_text(value: Any, what: str) -> Text:
    """Parse a query or passage given as a string, as [instruction, text], or as an object with a title and text."""
    if isinstance(value, Mapping):
        fields = Fields(value, what)
        parts = [optional_text(fields.get("title"), what), optional_text(fields.first("text", "contents"), what)]
        return Text(required_text(" ".join(part for part in parts if part.strip()), what))
    if (items := as_list(value)) is None:
        return Text(required_text(value, what))
    if len(items) not in (1, 2):
        raise BadRow(f"{what} is a list of {len(items)} items", "Make it text, or [instruction, text]")
    instruction = optional_text(items[0], what) if len(items) == 2 else ""
    return Text(required_text(items[-1], what), instruction if instruction.strip() else "")
