"""Reads Parquet and Arrow files, a batch at a time."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from adaptgrit.dataset.rows import Row

PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

_BATCH_ROWS = 512


def read_arrow(file: IO[bytes], start: bytes) -> Iterator[Row]:
    """Return the rows of a Parquet, Arrow or Arrow stream file. `start`, its first bytes, tells which it is."""
    if start.startswith(PARQUET_MAGIC):
        batches = pq.ParquetFile(file).iter_batches(_BATCH_ROWS)
    elif start.startswith(ARROW_FILE_MAGIC):
        reader = pa.ipc.open_file(file)
        batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(file)
    return number_columnar_rows(
        row
        for batch in batches
        for offset in range(0, len(batch), _BATCH_ROWS)
        for row in batch.slice(offset, _BATCH_ROWS).to_pylist(maps_as_pydicts="lossy")
    )


def number_columnar_rows(rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Yield the dicts as numbered rows, without the null keys that Arrow adds to nested objects."""
    for number, row in enumerate(rows, 1):
        yield Row(f"row {number}", {column: _without_null_keys(value) for column, value in row.items()})


def _without_null_keys(value: Any) -> Any:
    """Return the value without its None-valued keys, at any depth.

    Arrow gives all objects of a column the same keys, so one tool's schema gains every other's as nulls.
    """
    if isinstance(value, dict):
        return {key: _without_null_keys(item) for key, item in value.items() if item is not None}
    return [_without_null_keys(item) for item in value] if isinstance(value, list) else value
