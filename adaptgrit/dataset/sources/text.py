"""Opens a file as text, whatever its compression. Its encoding is never guessed."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, cast

from adaptgrit.dataset.examples import BadRow

NAME_THE_ENCODING = "Save the file as UTF-8, or name its encoding with --data_encoding, such as cp1252"

_BLOCK_CHARACTERS = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}
# ISO-2022 is valid UTF-8, and shows only in its escapes.
_UNDECODED = re.compile("[\udc80-\udcff]|\x1b\\$[()@AB]")


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for binary reading, and decompress it if its content is gzip."""
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Open a file as its byte-order mark says, or else as UTF-8, with its line ends left as they are.

    `encoding` is for a file that is not UTF-8, since one command may read both kinds. Bytes that do not decode become
    surrogates, which `has_undecoded_bytes` finds.
    """
    with open_bytes(path) as file:
        start = file.read(4)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
    if marked or not encoding or _is_utf8(path):
        encoding = marked or "utf-8"
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape", newline="")


def has_undecoded_bytes(text: str) -> bool:
    return (not text.isascii() or "\x1b" in text) and bool(_UNDECODED.search(text))


def undecoded_row() -> BadRow:
    return BadRow("the row has bytes that cannot be decoded", NAME_THE_ENCODING)


def _is_utf8(path: Path) -> bool:
    """UTF-16 can be valid UTF-8 too, but then has NULs, which no text has."""
    with open_text(path, None) as file:
        blocks = iter(lambda: file.read(_BLOCK_CHARACTERS), "")
        return not any("\0" in block or has_undecoded_bytes(block) for block in blocks)
