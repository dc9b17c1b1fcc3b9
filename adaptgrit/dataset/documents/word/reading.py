"""Reads a Word file through mammoth, after rewriting as plain runs what mammoth would drop or misread."""

import io
import re
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import mammoth
from lxml import etree

from adaptgrit.dataset.documents.document import Document, check_size
from adaptgrit.dataset.documents.web_pages import parse_html
from adaptgrit.dataset.documents.word.formulas import M, formula_text
from adaptgrit.dataset.documents.word.styles import Element, Numbering, Styles, W, value_at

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
    for strict, usual in ((b"wordprocessingml/main", W), (b"officeDocument/math", M)):
        content = content and content.replace(b"http://purl.oclc.org/ooxml/" + strict, usual.strip("{}").encode())
    return etree.fromstring(content or b"<none/>", etree.XMLParser(resolve_entities=False))


def _margin_lines(roots: list[Element], styles: Styles) -> list[str]:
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


def _is_raised(run: Element, styles: Styles) -> bool:
    """Writers also raise an exponent by hand. The position is in half points."""
    is_number = re.fullmatch(r"[-+\u2212]?\d+", "".join(run.itertext()))
    is_shifted = is_number and re.fullmatch(r"[4-9]|\d\d", styles.of_run(run, "position") or "")
    return bool(is_shifted) or styles.of_run(run, "vertAlign") == "superscript"


def _remove_unseen(root: Element, styles: Styles) -> None:
    # A shape is stored twice, and mammoth reads its fallback.
    for choice in root.iter("{*}Choice"):
        if choice.getparent().find("{*}Fallback") is None:
            choice.tag = choice.tag.replace("Choice", "Fallback")
    etree.strip_elements(root, "{*}Choice", f"{W}rt", f"{W}rubyPr", with_tail=False)
    for run in list(root.iter(f"{W}r", f"{M}r")):
        if any(styles.of_run(run, name) not in (None, "0", "false", "off") for name in ("vanish", "strike", "dstrike")):
            # The marks of a field have to stay in pairs.
            run[:] = run.findall(f"{W}fldChar")


def _rewrite(root: Element, styles: Styles, numbering: Numbering) -> None:
    _remove_unseen(root, styles)
    etree.strip_tags(root, *_WRAPPERS, f"{W}ruby", f"{W}rubyBase")
    for formula in list(root.iter(f"{M}oMath")):
        before, after = (formula.xpath(f"string({side}-sibling::*[1])") for side in ("preceding", "following"))
        text = " " * before[-1:].isdigit() + formula_text(formula) + " " * after[:1].isdigit()
        formula.getparent().replace(formula, _run(text))
    etree.strip_elements(root, f"{M}oMathParaPr")
    etree.strip_tags(root, f"{M}oMathPara")
    for gap in root.iter(f"{W}br", f"{W}cr", f"{W}ptab"):
        gap.tag = f"{W}tab" if gap.tag == f"{W}ptab" else f"{W}br"
        gap.attrib.clear()
    for choices in list(root.iter(f"{W}ddList")):
        chosen = choices.findall(f"{W}listEntry")[int(value_at(choices, "result") or 0) :]
        next(choices.iterancestors(f"{W}r")).addprevious(_run(chosen[0].get(f"{W}val") if chosen else ""))
    for row in root.iter(f"{W}tr"):
        for _ in range(min(int(value_at(row, "trPr/gridBefore") or 0), _MAX_COLUMNS)):
            row.insert(0, _element("tc", _element("p")))
    _rewrite_runs(root, styles)
    _rewrite_paragraphs(root, styles, numbering)


def _rewrite_runs(root: Element, styles: Styles) -> None:
    for text in list(root.iter(f"{W}t")):
        if _is_raised(text.getparent(), styles):
            text.getparent().insert(0, _element("rPr", _element("vertAlign", val="superscript")))
        # In these fonts, the m of "5 mg" is shown as a µ.
        if (font := styles.of_run(text.getparent(), "rFonts", "ascii")) in _SYMBOL_FONTS:
            for character in text.text or "":
                is_mapped = ord(character) < 0x100 or 0xF000 <= ord(character) < 0xF100
                symbol = _element("sym", font=font, char=f"{ord(character):04X}")
                text.addprevious(symbol if is_mapped and character != " " else _run(character)[0])
            text.text = ""


def _rewrite_paragraphs(root: Element, styles: Styles, numbering: Numbering) -> None:
    """Write out each paragraph's number, and name its level. A title after the first is a heading."""
    has_title = False
    for paragraph in root.iter(f"{W}p"):
        if value_at(paragraph, "pPr/rPr/del") is not None or value_at(paragraph, "pPr/rPr/vanish") in ("", "1", "true"):
            continue
        label, level = numbering.label(paragraph), styles.heading_level(paragraph)
        if (styles.of_paragraph(paragraph, "name") or "").lower() == "title":
            level, has_title = 1 if has_title else None, has_title or paragraph.find(f".//{W}t") is not None
        if label and paragraph.find(f".//{W}t") is not None:
            paragraph.insert(0, _run(f"{label} "))
        if level:
            paragraph.insert(0, _element("pPr", _element("pStyle", val=f"Heading{level}")))


def _element(name: str, *children: Element, **attributes: str) -> Element:
    element = etree.Element(W + name, {W + key: value for key, value in attributes.items()})
    element.extend(children)
    return element


def _run(text: str) -> Element:
    content = _element("t")
    content.text = text
    return _element("r", content)
