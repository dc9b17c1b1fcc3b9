"""Reads examples into memory as text, without tokenising, for the commands that evaluate or mine them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from adaptgrit.config.data import ReadingConfig
from adaptgrit.dataset.examples import BadRow, Example, GroundedQuestion, Pair
from adaptgrit.dataset.layouts.detection import LayoutReader
from adaptgrit.dataset.layouts.fields import parse_structured_cell
from adaptgrit.dataset.layouts.survey import hinted_rows
from adaptgrit.dataset.loading import check_fields_used, check_rows
from adaptgrit.dataset.report import describe_columns, log_columns
from adaptgrit.dataset.sources.source import ReadOptions, Source
from adaptgrit.dataset.summary import Summary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocatedExample:
    """An example with its location. `place` names the source and the line, and `location` has them as JSON.

    `grounded` is its row's `RowContext.grounded`. `columns` are those of a kept grounded row, less its negatives.
    """

    place: str
    location: dict[str, Any]
    example: Example
    grounded: GroundedQuestion | None = None
    columns: dict[str, Any] | None = None


def read_options(reading: ReadingConfig) -> ReadOptions:
    """Return the options for opening files under these reading flags."""
    return LayoutReader.for_flags("auto", reading).read_options(reading)


def read_sources(
    sources: Sequence[Source], mode: str, reading: ReadingConfig, keeps_grounded: bool = False
) -> list[LocatedExample]:
    """Return every example of the sources that `mode` uses, and log how many rows were left out and why.

    With `keeps_grounded`, each grounded row gives one example in any mode: its pair, or else its conversation.
    """
    layouts, found, summaries = LayoutReader.for_flags(mode, reading), [], []
    both_skills = LayoutReader.for_flags("auto", reading)
    for source in sources:
        summaries.append(summary := Summary())
        for number, row in enumerate(hinted_rows(source, layouts)):
            summary.num_rows += 1
            try:
                is_kept = keeps_grounded and both_skills.is_grounded(row)
                context, examples = (both_skills if is_kept else layouts).read_row(row, summary)
            except BadRow as bad_row:
                summary.note_bad_row(row.place, bad_row)
                continue
            columns = None
            if is_kept and any(not isinstance(example, Pair) for example in examples):
                fields = layouts.open_row(row)
                named = ((fields.name_of(name), parse_structured_cell(value)) for name, value in fields.items())
                columns = {name: value for name, value in named if context.uses.get(name) != "negative"}
            place = f"{source.name}, {row.place}"
            location = {"file": source.name, "line": row.line(number), "row": number + 1}
            found += [
                LocatedExample(place, location, one, context.grounded, columns)
                for one in examples[: 1 if is_kept else None]
            ]
        check_rows(source, summary, reading.skip_bad_rows)
        for reason, count in (dict(summary.dropped) | {"bad row": summary.num_bad_rows}).items():
            if count:
                logger.info("%s: %s left out (%s).", source.name, f"{count:,}", reason)
        for note, count in summary.notes.items():
            logger.info("%s: %s %s.", source.name, f"{count:,}", note)
        log_columns(source.name, describe_columns(summary, reading))
    check_fields_used(summaries, reading)
    return found
