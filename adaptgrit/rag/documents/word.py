"""Reads a Word file through mammoth, after rewriting as plain runs what mammoth would drop or misread."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import mammoth
from lxml import etree

from adaptgrit.rag.documents import notation
from adaptgrit.rag.documents.document import Document, check_size
from adaptgrit.rag.documents.markup import parse_html

# An element of lxml.
Element = Any

# The XML namespaces of text and of formulas.
W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
M = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_MAX_STYLE_DEPTH = 32

_TEXT_PART = re.compile(r"word/(document|footnotes|endnotes)\d*\.xml")
_MARGIN_PART = re.compile(r"word/(header|footer)\d*\.xml")
_WRAPPERS = [W + name for name in ("fldSimple", "customXml", "dir", "bdo", "moveTo")]
_SYMBOL_FONTS = ("Symbol", "Wingdings")
_MAX_COLUMNS = 63
# What holds text that is not read, by a mark of it in the XML.
_LOSSES = {
    b'uri="http://schemas.openxmlformats.org/drawingml/2006/chart': "its charts",
    b'uri="http://schemas.openxmlformats.org/drawingml/2006/diagram': "its SmartArt",
    b"<w:object": "its embedded objects, such as equations of the old kind",
    b"<w:altChunk": "the files that it includes",
}


def parse_docx(path: Path) -> Document:
    rewritten, losses = io.BytesIO(), []
    with ZipFile(path) as archive, ZipFile(rewritten, "w") as copy:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith((".xml", ".rels"))]
        check_size(sum(entry.file_size for entry in entries))
        parts = {entry.filename: archive.read(entry) for entry in entries}
        styles = _Styles(_parse(parts.get("word/styles.xml")))
        # Without this part, mammoth makes no lists of its own, which it would number from 1 after each interruption.
        numbering = _Numbering(_parse(parts.pop("word/numbering.xml", None)), styles)
        margins = _margin_lines([_parse(parts[name]) for name in sorted(parts) if _MARGIN_PART.fullmatch(name)], styles)
        for name, content in parts.items():
            if _TEXT_PART.fullmatch(name):
                losses += [what for mark, what in _LOSSES.items() if mark in content]
                root = _parse(content)
                _rewrite(root, styles, numbering)
                for body in root.iter(f"{W}body"):
                    body[:0] = [_element("p", _run(line)) for line in margins]
                content = etree.tostring(root)
            copy.writestr(name, content)
    result = mammoth.convert_to_html(
        rewritten, style_map="p[style-name='Title'] => title:fresh", convert_image=lambda _: []
    )
    ignored = [
        re.search(r"(?:element was ignored: (?:\{.*\})?|(w:sym) )(\S*)", each.message) for each in result.messages
    ]
    names = {found[1] or found[2] for found in ignored if found and not re.search(r"Pr|Start$|End$|^v:|^o:", found[0])}
    losses += [f"its {name} elements" for name in sorted(names)]
    return replace(parse_html(result.value), losses=tuple(dict.fromkeys(losses)))


class _Styles:
    def __init__(self, root: Element) -> None:
        self._by_id = {style.get(f"{W}styleId"): style for style in root.iter(f"{W}style")}

    def of_paragraph(self, paragraph: Element, path: str) -> str | None:
        """Return a property of the paragraph, or else of its style."""
        return _first_value([paragraph, *self._chain(_value_at(paragraph, "pPr/pStyle"))], path)

    def of_run(self, run: Element, name: str, attribute: str = "val") -> str | None:
        """Return a property of the run, or else of its style, or else of its paragraph's."""
        paragraph_style = _value_at(next(run.iterancestors(f"{W}p"), None), "pPr/pStyle")
        holders = run, *self._chain(_value_at(run, "rPr/rStyle")), *self._chain(paragraph_style)
        return _first_value(holders, f"rPr/{name}", attribute)

    def heading_level(self, paragraph: Element) -> int | None:
        """A heading is a paragraph that Word's outline lists, whatever its style is called."""
        level = self.of_paragraph(paragraph, "pPr/outlineLvl") or ""
        return min(int(level) + 1, 6) if re.fullmatch("[0-8]", level) else None

    def _chain(self, name: str | None) -> Iterator[Element]:
        for _ in range(_MAX_STYLE_DEPTH):
            if name is None or name not in self._by_id:
                return
            yield self._by_id[name]
            name = _value_at(self._by_id[name], "basedOn")


class _Numbering:
    """Counts the items of each list. It must be shown the paragraphs in their order."""

    def __init__(self, root: Element, styles: _Styles) -> None:
        self._styles = styles
        self._lists = {each.get(f"{W}numId"): each for each in root.iter(f"{W}num")}
        self._definitions = {each.get(f"{W}abstractNumId"): each for each in root.iter(f"{W}abstractNum")}
        # Lists that share a definition go on counting from each other, unless one says where it starts.
        self._counts: dict[Element, dict[int, int]] = {}
        self._started: set[tuple[Element, int]] = set()

    def label(self, paragraph: Element) -> str:
        """Return what Word shows before the paragraph, such as "2.1" or "(b)", with "-" for any bullet."""
        listing = self._lists.get(self._styles.of_paragraph(paragraph, "pPr/numPr/numId"))
        definition = self._definitions.get(_value_at(listing, "abstractNumId"))
        if listing is None or definition is None:
            return ""
        if link := _value_at(definition, "numStyleLink"):
            definition = next((d for d in self._definitions.values() if _value_at(d, "styleLink") == link), definition)
        levels = {int(each.get(f"{W}ilvl")): each for root in (definition, listing) for each in root.iter(f"{W}lvl")}
        depth = int(self._styles.of_paragraph(paragraph, "pPr/numPr/ilvl") or 0)
        counts = self._counts.setdefault(definition, {})
        for deeper in [each for each in counts if each > depth]:
            del counts[deeper]

        def start_of(level: int) -> int:
            return int(_value_at(levels.get(level), "start") or 1)

        counts[depth] = counts[depth] + 1 if depth in counts else start_of(depth)
        restart = _value_at(listing.find(f"{W}lvlOverride[@{W}ilvl='{depth}']"), "startOverride")
        if restart and (listing, depth) not in self._started:
            self._started.add((listing, depth))
            counts[depth] = int(restart)
        if _value_at(levels.get(depth), "numFmt") == "bullet":
            return "-"

        def written(placeholder: re.Match[str]) -> str:
            level = int(placeholder[1]) - 1
            kind = _value_at(levels.get(level), "numFmt") or ""
            number = counts.get(level, start_of(level))
            return "" if kind == "none" else notation.numeral(number, _NUMERALS.get(kind, "1"))

        return re.sub(r"%([1-9])", written, _value_at(levels.get(depth), "lvlText") or "")


def _parse(content: bytes | None) -> Element:
    """ISO's strict form of the format differs in its namespaces."""
    for strict, usual in ((b"wordprocessingml/main", W), (b"officeDocument/math", M)):
        content = content and content.replace(b"http://purl.oclc.org/ooxml/" + strict, usual.strip("{}").encode())
    return etree.fromstring(content or b"<none/>", etree.XMLParser(resolve_entities=False))


def _margin_lines(roots: list[Element], styles: _Styles) -> list[str]:
    """Return the distinct lines of the headers and footers, but for those that only number the pages."""
    lines = []
    for root in roots:
        _remove_unseen(root, styles)
        for paragraph in root.iter(f"{W}p"):
            parts = paragraph.iter(f"{W}t", f"{W}tab")
            text = "".join("^" * _is_raised(each.getparent(), styles) + (each.text or " ") for each in parts).strip()
            if text and not (b"PAGE" in etree.tostring(paragraph) and len(re.findall(r"[^\W\d]+", text)) < 3):
                lines.append(text)
    return list(dict.fromkeys(lines))


def _is_raised(run: Element, styles: _Styles) -> bool:
    """Writers also raise an exponent by hand. The position is in half points."""
    is_number = re.fullmatch(r"[-+\u2212]?\d+", "".join(run.itertext()))
    is_shifted = is_number and re.fullmatch(r"[4-9]|\d\d", styles.of_run(run, "position") or "")
    return bool(is_shifted) or styles.of_run(run, "vertAlign") == "superscript"


def _remove_unseen(root: Element, styles: _Styles) -> None:
    # A shape is stored twice, and mammoth reads its fallback.
    for choice in root.iter("{*}Choice"):
        if choice.getparent().find("{*}Fallback") is None:
            choice.tag = choice.tag.replace("Choice", "Fallback")
    etree.strip_elements(root, "{*}Choice", f"{W}rt", f"{W}rubyPr", with_tail=False)
    for run in list(root.iter(f"{W}r", f"{M}r")):
        if any(styles.of_run(run, name) not in (None, "0", "false", "off") for name in ("vanish", "strike", "dstrike")):
            # The marks of a field have to stay in pairs.
            run[:] = run.findall(f"{W}fldChar")


def _rewrite(root: Element, styles: _Styles, numbering: _Numbering) -> None:
    _remove_unseen(root, styles)
    etree.strip_tags(root, *_WRAPPERS, f"{W}ruby", f"{W}rubyBase")
    for formula in list(root.iter(f"{M}oMath")):
        before, after = (formula.xpath(f"string({side}-sibling::*[1])") for side in ("preceding", "following"))
        text = " " * before[-1:].isdigit() + _formula_text(formula) + " " * after[:1].isdigit()
        formula.getparent().replace(formula, _run(text))
    etree.strip_elements(root, f"{M}oMathParaPr")
    etree.strip_tags(root, f"{M}oMathPara")
    for gap in root.iter(f"{W}br", f"{W}cr", f"{W}ptab"):
        gap.tag = f"{W}tab" if gap.tag == f"{W}ptab" else f"{W}br"
        gap.attrib.clear()
    for choices in list(root.iter(f"{W}ddList")):
        chosen = choices.findall(f"{W}listEntry")[int(_value_at(choices, "result") or 0) :]
        next(choices.iterancestors(f"{W}r")).addprevious(_run(chosen[0].get(f"{W}val") if chosen else ""))
    for row in root.iter(f"{W}tr"):
        for _ in range(min(int(_value_at(row, "trPr/gridBefore") or 0), _MAX_COLUMNS)):
            row.insert(0, _element("tc", _element("p")))
    _rewrite_runs(root, styles)
    _rewrite_paragraphs(root, styles, numbering)


def _rewrite_runs(root: Element, styles: _Styles) -> None:
    for text in list(root.iter(f"{W}t")):
        if _is_raised(text.getparent(), styles):
            text.getparent().insert(0, _element("rPr", _element("vertAlign", val="superscript")))
        # In these fonts, the m of "5 mg" is shown as a µ.
        font = styles.of_run(text.getparent(), "rFonts", "ascii")
        if font in _SYMBOL_FONTS:
            for character in text.text or "":
                is_mapped = ord(character) < 0x100 or 0xF000 <= ord(character) < 0xF100
                symbol = _element("sym", font=font, char=f"{ord(character):04X}")
                text.addprevious(symbol if is_mapped and character != " " else _run(character)[0])
            text.text = ""


def _rewrite_paragraphs(root: Element, styles: _Styles, numbering: _Numbering) -> None:
    """Write out each paragraph's number, and name its level. A title after the first is a heading."""
    has_title = False
    for paragraph in root.iter(f"{W}p"):
        if _value_at(paragraph, "pPr/rPr/del") is not None or _value_at(paragraph, "pPr/rPr/vanish") in (
            "",
            "1",
            "true",
        ):
            continue
        has_text = paragraph.find(f".//{W}t") is not None
        label, level = numbering.label(paragraph), styles.heading_level(paragraph)
        if (styles.of_paragraph(paragraph, "name") or "").lower() == "title":
            level = 1 if has_title else None
            has_title = has_title or has_text
        if label and has_text:
            paragraph.insert(0, _run(f"{label} "))
        if level:
            paragraph.insert(0, _element("pPr", _element("pStyle", val=f"Heading{level}")))


def _formula_text(element: Element | None) -> str:
    """Return an equation as a line of text."""
    if element is None or element.tag in (f"{W}del", f"{M}phant") or str(element.tag).endswith("Pr"):
        return ""

    def part(name: str) -> str:
        return _formula_text(element.find(M + name))

    def sign(name: str, default: str) -> str:
        found = element.find(f"{element.tag}Pr/{M}{name}")
        return default if found is None else found.get(f"{M}val", "")

    match str(element.tag).rpartition("}")[2]:
        case "t":
            return element.text or ""
        case "f":
            return notation.fraction(part("num"), part("den"), sign("type", "bar") != "noBar")
        case "sSup" | "sSub" | "sSubSup":
            return notation.scripted(notation.grouped(part("e")), part("sub"), part("sup"))
        case "sPre":
            return f"{notation.scripted('', part('sub'), part('sup'))} {part('e')}"
        case "limLow" | "limUpp":
            return notation.scripted(part("e"), part("lim"))
        case "rad":
            return notation.root(part("e"), part("deg"))
        case "nary":
            return f"{notation.scripted(sign('chr', '∫'), part('sub'), part('sup'))} {part('e')}"
        case "func":
            return f"{part('fName')} {notation.grouped(part('e'))}"
        case "acc" | "bar":
            return part("e") + sign("chr", "\u0302" if element.tag == f"{M}acc" else "\u0304")
        case "d" | "mr" | "eqArr":
            terms = sign("sepChr", ", ").join(map(_formula_text, element.findall(f"{M}e")))
            return sign("begChr", "(") + terms + sign("endChr", ")")
    # Word may cut one number into several runs.
    parts = []
    for are_runs, children in itertools.groupby(element, lambda child: child.tag == f"{M}r"):
        texts = [*map(_formula_text, children)]
        parts += ["".join(texts)] if are_runs else texts
    return notation.in_a_row(parts)


def _value_at(element: Element | None, path: str, attribute: str = "val") -> str | None:
    """Return an attribute of the element at a path such as "pPr/pStyle": None if that is absent, "" if it is bare."""
    found = None if element is None else element.find("/".join(W + name for name in path.split("/")))
    return None if found is None else found.get(W + attribute, "")


def _first_value(elements: Iterable[Element], path: str, attribute: str = "val") -> str | None:
    values = (_value_at(element, path, attribute) for element in elements)
    return next((value for value in values if value is not None), None)


def _element(name: str, *children: Element, **attributes: str) -> Element:
    element = etree.Element(W + name, {W + key: value for key, value in attributes.items()})
    element.extend(children)
    return element


def _run(text: str) -> Element:
    content = _element("t")
    content.text = text
    return _element("r", content)
