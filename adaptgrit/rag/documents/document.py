"""What every format is parsed into, and how its sections are split into passages within a token limit."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import regex

# The most text, or markup, that one file may hold. A PDF's and a DOCX's pictures do not count.
MAX_TEXT_BYTES = 64 * 2**20
_CONTENT = regex.compile(r"[\w\p{So}\p{Sc}\u2014[\p{Sm}--[<=>|~]]]", regex.V1)

# Up to five Latin letters, or any other character but a lone space.
_TOKEN = re.compile(r"[A-Za-z]{1,5}|\S|\n| {2,8}")
# Ligatures, Arabic's joined forms and radicals, which fonts put in place of letters and ideographs. Unicode normalises
# all but these further radicals.
_GLYPHS = (*range(0xFB00, 0xFDF0), *range(0xFE70, 0xFEFD), *range(0x2F00, 0x2FD6))
_TYPOGRAPHY = str.maketrans({code: unicodedata.normalize("NFKC", chr(code)) for code in _GLYPHS}) | str.maketrans(
    "⺟⺠⻁⻄⻅⻆⻉⻋⻑⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻧⻨⻩⻫⻬⻭⻮⻯⻰⻱⻲⻳",
    "母民虎西见角贝车長长门青韦页风飞食马骨鬼鱼鸟卤麦黄斉齐歯齿竜龙龜亀龟",
    "\xad",
)
_TABLE = re.compile(r"^(?P<header>\|.*\n\|[ :|-]+\n)(\|.*\n?)*+", re.MULTILINE)
# Such a line is broken first, since the splitter's time grows with the square of a line's length.
_LONG_LINE = re.compile(r"^.{20000,}", re.MULTILINE)
# A text with more characters than this for each token of the limit is too long, without counting its tokens.
_MAX_CHARACTERS_PER_TOKEN = 64


class UnreadableDocument(Exception):
    """A file that gives no passages. The message says why."""


@dataclass(frozen=True)
class Section:
    """The text under one heading, or on one page of a PDF. `headings` lead to it, outermost first."""

    headings: tuple[str, ...]
    text: str
    page: int | None = None


@dataclass(frozen=True)
class Document:
    """`title` is empty if the file states none. `losses` names what a reader would see, and the sections lack."""

    title: str
    sections: list[Section]
    losses: tuple[str, ...] = ()


def has_content(text: str) -> bool:
    """Return whether a text is more than spacing and rules. A lone ✅ is."""
    return bool(_CONTENT.search(text))


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_TEXT_BYTES:
        raise UnreadableDocument(f"more than {MAX_TEXT_BYTES // 2**20} MiB of text")


def document_of(title: str, opening: str, headed: list[tuple[int, str, str]]) -> Document:
    """Return the document of a text that has headings. A lone first-level one can be the title.

    Args:
        title: The title that the file states, if any.
        opening: What stands before the first heading.
        headed: Each heading's level and words, and the text under it.
    """
    sections = [Section((), opening)]
    path: dict[int, str] = {}
    for level, words, text in headed:
        path = {above: name for above, name in path.items() if above < level} | {level: " ".join(words.split())}
        sections.append(Section(tuple(filter(None, path.values())), text))
    tops = [words for level, words, _ in headed if level == 1]
    title = " ".join((title.strip() or (tops[0] if len(tops) == 1 else "")).split())
    following = [*sections[1:], Section((), "")]
    return Document(title, [_with_bare_heading(title, *pair) for pair in zip(sections, following, strict=True)])


def _with_bare_heading(title: str, section: Section, following: Section) -> Section:
    """Make a heading that has nothing under it, such as a warning in large type, the text of its section."""
    is_parent = following.headings[: len(section.headings)] == section.headings
    if section.text.strip() or is_parent or section.headings == (title,):
        return section
    return Section(section.headings, section.headings[-1])


def estimate_tokens(text: str) -> int:
    """Estimate tokens without a tokenizer, so that every command and model sees the same passages."""
    return len(_TOKEN.findall(text))


@dataclass(frozen=True)
class TokenLimit:
    """The most tokens that a passage may have, headings included, and the function that counts them."""

    max_tokens: int
    count: Callable[[str], int] = estimate_tokens
    # A hash that tells one `count` from another.
    tokenizer: str = ""


@dataclass(frozen=True)
class Chunk:
    """A part of a section. `anchor` is its heading or page, and `heading` the line that is put before `body`."""

    anchor: str
    heading: str
    body: str

    @property
    def text(self) -> str:
        return f"{self.heading}\n\n{self.body}" if self.heading else self.body


def split_document(document: Document, default_title: str, limits: Sequence[TokenLimit]) -> Iterator[Chunk]:
    """Yield chunks that keep to all the limits. Each limit splits only what the ones before it leave too long."""
    for section in document.sections:
        if not has_content(section.text):
            continue
        names = list(dict.fromkeys(filter(None, [document.title or default_title, *section.headings])))
        heading = _heading_within([*map(_as_typed, names)], limits)
        bodies = [_as_typed(section.text.strip())]
        for limit in limits:
            room = limit.max_tokens - (limit.count(f"{heading}\n\n") + 1 if heading else 0)
            bodies = [part for body in bodies for part in _split(body, max(room, 1), limit.count)]
        yield from (Chunk(_anchor(section, document.title), heading, body) for body in bodies)


def _as_typed(text: str) -> str:
    """Spell words as a question would: with composed accents, and without ligatures or soft hyphens."""
    return unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)


def _anchor(section: Section, title: str) -> str:
    if section.page:
        return f"page={section.page}"
    starts_with_title = len(section.headings) > 1 and section.headings[0] == title
    return " > ".join(section.headings[1:] if starts_with_title else section.headings)


def _heading_within(names: list[str], limits: Sequence[TokenLimit]) -> str:
    """Join the title and the headings in at most half of a passage. Those in the middle are the first to go."""

    def fits(heading: str) -> bool:
        return all(2 * limit.count(f"{heading}\n\n") <= limit.max_tokens for limit in limits)

    while len(names) > 2 and not fits(" > ".join(names)):
        del names[1]
    heading = " > ".join(names)
    while heading and not fits(heading):
        heading = heading[: len(heading) * 3 // 4].rstrip()
    return heading


def _split(text: str, room: int, count: Callable[[str], int]) -> list[str]:
    """Split at paragraphs, or else at lines, sentences or words, into parts of about equal length."""
    from semantic_text_splitter import TextSplitter

    def size(part: str) -> int:
        return count(part) if len(part) <= _MAX_CHARACTERS_PER_TOKEN * room else len(part)

    total = size(text)
    if total <= room:
        return [text]
    text = _LONG_LINE.sub(lambda line: "\n".join(re.findall(r".{1,10000}\S{0,200}", line[0])), text)
    tables = [table for table in _TABLE.finditer(text) if 3 * count(table["header"]) <= room]
    room -= max((count(table["header"]) + 1 for table in tables), default=0)
    # Filling each part to the limit would often leave a last one of a few words.
    even = min(room, math.ceil(1.25 * total / math.ceil(total / room)))
    starts, parts = [table.start() for table in tables], []
    for start, part in TextSplitter.from_callback(size, even).chunk_indices(text):
        # A table's rows mean nothing without its header.
        num_before = bisect_right(starts, start)
        table = tables[num_before - 1] if num_before else None
        if has_content(part):
            parts.append(table["header"] + part if table and table.end("header") <= start < table.end() else part)
    return parts
