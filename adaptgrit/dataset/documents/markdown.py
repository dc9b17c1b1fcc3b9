"""Splits Markdown at its headings. The text stays as it was typed, without what a reader is not shown."""

import re
from contextlib import suppress

import yaml
from markdown_it import MarkdownIt
from markdown_it.token import Token

from adaptgrit.dataset.documents.document import Document, document_of
from adaptgrit.dataset.documents.visibility import is_unseen_tag

_FRONT_MATTER = re.compile(
    r"---[ \t]*\n(?=(?:[ \t]*(?:#[^\n]*)?\n)*[\w-]+:)(.*?)\n(---|\.\.\.)[ \t]*(\n|\Z)", re.DOTALL
)
_EMBEDDED_PICTURE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")
_MARKUP_TAG = re.compile(r"</?(a|b|br|code|em|i|img|small|span|strong)\b", re.IGNORECASE)
_MARKUP = re.compile(
    # Inline code and escaped characters stay as they are.
    r"(?P<kept>``[^\n]+?``|`[^`\n]+`|\\[<~])"
    # Only a comment that begins its line goes on past its paragraph.
    r"|^ {0,3}<!--.*?(-->|\Z)|<!--((?!\n\s*\n|<!--).)*?-->|\{/\*[^}]*\*/\}|^\[[^]\n]*\]: *(#|<>)( [^\n]*)?$"
    r"|(?<!~)~~[^~\s][^~\n]*(?<=\S)~~(?!~)"
    r"|<(?P<closes>/)?(?P<tag>[a-z]\w*)(?P<attributes>\s[^<>]*)?>",
    re.DOTALL | re.MULTILINE | re.IGNORECASE,
)
_BLANK_LINE = re.compile(r"\n[ \t]*\n")
# Past its limit, the parser takes all the rest for one block, and finds no more headings.
_MAX_NESTING = 200


def parse_markdown(text: str) -> Document:
    text, title = _EMBEDDED_PICTURE.sub("", text), ""
    if front := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError):
            stated = yaml.load(front[1], yaml.BaseLoader).get("title")
            text, title = text[front.end() :], stated if isinstance(stated, str) else ""
    if any(not found["kept"] for found in _MARKUP.finditer(text)):
        text = _without_unseen(text)
    lines, tokens = text.split("\n"), _blocks_of(text)
    headings = [
        (token.map, int(token.tag[1]), _words_of(content.content))
        for token, content in zip(tokens, tokens[1:], strict=False)  # noqa: RUF007
        if token.type == "heading_open" and not token.level and token.map
    ]
    starts = [span[0] for span, *_ in headings] + [len(lines)]
    headed = [
        (level, words, "\n".join(lines[span[1] : end]))
        for (span, level, words), end in zip(headings, starts[1:], strict=True)
    ]
    return document_of(title, "\n".join(lines[: starts[0]]), headed)


def _blocks_of(text: str) -> list[Token]:
    return MarkdownIt(options_update={"maxNesting": _MAX_NESTING}).disable("inline").parse(text)


def _without_unseen(text: str) -> str:
    """Remove comments and struck text from all but the blocks of code."""
    lines, pieces, start = text.split("\n"), [], 0
    code = [token.map for token in _blocks_of(text) if token.type in ("fence", "code_block") and token.map]
    for first, end in [*code, (len(lines), len(lines))]:
        if start < first:
            pieces.append(_seen_in("\n".join(lines[start:first])))
        pieces += lines[first:end]
        start = end
    return "\n".join(pieces)


def _seen_in(prose: str) -> str:
    """A tag that is never closed, or only in a later paragraph, is one that the text speaks of."""
    unseen: list[tuple[int, int]] = []
    open_tags: dict[str, list[re.Match[str]]] = {}
    for found in _MARKUP.finditer(prose):
        if not found["tag"]:
            unseen += [] if found["kept"] else [found.span()]
        elif not found["closes"]:
            open_tags.setdefault(found["tag"].lower(), []).append(found)
        elif opened := open_tags.get(found["tag"].lower()):
            start = (opening := opened.pop()).start()
            begins_line = not f"\n{prose[max(0, start - 8) : start]}".rpartition("\n")[2].strip()
            if is_unseen_tag(opening["tag"], opening["attributes"] or "") and (
                begins_line or not _BLANK_LINE.search(prose, start, found.start())
            ):
                unseen.append((start, found.end()))
    pieces, position = [], 0
    for start, end in sorted(unseen):
        pieces.append(prose[position:start])
        position = max(position, end)
    return "".join([*pieces, prose[position:]])


def _words_of(heading: str) -> str:
    """Return a heading without its markup. A name such as __init__ keeps its underscores, and 2*3*4 its stars."""
    heading = re.sub(r"(?<=\d)\*(?=\d)", r"\\*", heading) if "`" not in heading else heading
    parts = MarkdownIt().parseInline(heading)[0].children or []
    return "".join(
        part.markup if part.markup == "__" else part.content or " " * part.type.endswith("break")
        for part in parts
        if not (part.type == "html_inline" and _MARKUP_TAG.match(part.content))
    )
