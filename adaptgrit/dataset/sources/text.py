"""Opens a file as text, whatever its compression and encoding."""

import codecs
import gzip
import io
import logging
import re
from pathlib import Path
from typing import IO, cast

from adaptgrit.errors import InputError

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# What other code pages look like when read as Windows-1252: runs of accented letters, or signs inside words.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff]{4}|[a-z][\xa1-\xac\xaf\xb1-\xb3\xb6\xb8\xb9\xbc-\xbf\u0160\u017d\u0192][a-z]|\ufffd"
)


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, encoding: str) -> IO[str]:
    """Line ends are left as they are, and bytes that do not decode become surrogates, which fault their row."""
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape", newline="")


def detect_encoding(path: Path, code_page: str | None) -> str:
    """`code_page` is the user's word for files that are not Unicode."""
    with open_bytes(path) as file:
        block = file.read(_BLOCK_BYTES)
        for mark, encoding in _MARKS.items():
            if block.startswith(mark):
                return encoding
        if b"\0" in block[:2]:
            return "utf-16-be" if block[0] == 0 else "utf-16-le"
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        num_broken = num_sound = 0
        # One stray byte early in a UTF-8 file must not garble all the rest, so only the file's end settles that case.
        while block:
            if not (text := decoder.decode(block)).isascii():
                broken = len(re.findall("[\udc80-\udcff]", text))
                num_broken, num_sound = num_broken + broken, num_sound + len(re.findall("[^\0-\x7f]", text)) - broken
                if num_sound >= num_broken:
                    return "utf-8"
            block = file.read(_BLOCK_BYTES)
    return (code_page or _assume_western(path)) if num_broken else "utf-8"


def _assume_western(path: Path) -> str:
    num_lines = 0
    with open_bytes(path) as file:
        while (block := file.read(_BLOCK_BYTES)) and block.isascii():
            num_lines += block.count(b"\n")
    text = block.decode("cp1252", "replace")
    if doubt := _NOT_WESTERN.search(text):
        line = num_lines + text.count("\n", 0, doubt.start()) + 1
        raise InputError(
            f"{path} is neither Unicode nor Western European text (near line {line}).\n"
            "Save it as UTF-8, or name its code page, as in --data_encoding cp1251."
        )
    words = list(dict.fromkeys(re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)))[:3]
    logger.warning(
        "%s is not UTF-8; read as Windows-1252 it has %s. If that is wrong, pass --data_encoding.",
        path,
        ", ".join(words),
    )
    return "cp1252"
