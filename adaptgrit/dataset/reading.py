"""Reads examples into memory as text, without tokenising, for the commands that evaluate or mine them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from adaptgrit.config.settings import ReadingConfig
from adaptgrit.dataset.examples import BadRow, Example
from adaptgrit.dataset.layouts.detection import LayoutReader
from adaptgrit.dataset.layouts.survey import hinted_rows
from adaptgrit.dataset.loading import check_fields_used, check_rows
from adaptgrit.dataset.report import describe_columns, log_columns
from adaptgrit.dataset.sources.source import ReadOptions, Source
from adaptgrit.dataset.summary import Summary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocatedExample:
    """An example with its location. `place` names the source and the line."""

    place: str
    example: Example


def read_options(reading: ReadingConfig) -> ReadOptions:
    """Return the options for opening files under these reading flags."""
    return LayoutReader.for_flags("auto", reading).read_options(reading)


def read_sources(sources: Sequence[Source], mode: str, reading: ReadingConfig) -> list[LocatedExample]:
    """Return every example of the sources that `mode` uses, and log how many rows were left out and why."""
    layouts, found, summaries = LayoutReader.for_flags(mode, reading), [], []
    for source in sources:
        summaries.append(summary := Summary())
        for row in hinted_rows(source, layouts):
            summary.num_rows += 1
            try:
                found += [
                    LocatedExample(f"{source.name}, {row.place}", one) for one in layouts.read_examples(row, summary)
                ]
            except BadRow as bad_row:
                summary.note_bad_row(row.place, bad_row)
        check_rows(source, summary, reading.skip_bad_rows)
        for reason, count in (dict(summary.dropped) | {"bad row": summary.num_bad_rows}).items():
            if count:
                logger.info("%s: %s left out (%s).", source.name, f"{count:,}", reason)
        for note, count in summary.notes.items():
            logger.info("%s: %s %s.", source.name, f"{count:,}", note)
        log_columns(source.name, describe_columns(summary, reading))
    check_fields_used(summaries, reading)
    return found
