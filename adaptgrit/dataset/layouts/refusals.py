"""The errors for rows that have no layout to train on, each with a remedy that can be pasted."""

import shlex
from collections.abc import Iterable, Mapping, Sequence

from adaptgrit.dataset.examples import BadRow, Cell, Number
from adaptgrit.dataset.layouts.fields import Fields, as_boolean, ignoring, is_blank, is_metadata, quoted
from adaptgrit.dataset.layouts.pairs import LABELS, SCORES, as_verdict

DATASET_FIELD = "--dataset_field"
RETRIEVAL_FIELD = "--retrieval_field"
TEXT_FIELD = "--text_field"


def refuse_table_by_columns(fields: Fields) -> None:
    """Raise BadRow for the default form of pandas' `to_json`: per column, an object from row number to value."""
    if fields and all(isinstance(cells, dict) and str(next(iter(cells), "")).isdigit() for cells in fields.values()):
        raise BadRow(
            "the row is a whole table, stored column by column", 'Save it with to_json(orient="records", lines=True)'
        )


def refuse_preferences(fields: Fields, may_be_retrieval: bool) -> None:
    """Raise BadRow for preference data: a chosen or a rejected reply, or a boolean "label" on a reply.

    In a row that `may_be_retrieval`, "rejected_response" is a negative.
    """
    label = fields.get("label")
    # Beside whole conversations, a label of 0 or 1 is as likely a class as a preference.
    has_reply = fields.first("messages", "conversations", "conversation", "output", "response") is not None
    labels_reply = has_reply and not may_be_retrieval and str(label).strip().isalpha()
    is_labelled = as_boolean(label) is not None and (labels_reply or not is_blank(fields.get("completion")))
    rejected = () if may_be_retrieval else ("rejected_response", "rejected_messages")
    column = "label" if is_labelled else next(filter(fields.is_unread, ("chosen", "kto_tag", *rejected)), None)
    if column:
        remedy = 'Keep the good replies only, as "messages" or as "prompt" and "completion"'
        if column in rejected:
            remedy = f"Pass {ignoring(fields.name_of(column))} to train on the good replies alone"
        raise BadRow(f'"{column}" marks preference data, which adaptgrit does not train on', remedy)


def refuse_rejected_reply(fields: Fields) -> None:
    """Raise BadRow if a label beside a prompt and a reply may say that the reply is a wrong one."""
    for column in filter(fields.is_unread, LABELS):
        if as_verdict(fields[column]) is False:
            name = fields.name_of(column)
            raise BadRow(
                f"{quoted(name)} is {quoted(fields[column])}, which may mark the reply as a wrong one",
                f"If it means something else, pass {ignoring(name)}",
            )


def ambiguous_columns(fields: Fields, first: str, second: str) -> BadRow:
    cause = f"the columns ({fields.list_names()}) could teach answering or retrieval"
    return BadRow(cause, _name_columns(fields, first, second))


def unknown_columns(fields: Fields, layouts: Iterable[Sequence[str]]) -> BadRow:
    """Return the error for a row that has the columns of none of the `layouts`."""
    if fields.keys() == {"query_id", "corpus_id", "score"}:
        return BadRow("the row is a BEIR judgement, which holds no text", "Give the folder that holds qrels/")
    for name in ("data", "rows", "examples", "train"):
        inner = fields.get(name)
        if isinstance(inner, list) and inner and isinstance(inner[0], Mapping):
            return BadRow(f'the rows seem to be inside "{name}"', "Save that list alone, or one row per line")
    texts = [
        name
        for name, value in fields.items()
        if isinstance(value, str) and not isinstance(value, Number) and value.strip()
        if name and name not in LABELS + SCORES
    ]
    # The texts of an example are most likely the row's longest, and the query comes first.
    longest = sorted(texts, key=lambda name: (not is_metadata(name), len(fields[name])))[-2:]
    texts = [name for name in texts if name in longest]
    remedy = 'Use "query" and "pos", or "messages"'
    if len(texts) > 1:
        remedy = f"{_name_columns(fields, *texts[:2])}, if those are the right columns"
    elif texts:
        remedy += f", or pass {shlex.join([TEXT_FIELD, fields.name_of(texts[0])])} to train on it as raw text"
    hint = _near_miss(fields, layouts)
    if not hint and any(isinstance(value, Cell) for value in fields.values()):
        hint = " (if those are values, and the file has no header, it needs --column_names)"
    return BadRow(f"the columns ({fields.list_names()}) match no known layout{hint}", remedy)


def _name_columns(fields: Fields, first: str, second: str) -> str:
    names = shlex.join([fields.name_of(first), fields.name_of(second)])
    return f"Pass {DATASET_FIELD} {names} to answer, {RETRIEVAL_FIELD} {names} to retrieve, or both"


def _near_miss(fields: Fields, layouts: Iterable[Sequence[str]]) -> str:
    """Return a hint that names a column missing from a partly matched layout, or "" if there is none."""
    for columns in layouts:
        present = [column for column in columns if column in fields]
        absent = [column for column in columns if column not in fields]
        if present and absent:
            return f': "{absent[0]}" is missing beside "{present[0]}"'
    return ""
