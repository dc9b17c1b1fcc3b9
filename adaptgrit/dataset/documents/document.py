"""What every format is parsed into."""

from dataclasses import dataclass

import regex

# The most text, or markup, that one file may hold. A PDF's and a DOCX's pictures do not count.
MAX_TEXT_BYTES = 64 * 2**20
_CONTENT = regex.compile(r"[\w\p{So}\p{Sc}\u2014[\p{Sm}--[<=>|~]]]", regex.V1)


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
