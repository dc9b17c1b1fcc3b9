"""Reads a Word file through mammoth, after rewriting as plain runs what mammoth would drop or misread."""

import io
import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import mammoth
from lxml import etree

from adaptgrit.dataset.documents import notation
from adaptgrit.dataset.documents.document import Document, check_size
from adaptgrit.dataset.documents.web_pages import parse_html
from adaptgrit.dataset.documents.word_styles import Element, Numbering, Styles, W

_M = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_TEXT_PART = re.compile(r"word/(document|footnotes|endnotes)\d*\.xml")
_MARGIN_PART = re.compile(r"word/(header|footer)\d*\.xml")
_WRAPPERS = [W + name for name in ("fldSimple", "customXml", "dir", "bdo", "moveTo")]
_SYMBOL_FONTS = ("Symbol", "Wingdings")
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
        styles = Styles(_parse(parts.get("word/styles.xml")))
        # Without this part, mammoth makes no lists of its own, which it would number from 1 after each interruption.
        numbering = Numbering(_parse(parts.pop("word/numbering.xml", None)), styles)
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


def _parse(content: bytes | None) -> Element:
    """ISO's strict form of the format differs in its namespaces."""
    for strict, usual in ((b"wordprocessingml/main", W), (b"officeDocument/math", _M)):
        content = content and content.replace(b"http://purl.oclc.org/ooxml/" + strict, usual.strip("{}").encode())
    return etree.fromstring(content or b"<none/>", etree.XMLParser(resolve_entities=False))


def _margin_lines(roots: list[Element], styles: Styles) -> list[str]:
    """Return the distinct lines of the headers and footers, but for those that only number the pages."""
    lines = []
    for root in roots:
        _remove_unseen(root, styles)
        for paragraph in root.iter(f"{W}p"):
            text = "".join(each.text or " " for each in paragraph.iter(f"{W}t", f"{W}tab")).strip()
            if text and not (b"PAGE" in etree.tostring(paragraph) and len(re.findall(r"[^\W\d]+", text)) < 3):
                lines.append(text)
    return list(dict.fromkeys(lines))


def _remove_unseen(root: Element, styles: Styles) -> None:
    # A shape is stored twice, and mammoth reads its fallback.
    etree.strip_elements(root, "{*}Choice", f"{W}rt", f"{W}rubyPr", with_tail=False)
    for run in list(root.iter(f"{W}r", f"{_M}r")):
        if any(styles.of_run(run, name) not in (None, "0", "false", "off") for name in ("vanish", "strike", "dstrike")):
            # The marks of a field have to stay in pairs.
            run[:] = run.findall(f"{W}fldChar")


def _rewrite(root: Element, styles: Styles, numbering: Numbering) -> None:
    _remove_unseen(root, styles)
    etree.strip_tags(root, *_WRAPPERS, f"{W}ruby", f"{W}rubyBase")
    for formula in list(root.iter(f"{_M}oMath")):
        before = formula.getprevious()
        follows_number = before is not None and "".join(before.itertext())[-1:].isdigit()
        formula.getparent().replace(formula, _run(" " * follows_number + _formula_text(formula)))
    etree.strip_elements(root, f"{_M}oMathParaPr")
    etree.strip_tags(root, f"{_M}oMathPara")
    for gap in root.iter(f"{W}br", f"{W}cr", f"{W}ptab"):
        gap.tag = f"{W}tab" if gap.tag == f"{W}ptab" else f"{W}br"
        gap.attrib.clear()
    for text in list(root.iter(f"{W}t")):
        # In these fonts, the m of "5 mg" is shown as a µ.
        if (font := styles.of_run(text.getparent(), "rFonts", "ascii")) in _SYMBOL_FONTS:
            for character in text.text or "":
                is_mapped = ord(character) < 0x100 or 0xF000 <= ord(character) < 0xF100
                symbol = _element("sym", font=font, char=f"{ord(character):04X}")
                text.addprevious(symbol if is_mapped and character != " " else _run(character)[0])
            text.text = ""
    for paragraph in root.iter(f"{W}p"):
        if paragraph.find(f"{W}pPr/{W}rPr/{W}del") is not None:
            continue
        label, level = numbering.label(paragraph), styles.heading_level(paragraph)
        if label and paragraph.find(f".//{W}t") is not None:
            paragraph.insert(0, _run(f"{label} "))
        if level:
            paragraph.insert(0, _element("pPr", _element("pStyle", val=f"Heading{level}")))


def _formula_text(element: Element | None) -> str:
    """Return a formula of Word's as a line of text."""
    if element is None or element.tag in (f"{W}del", f"{_M}phant") or str(element.tag).endswith("Pr"):
        return ""

    def part(name: str) -> str:
        return _formula_text(element.find(_M + name))

    def sign(name: str, default: str) -> str:
        found = element.find(f"{element.tag}Pr/{_M}{name}")
        return default if found is None else found.get(f"{_M}val", "")

    match str(element.tag).rpartition("}")[2]:
        case "t":
            return element.text or ""
        case "f":
            return notation.fraction(part("num"), part("den"))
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
            return part("e") + sign("chr", "\u0302" if element.tag == f"{_M}acc" else "\u0304")
        case "d" | "mr" | "eqArr":
            terms = ", ".join(map(_formula_text, element.findall(f"{_M}e")))
            return sign("begChr", "(") + terms + sign("endChr", ")")
    # Word may cut one number into several runs.
    runs = itertools.groupby(element, lambda child: child.tag == f"{_M}r")
    return notation.in_a_row([text for is_run, children in runs for text in _texts_of(children, is_run)])


def _texts_of(children: Iterable[Element], are_runs: bool) -> list[str]:
    texts = [*map(_formula_text, children)]
    return ["".join(texts)] if are_runs else texts


def _element(name: str, *children: Element, **attributes: str) -> Element:
    element = etree.Element(W + name, {W + key: value for key, value in attributes.items()})
    element.extend(children)
    return element


def _run(text: str) -> Element:
    content = _element("t")
    content.text = text
    return _element("r", content)
