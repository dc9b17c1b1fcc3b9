"""A passage says what a reader sees, and what cannot be read is named."""

import logging

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from fpdf import FPDF

from adaptgrit.config.commands import TextReadingConfig
from adaptgrit.rag.documents.library import read_corpus


@pytest.fixture
def read(tmp_path, caplog):
    """Return the passages of a file, once `write` has written it. Its name gives it no title."""
    caplog.set_level(logging.WARNING, "adaptgrit")

    def run(suffix, write):
        path = tmp_path / f"1.{suffix}"
        write(path) if callable(write) else path.write_bytes(write.encode() if isinstance(write, str) else write)
        found = read_corpus(str(path), TextReadingConfig(read_as="documents"))[0]
        return [" ".join(passage.text.text.split()) for passage in found]

    return run


PAGES = {
    "struck": (
        "Rent is <s>900</s>850, <del>1</del><strike>2</strike><i style='text-decoration: line-through'>3</i>4",
        ["Rent is 850, 4"],
    ),
    "hidden": (
        "<p>Open.<p hidden>Closed.<p style='DISPLAY:none'>Gone.</p><dialog>Cookies?</dialog><dialog open>Hi</dialog>",
        ["Open. Hi"],
    ),
    "style sheet": (
        "<style>.a,.b{display:none} .b.on{display:block} @media print{.c{display:none}} #d{text-decoration:"
        "line-through}</style><p class=a>A<p class='b on'>B<p class=c>C<p id=d>D",
        ["B C"],
    ),
    "cascade": (
        "<style>.t.on{display:block} .t{display:none} .h{display:none!important} #f{display:flex} @media print{.t{"
        "display:block}}</style><p class='t on'>A<p class=t>B<p class=h id=f>C</p><button>Go</button><p hidden>D",
        ["A Go"],
    ),
    "raised": (
        "4<span style='vertical-align:super'>2</span>1 and 2<sup>1</sup>/<sub>4</sub><details><summary>5</summary>6",
        ["4^2 1 and 2 1/4 5 6"],
    ),
    "drawn": ("<svg><title>x</title><text>7 V</text></svg><script type='math/tex'>a^3</script>", ["7 V a^3"]),
    "headings in a table and a list": (
        "<table><tr><td><h4>Oar</h4><td>2</table><ol start=4><li><h3>Row</h3>hard</ol>",
        ["| Oar | 2 | | --- | --- |", "4. Row hard"],
    ),
    "tabs": ("<a aria-controls=t>Specs</a><p>Pick.</p><div id=t hidden>4 kg</div>", ["Specs Pick. 4 kg"]),
    "two mains": ("<main hidden>Wait</main><main>Ready</main>", ["Ready"]),
    "ruby": ("<ruby>港<rp>(</rp><rt>みなと</rt><rp>)</rp></ruby>へ", ["港へ"]),
    "fractions": (
        "2<math><mfrac><mn>3</mn><mn>4</mn></mfrac></math> cups, <math><semantics><mrow><msup><mn>2</mn><mrow><mi>n"
        "</mi><mo>+</mo><mn>1</mn></mrow></msup><mo>-</mo><msqrt><mn>5</mn></msqrt></mrow><annotation>tex</annotation>"
        "</semantics></math>, 11<sub>2</sub>",
        ["2 3/4 cups, 2^(n+1)-√5, 11_2"],
    ),
    "labels": ("<span class=k>Depth</span><span class=v>7</span> 1<span>5</span>", ["Depth 7 15"]),
    "lists": (
        "<ol type=I start=3><li>a<li value=9>b</ol><ol reversed><li>c<li>d</ol><select><option>1<option>2</select>",
        ["III. a IX. b 2. c 1. d 1, 2"],
    ),
    "marks": (
        "<p># not a heading<p>Sum<p>===<h2>__main__ and 2*3*4</h2><p>✔",
        ["# not a heading Sum ===", "__main__ and 2*3*4 ✔"],
    ),
    "Shift JIS": ('<meta charset="Shift_JIS"><p>㈱港 ②'.encode("cp932"), ["㈱港 ②"]),
    "Thai": ('<!-- <meta charset="koi8-r"> --><meta charset="windows-874"><p>ตลาด'.encode("cp874"), ["ตลาด"]),
    "GB 2312": ('<meta charset="GB2312"><p>堃 码头'.encode("gbk"), ["堃 码头"]),
}


@pytest.mark.parametrize("name", PAGES)
def test_a_web_page(name, read):
    assert read("html", PAGES[name][0]) == PAGES[name][1]


@pytest.mark.parametrize("tag", ["font", "div"])
def test_tags_that_are_left_open_lose_no_line(tag, read):
    assert " ".join(read("html", "".join(f"<{tag}>w{n}<br>" for n in range(1200)))).split() == [
        f"w{n}" for n in range(1200)
    ]


def test_a_long_list_is_not_searched_for_each_item(read, monkeypatch):
    monkeypatch.setattr("bs4.Tag.find_previous_siblings", None)
    assert read("html", "<ol>" + "<li>x" * 500)[-1].endswith("499. x 500. x")


def test_markdown(read):
    deep = "".join(f"{'  ' * depth}- x\n" for depth in range(15))
    text = (
        "# __len__\n\nIt costs ~~5~~4.\n<!--\n# Secret\n-->\n[note]: # (secret)\n\n`<!-- a -->`\n\n```\n~~b~~\n```\n\n"
        f"# Deep\n\n{deep}\n# Waterproof?\n\n❌\n"
    )
    assert read("md", text) == [
        "__len__ It costs 4. `<!-- a -->` ``` ~~b~~ ```",
        "Deep" + " - x" * 15,
        "Waterproof? ❌",
    ]


def test_markdown_keeps_the_markup_that_it_speaks_of(read):
    spoken = 'Type <!-- or <style>.\n\nEnd with --> or </style>. <b title="a hidden one">Yes</b>'
    assert read("md", f"{spoken}\n\n<div hidden><div>a</div>\n\nb</div>") == [" ".join(spoken.split())]


def word(*paragraphs, change=lambda _: None):
    """Return what writes a Word file with this XML in its paragraphs."""

    def write(path):
        document = docx.Document()
        for content in paragraphs:
            document.element.body.insert(-1, parse_xml(f"<w:p {nsdecls('w', 'm')}>{content}</w:p>"))
        change(document)
        document.save(path)

    return write


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def math(*texts):
    return "".join(f"<m:r><m:t>{text}</m:t></m:r>" for text in texts)


WORD_PARAGRAPHS = {
    "equation": (
        f"{run('Give ')}<m:oMath><m:f><m:num>{math('1', '5')}</m:num><m:den>{math('w+2')}</m:den></m:f>{math('·')}"
        f"<m:sSup><m:e>{math('10')}</m:e><m:sup>{math('-3')}</m:sup></m:sSup></m:oMath>{run(' g')}",
        "Give 15/(w+2)·10^-3 g",
    ),
    "field": (f'{run("Ends ")}<w:fldSimple w:instr="DATE">{run("4 May")}</w:fldSimple>', "Ends 4 May"),
    "unseen": (
        run("a", "<w:vanish/>")
        + run("9", "<w:strike/>")
        + run("8", "<w:dstrike/>")
        + run("7", '<w:strike w:val="0"/>'),
        "7",
    ),
    "symbols": (run("2 ") + run("W", '<w:rFonts w:ascii="Symbol"/>'), "2 Ω"),
    "raised by hand": (run("10") + run("9", '<w:position w:val="6"/>'), "10^9"),
    "product": (
        f"<m:oMath><m:f><m:num>{math('1')}</m:num><m:den>{math('LC')}</m:den></m:f></m:oMath>{run('2')}",
        "1/(LC) 2",
    ),
    "list of choices": (
        '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:ddList><w:result w:val="1"/><w:listEntry w:val="Port"/>'
        '<w:listEntry w:val="Aft"/></w:ddList></w:ffData></w:fldChar></w:r>'
        '<w:r><w:fldChar w:fldCharType="end"/></w:r>',
        "Aft",
    ),
    "breaks": ('<w:r><w:t>1</w:t><w:br w:type="page"/><w:t>2</w:t><w:cr/><w:t>3</w:t></w:r>', "1 2 3"),
}


@pytest.mark.parametrize("name", WORD_PARAGRAPHS)
def test_a_word_paragraph(name, read):
    assert read("docx", word(WORD_PARAGRAPHS[name][0])) == [WORD_PARAGRAPHS[name][1]]


def test_word_numbers_its_clauses_through_interruptions(read):
    def define(document):
        levels = "".join(
            f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/><w:lvlText w:val="{text}"/></w:lvl>'
            for n, (kind, text) in enumerate([("decimal", "§%1"), ("lowerLetter", "%1(%2)")])
        )
        restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride>'
        for xml in (
            f'<w:abstractNum {nsdecls("w")} w:abstractNumId="50">{levels}</w:abstractNum>',
            f'<w:num {nsdecls("w")} w:numId="51"><w:abstractNumId w:val="50"/></w:num>',
            f'<w:num {nsdecls("w")} w:numId="52"><w:abstractNumId w:val="50"/>{restart}</w:num>',
        ):
            document.part.numbering_part.element.append(parse_xml(xml))

    def item(level, number=51):
        return f'<w:pPr><w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{number}"/></w:numPr></w:pPr>{run("x")}'

    items = item(0), item(1), run("Note."), item(1), item(0), item(1), item(0, 52), item(0, 52)
    assert read("docx", word(*items, change=define)) == ["§1 x 1(a) x Note. 1(b) x §2 x 2(a) x §7 x §8 x"]


def test_a_heading_is_whatever_words_outline_lists_and_a_header_is_read_once(read):
    def fill(document):
        document.styles.add_style("Chapitre", 1).base_style = document.styles["Heading 2"]
        document.sections[0].header.paragraphs[0].text = "Revision 4"
        for heading in ("Un", "Deux"):
            document.add_paragraph(heading, "Chapitre")
            document.add_paragraph("texte")

    assert read("docx", word(change=fill)) == ["Revision 4", "Un texte", "Deux texte"]


def test_what_is_lost_is_named_also_when_the_file_is_cached(read, caplog, tmp_path):
    read("docx", word(run("See:") + "<w:r><w:object/></w:r>"))
    caplog.clear()
    read("docx", lambda _: None)
    assert f"{tmp_path}/1.docx is read without its embedded objects" in caplog.text


def drawn(draw):
    def write(path):
        pdf = FPDF()
        pdf.add_page()
        pdf.set_font("helvetica", size=11)
        draw(pdf)
        pdf.output(path)

    return write


def test_a_pdf_keeps_raised_digits(read):
    page = drawn(lambda pdf: pdf.write_html("<p>Up to 10<sup>12</sup> spores of H<sub>2</sub>O.</p>"))
    assert read("pdf", page) == ["Up to 10^12 spores of H2O."]


def test_a_pdf_loses_struck_text_and_no_other_that_a_line_touches(read):
    def draw(pdf):
        for style, text in (("U", "Rent is "), ("S", "900"), ("", "850")):
            pdf.set_font(style=style)
            pdf.write(5, text)
        pdf.text(30, 60, "a month")
        pdf.line(10, 59, 200, 59)

    assert read("pdf", drawn(draw)) == ["Rent is 850 a month"]


@pytest.mark.parametrize(("angle", "order"), [(0, 1), (90, 1), (0, -1)])
def test_a_pdfs_table_keeps_its_columns_whether_it_is_stored_by_rows_or_by_columns(angle, order, read):
    rows = [("Port", "Low", "High"), ("Leith", "", "5.1"), ("2.", "0.7", "")]

    def draw(pdf):
        with pdf.rotation(angle, 100, 100):
            pdf.text(30, 40, "Tides")
            for row, column in (divmod(number, 3)[::order] for number in range(9)):
                pdf.text(30 + 40 * column, 50 + 8 * row, rows[row][column])

    assert read("pdf", drawn(draw)) == [
        "Tides | Port | Low | High | | --- | --- | --- | | Leith | | 5.1 | | 2. | 0.7 | |"
    ]


def typeset(glyphs, fields=""):
    """Return a one-line PDF whose glyphs, from left to right, stand for these texts."""
    codes = [f"{0x41 + number:02x}" for number in range(len(glyphs))]
    mapping = "".join(
        f"<{code}> <{text.encode('utf-16-be').hex()}>\n" for code, text in zip(codes, glyphs, strict=True)
    )
    streams = [
        f"BT /F 12 Tf 40 700 Td <{''.join(codes)}> Tj ET",
        "begincmap\n1 begincodespacerange\n<00> <ff>\nendcodespacerange\n"
        f"{len(codes)} beginbfchar\n{mapping}endbfchar\nendcmap",
    ]
    widgets = "[7 0 R]" if fields else "[]"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields {widgets}>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]"
        f"/Resources<</Font<</F 4 0 R>>>>/Contents 5 0 R/Annots {widgets}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/ToUnicode 6 0 R>>",
        *(f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream" for stream in streams),
        f"<</Type/Annot/Subtype/Widget/Rect[200 696 300 712]{fields}>>",
    ]
    body, offsets = "%PDF-1.4\n", ""
    for number, content in enumerate(objects, 1):
        offsets += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    return (
        f"{body}xref\n0 8\n0000000000 65535 f \n{offsets}trailer\n<</Size 8/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF"
    )


@pytest.mark.parametrize(
    ("glyphs", "fields", "expected"),
    [
        (["م", "لا", "س"], "", "سلام"),
        ("⼤⻢⼒", "", "大马力"),
        ("Crew:", "/FT/Tx/T(crew)/V(nine)", "Crew: nine"),
        ("Paid", "/FT/Btn/T(paid)/V/Off", "Paid ☐"),
    ],
)
def test_a_pdf_has_its_letters_as_typed_and_its_forms_values(glyphs, fields, expected, read):
    assert read("pdf", typeset(glyphs, fields)) == [expected]


def test_glyphs_that_a_font_does_not_identify_are_counted(read, caplog):
    read("pdf", typeset("ab\ue001\ue002"))
    assert "without 2 characters that its fonts do not identify" in caplog.text
