"""The flags that say which rows a command reads, and how."""

from dataclasses import dataclass

from adaptgrit.config.flags import BELOW_ONE, FRACTION, NOT_NEGATIVE, POSITIVE, PythonRows, Range, flag
from adaptgrit.errors import InputError


@dataclass(frozen=True)
class ReadingConfig:
    """Reading rows"""

    dataset_field: tuple[str, ...] = flag((), help="columns to read as PROMPT RESPONSE", metavar="COLUMN")
    retrieval_field: tuple[str, ...] = flag(
        (), help="columns to read as QUERY POSITIVE [NEGATIVE ...]", metavar="COLUMN"
    )
    text_field: str | None = flag(None, help="a column to read as plain text", metavar="COLUMN")
    column_names: tuple[str, ...] = flag((), help="the header of a CSV, TSV or text file that has none", metavar="NAME")
    ignore_columns: tuple[str, ...] = flag(
        (), help="columns to leave out on purpose, or keys within one, such as messages.name", metavar="NAME"
    )
    score_threshold: float | None = flag(None, help="the least graded score or label of a pair that matches")
    data_encoding: str | None = flag(None, help="the encoding of the files that are not UTF-8, such as cp1252")
    skip_bad_rows: bool = flag(False, help="leave out and count rows that cannot be used, instead of stopping")

    def __post_init__(self) -> None:
        if len(self.dataset_field) not in (0, 2):
            raise InputError("--dataset_field takes two columns.\nName the prompt's, then the response's.")
        if len(self.retrieval_field) == 1:
            raise InputError("--retrieval_field takes two columns or more.\nName the query's, then the positive's.")
        if len({name.casefold() for name in self.column_names}) < len(self.column_names):
            raise InputError("--column_names has a name twice.\nGive each column its own, as in negative_1 negative_2.")
        check_encoding(self.data_encoding)


def check_encoding(name: str | None) -> None:
    """Raise `InputError` unless `name` is None or a text encoding that Python knows."""
    try:
        b"a".decode(name or "utf-8", "ignore")
    except LookupError:
        raise InputError(
            f"--data_encoding {name} is no known encoding.\nGive one such as cp1250, cp1251 or gbk."
        ) from None


@dataclass(frozen=True)
class DataConfig:
    """Data"""

    train_data: tuple[str | PythonRows, ...] = flag(
        (), help="one or more files, folders, globs or Hub data sets", takes_rows=True, metavar="SOURCE"
    )
    eval_data: tuple[str | PythonRows, ...] = flag(
        (), help="held-out sources, evaluated before and after training", takes_rows=True, metavar="SOURCE"
    )
    eval_fraction: float = flag(
        0.0, help="hold out this fraction of --train_data instead, sharing no query or passage", within=BELOW_ONE
    )
    chat_template: str | None = flag(
        None, help="a Jinja file or a built-in name, such as plain, gritlm or alpaca (default: the model's)"
    )
    source_weights: tuple[float, ...] = flag(
        (), help="times each entry of --train_data is seen per epoch", within=POSITIVE, metavar="X"
    )
    source_max_rows: tuple[int, ...] = flag(
        (),
        help="random rows to keep per source: one number, or one per entry; 0 is all",
        within=NOT_NEGATIVE,
        metavar="N",
    )
    mix_sources: bool = flag(False, help="let a contrastive batch hold pairs of several sources")
    distractor_fraction: float = flag(
        0.5, help="share of grounded rows whose prompt also has other passages, and whose reply cites", within=FRACTION
    )
    abstain_fraction: float = flag(
        0.0,
        help="share of grounded rows whose prompt has only other passages, and whose reply says so",
        within=FRACTION,
    )
    count_unanswerable: bool = flag(
        True, help="count your own unanswerable rows towards that share, and show them distractors too"
    )
    num_sources: int = flag(
        3, help="most passages in such a prompt", within=Range("from 1 to 32", lambda value: 1 <= value <= 32)
    )

    def __post_init__(self) -> None:
        if round(self.distractor_fraction + self.abstain_fraction, 9) > 1:
            raise InputError(
                f"--distractor_fraction {self.distractor_fraction:g} and --abstain_fraction {self.abstain_fraction:g} "
                "add up to more than 1.\nLower one of them."
            )
        if self.eval_data and self.eval_fraction:
            raise InputError("--eval_data and --eval_fraction are both set.\nKeep one of the two.")
        num_entries = len(self.train_data)
        for name, counts in (("source_weights", {0, num_entries}), ("source_max_rows", {0, 1, num_entries})):
            if (count := len(getattr(self, name))) not in counts:
                raise InputError(
                    f"--{name} has {count} values, but --train_data has {num_entries}.\n"
                    "Give one for each entry, in order; put quotes around a glob to make it one entry."
                )

    def weight_of(self, entry: int) -> float:
        """Return how many times per epoch the --train_data entry at this index is seen."""
        return self.source_weights[entry] if self.source_weights else 1.0

    def max_rows_of(self, entry: int) -> int | None:
        """Return the row limit for the --train_data entry at this index, or None for no limit."""
        if not self.source_max_rows:
            return None
        # A single value applies to every entry.
        return self.source_max_rows[entry % len(self.source_max_rows)] or None
