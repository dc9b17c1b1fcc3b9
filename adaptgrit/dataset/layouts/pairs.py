"""Parses the layouts of retrieval pairs."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from adaptgrit.dataset.examples import BadRow, Pair, Text
from adaptgrit.dataset.layouts.fields import (
    Fields,
    Opener,
    as_list,
    is_blank,
    list_of,
    optional_text,
    parse_if_string,
    parse_list_cell,
    quoted,
    required_text,
)
from adaptgrit.dataset.layouts.labels import keep_matches, read_passage_verdicts
from adaptgrit.dataset.layouts.messages import Message, parse_messages
from adaptgrit.dataset.layouts.queries import conversation_query, parse_conversation
from adaptgrit.dataset.rows import plain_name

NEGATIVE_COLUMN = re.compile(r"(hard_)?(neg|negative|negatives|negative_passages|negative_ctxs)(?:_?(\d+))?")
PASSAGE_TEXTS = (
    "text",
    "contents",
    "content",
    "contexts",
    "passage_text",
    "paragraph_text",
    "page_content",
    "sentences",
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
    return keep_matches(_with_positives(pair, positive), verdicts, fields)


def read_negatives(fields: Fields, columns: Sequence[str] | None = None) -> tuple[Text, ...]:
    """Return the passages of `columns`, or else of every column named like a negative, and any "rejected_response"."""
    if columns is None:
        numbered = [(int(match[3] or 0), name) for name in fields if (match := NEGATIVE_COLUMN.fullmatch(name))]
        columns = [name for _, name in sorted(numbered)]
    if fields.is_unread("rejected_response") and "rejected_response" not in columns:
        columns = [*columns, "rejected_response"]
    return tuple(
        text for name in columns for text in parse_passages(fields.use("negative", name), name, fields.opener(name))
    )


def read_standard(fields: Fields) -> Pair:
    """Parse gritlm's layout, or BGE's, in which "prompt" is the query's instruction.

    Under a "type" of symmetric_sts or the like, it is the passages' too.
    """
    pair = read_pair(fields, "query", "pos")
    if pair.query.instruction or is_blank(fields.get("prompt")):
        return pair
    instruction = optional_text(fields.use("instruction", "prompt"), '"prompt"')

    def instructed(*texts: Text) -> tuple[Text, ...]:
        return tuple(text.instructed(instruction) for text in texts)

    if not plain_name(str(fields.get("type"))).startswith("symmetric"):
        return dataclasses.replace(pair, query=instructed(pair.query)[0])
    fields.use("symmetry", "type")
    return Pair(instructed(pair.query)[0], instructed(*pair.positives), instructed(*pair.negatives))


def read_swift(fields: Fields) -> Pair:
    """Parse ms-swift's layout, in which the query and each passage are lists of messages."""

    def passages(purpose: str) -> tuple[Text, ...]:
        entries = list_of(fields.use(purpose, column := f"{purpose}_messages"), f'"{column}"')
        return tuple(_text_of_messages([each] if as_list(each) is None else each, fields, column) for each in entries)

    messages = parse_messages(fields.use("query", "messages"), "messages", fields.opener("messages"))
    query = _noting_turns(conversation_query(messages, "messages").instructed(_system_text(messages)), fields)
    pair = Pair(query, passages("positive"), passages("negative") + read_negatives(fields, []))
    return _with_positives(pair, "positive_messages")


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
    items = as_list(parse_list_cell(value))
    present = [item for item in ([value] if items is None else items) if not is_blank(item)]
    return tuple(parse_text(item, f'a passage in "{column}"', opener) for item in present)


def parse_text(value: Any, what: str, opener: Opener = Fields) -> Text:
    """Parse a query or passage given as a string, as [instruction, text], or as an object with a title and text."""
    if isinstance(value, Mapping):
        return text_of_object(opener(value, what), what)
    if (items := as_list(value)) is None:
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
