"""Opens a file as text, whatever its compression and encoding."""

import gzip
import io
import logging
import re
from pathlib import Path
from typing import IO, cast

import charset_normalizer

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 2**20
# charset-normalizer reports utf_16 and utf_32 only for text with a byte-order mark.
_RELIABLE_ENCODINGS = ("utf_8", "utf_16", "utf_32")
# The library confuses similar code pages on short files, so Windows-1252 is the only one that it may guess.
_CANDIDATE_ENCODINGS = [*_RELIABLE_ENCODINGS, "utf_16_le", "utf_16_be", "cp1252"]
# The library's default of 0.2 rejects valid text that is rich in punctuation, symbols or control characters.
# UTF-16 that is read as UTF-8 has a NUL for every other character and measures about 4, so it is still rejected.
_MESS_THRESHOLD = 3.0
_DISPLAY_NAMES = {"cp1252": "Windows-1252", "utf_16_le": "UTF-16-LE", "utf_16_be": "UTF-16-BE"}


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for binary reading, and decompress it if its content is gzip."""
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file as text, with its line ends left as they are.

    Bytes that do not decode become surrogates, which make their row a bad row.
    """
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape", newline="")


def detect_encoding(path: Path, code_page: str | None) -> str:
    """Return the encoding to read a file in, and log a warning if it is a guess.

    `code_page` is --data_encoding. It replaces any guess, but not valid UTF-8 or a byte-order mark.
    """
    sample = _read_sample(path)
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_CANDIDATE_ENCODINGS, threshold=_MESS_THRESHOLD, preemptive_behaviour=False
    )
    # The library ranks by how natural the text looks, which can put mojibake above valid UTF-8 that has symbols.
    match = next((match for match in matches if match.encoding in _RELIABLE_ENCODINGS), matches.best())
    if match is None:
        return code_page or "utf-8-sig"
    if match.encoding in _RELIABLE_ENCODINGS:
        # Python's plain UTF-8 codec would leave a byte-order mark in the text.
        return "utf-8-sig" if match.encoding == "utf_8" else match.encoding
    if code_page:
        return code_page
    words = dict.fromkeys(re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", str(match)))
    logger.warning(
        "%s is not UTF-8; read as %s it has %s. If that is wrong, pass --data_encoding.",
        path,
        _DISPLAY_NAMES[match.encoding],
        ", ".join(list(words)[:3]) or "only ASCII",
    )
    return match.encoding


def _read_sample(path: Path) -> bytes:
    """Return up to two blocks of the file: from the first block that is not ASCII, or else from the start."""
    with open_bytes(path) as file:
        first = block = file.read(_BLOCK_BYTES)
        while block and block.isascii():
            block = file.read(_BLOCK_BYTES)
        sample = (block or first) + file.read(_BLOCK_BYTES)
    if len(sample) < 2 * _BLOCK_BYTES:
        return sample
    # The library rejects a sample that ends inside a character. Ending at a multiple of four bytes, on a NUL, a line
    # end, a space or a punctuation mark, avoids that in UTF-8, UTF-16 and UTF-32 alike.
    ends = (end for end in range(len(sample), _BLOCK_BYTES, -4) if sample[end - 1] < ord("0"))
    return sample[: next(ends, None)]
