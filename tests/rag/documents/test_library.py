"""What passages each kind of file gives, and what is said about those that give none."""

import logging
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptgrit import InputError
from adaptgrit.config.commands import TextReadingConfig
from adaptgrit.config.flags import InMemory
from adaptgrit.rag.documents import document, library
from adaptgrit.rag.documents.document import TokenLimit, estimate_tokens, split_document
from adaptgrit.rag.documents.library import parse_document, read_corpus
from tests.support import documents, tiny
from tests.support.texts import texts_that_differ_in_a_number

WRITERS = {
    "md": documents.write_markdown,
    "HTML": documents.write_html,
    "docx": documents.write_docx,
    "pdf": documents.write_pdf,
}
LONG = " ".join(f"word{number}" for number in range(25)) + "."


@pytest.fixture
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "adaptgrit")
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


def passages(entry="docs", **flags):
    return {each.name: each.text.text for each in read_corpus(entry, TextReadingConfig(**flags))[0]}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_the_same_passages_under_title_and_heading(folder, suffix):
    WRITERS[suffix](folder / f"a.{suffix}")
    anchors = ["page=1", "page=2"] if suffix == "pdf" else documents.SECTIONS
    assert passages() == {
        f"docs/a.{suffix}#{anchor}": f"Garden > {name}\n\n{text}"
        for anchor, (name, text) in zip(anchors, documents.SECTIONS.items(), strict=True)
    }


def test_markdown_keeps_code_and_tables_and_finds_nested_and_underlined_headings(folder):
    code, table = "```sh\n# no heading\n```", "| a | b |\n|---|---|\n| 1 | 2 |"
    text = (
        f"---\ntitle: 1.50\n---\nIntro.\n\nSet *up*\n===\n\n### `pump`\n\n{code}\n\n## Sizes\n{table}\n\n## Sizes\nBig."
    )
    (folder / "a.md").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert passages() == {
        "docs/a.md": "1.50\n\nIntro.",
        "docs/a.md#Set up > pump": f"1.50 > Set up > pump\n\n{code}",
        "docs/a.md#Set up > Sizes": f"1.50 > Set up > Sizes\n\n{table}",
        "docs/a.md#Set up > Sizes (2)": "1.50 > Set up > Sizes\n\nBig.",
    }


def test_a_page_is_read_in_its_declared_code_page_and_an_untitled_one_is_named_after_its_file(folder):
    (folder / "lamp_guide.html").write_bytes('<head><meta charset="windows-1251"><body><p>Шлюз'.encode("cp1251"))
    assert passages() == {"docs/lamp_guide.html": "lamp guide\n\nШлюз"}


def test_copies_are_dropped_and_short_texts_under_other_titles_are_not(folder, caplog):
    for suffix, write in WRITERS.items():
        write(folder / f"garden.{suffix}")
    documents.write_markdown(folder / "other.md", "Orchard")
    (folder / "x.md").write_text(f"# One\n{LONG}\n# One\n {LONG}")
    assert [name.partition("#")[0] for name in passages()] == ["docs/garden.HTML"] * 2 + ["docs/other.md"] * 2 + [
        "docs/x.md"
    ]
    assert "Duplicates dropped: 7." in caplog.text


def test_each_file_without_text_is_named_and_counted(folder, caplog, monkeypatch):
    documents.write_pdf(folder / "part.pdf", pages={"Tank": "Four litres.", "Picture": ""})
    documents.write_pdf(folder / "scan.pdf", pages={"Picture": ""})
    documents.write_pdf(folder / "locked.pdf", password="secret")
    (folder / "cut.pdf").write_bytes((folder / "part.pdf").read_bytes()[:200])
    (folder / "cut.docx").write_bytes(b"PK\x03\x04 nothing")
    (folder / "binary.txt").write_bytes(bytes(range(256)))
    (folder / "empty.md").write_text("# Title alone\n")
    (folder / "huge.txt").write_text("a " * 600_000)
    (folder / "gone.md").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.txt")
    (folder / "loop").symlink_to(folder)
    for name in ("old.doc", "~$lock.docx", ".hidden.md"):
        (folder / name).write_text("text")
    monkeypatch.setattr(document, "MAX_TEXT_BYTES", 2**20)
    assert list(passages()) == ["docs/part.pdf#page=1"]
    for name in ("locked.pdf", "cut.pdf", "cut.docx", "binary.txt"):
        assert f"docs/{name} is skipped (damaged" in caplog.text
    for said in (
        "scan.pdf is skipped (no text, as in a scan)",
        "no text on 1 of 2 pages (2)",
        "more than 1 MiB",
        ".doc: 1",
    ):
        assert said in caplog.text
    assert "Files skipped: 10." in caplog.text


def test_a_folder_of_scans_is_refused(folder):
    documents.write_pdf(folder / "scan.pdf", pages={"Picture": ""})
    with pytest.raises(InputError, match="OCR"):
        passages()


def test_one_text_file_is_a_list_and_anything_else_is_documents(folder):
    for name in ("1.txt", "2.txt"):
        (folder / name).write_text(f"one\n{name}\n")
    documents.write_html(folder / "b.html")
    assert passages("docs/1.txt") == {"line 1": "one", "line 2": "1.txt"}
    assert passages("docs/1.txt", read_as="documents") == {"docs/1.txt": "one\n1.txt"}
    assert list(passages("docs/*.txt")) == ["docs/1.txt", "docs/2.txt"]
    assert list(passages("docs/b.html")) == ["docs/b.html#Tank", "docs/b.html#Lamp"]
    assert list(passages("docs/b.html", read_as="rows")) == ["line 1"]


def test_a_table_among_documents_displaces_none_and_a_readme_among_rows_is_no_document(folder):
    (folder / "README.md").write_text("# About\nRows.")
    tiny.write_jsonl(folder / "rows.jsonl", [{"id": "r", "text": "a row"}])
    assert passages() == {"r": "a row"}
    documents.write_markdown(folder / "b.md")
    (folder / "prices.csv").write_text("item,price\npump,4\n")
    assert list(passages()) == ["docs/rows.jsonl#r", "docs/README.md#About", "docs/b.md#Tank", "docs/b.md#Lamp"]
    assert len(passages(read_as="documents")) == 3


def test_a_paragraph_that_two_products_share_is_found_under_each(folder):
    for name in ("Tern", "Gull"):
        (folder / f"{name}.md").write_text(f"# {name}\n## Returns\n{LONG}\n## Size\n{name}-sized")
    assert [text.partition("\n")[0] for text in passages().values() if LONG in text] == [
        "Gull > Returns",
        "Tern > Returns",
    ]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(texts_that_differ_in_a_number())
def test_texts_that_differ_in_a_sign_or_a_digit_are_never_copies(texts):
    rows = InMemory([{"text": f"{LONG} {text}"} for text in (*texts, texts[0])])
    assert list(passages(rows, read_as="documents").values()) == [f"{LONG} {text}" for text in texts]


def test_only_a_changed_file_is_parsed_and_split_again(folder, monkeypatch):
    documents.write_pdf(folder / "a.pdf", "First")
    documents.write_docx(folder / "b.docx", "Second")
    first, parsed = passages(), []
    monkeypatch.setattr(library, "parse_document", lambda path, _: parsed.append(path.name) or parse_document(path, _))
    with monkeypatch.context() as patch:
        patch.delattr(library, "split_document")
        assert passages() == first
    assert passages(passage_tokens=16) != first
    documents.write_docx(folder / "b.docx", "Third")
    assert passages()["docs/b.docx#Tank"].startswith("Third")
    assert parsed == ["b.docx"]


def test_a_missing_extra_is_named(folder, monkeypatch):
    documents.write_pdf(folder / "a.pdf")
    monkeypatch.setattr("adaptgrit.utils.errors.find_spec", lambda name: name != "pypdfium2")
    with pytest.raises(InputError, match=r"adaptgrit\[documents\]"):
        passages()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(
        st.sampled_from(["lamp", "a" * 90, "水温", "12.5", "end.", "end.\n", "end.\n\n"]), min_size=1, max_size=80
    ),
    st.integers(0, 30),
    st.integers(16, 60),
)
def test_passages_keep_to_every_limit_and_lose_no_word(words, num_headings, max_tokens):
    text, limits = " ".join(words), [TokenLimit(max_tokens), TokenLimit(100, lambda text: len(text.encode()))]
    parsed = document.Document("Title", [document.Section(tuple(f"Part {n}" for n in range(num_headings)), text)])
    chunks = list(split_document(parsed, "", limits))
    assert all(estimate_tokens(chunk.text) <= max_tokens and len(chunk.text.encode()) <= 100 for chunk in chunks)
    assert all(chunk.text.startswith("Title") for chunk in chunks)
    assert [*filter(str.isalnum, "".join(chunk.body for chunk in chunks))] == [*filter(str.isalnum, text)]


def test_a_long_section_is_split_between_paragraphs(folder):
    paragraphs = [f"Step {number} is this. It is done with care." for number in range(4)]
    (folder / "1.txt").write_text("\n\n".join(paragraphs))
    assert passages(passage_tokens=32) == {
        "docs/1.txt": "\n\n".join(paragraphs[:2]),
        "docs/1.txt (2)": "\n\n".join(paragraphs[2:]),
    }


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<p>10<sup>6</sup> cycles of H<sub>2</sub>O", "10^6 cycles of H2O"),
        (
            "<h2><button>Washable?</button></h2><div hidden>Press <button>Reset</button>.</div>",
            "Washable?\n\nPress Reset.",
        ),
        ("<head><title></title><ol><li>one<li>two</ol>", "1. one\n2. two"),
        ("<p>a" * 600, "a\n\na"),
        ("<table><tr><td><h2>Setup</h2><p>Plug in.</table>", "Setup\n\nPlug in."),
        (
            "<table><tr><th>Model<th>Dim<tr><td rowspan=2>T<td><img alt=yes src=a.png><tr><td>no</table>",
            "| Model | Dim |\n| --- | --- |\n| T | yes |\n| T | no |",
        ),
        ("<meta charset=iso-8859-1><p>5 €", "5 €"),
    ],
    ids=range(7),
)
def test_a_page_keeps_what_its_reader_sees(folder, html, expected):
    (folder / "1.html").write_bytes(html.encode("cp1252"))
    assert next(iter(passages().values())).startswith(expected)


def test_a_heading_alone_is_kept_and_a_picture_is_not(folder):
    picture = "![lamp](data:image/png;base64," + "AAAA" * 999 + ")"
    (folder / "1.md").write_text(f"---\n# note\ntitle: T\n---\n## Keep dry\n\n## List<T>\n{picture}")
    assert list(passages().values()) == ["T > Keep dry\n\nKeep dry", "T > List<T>\n\n![lamp]()"]


def test_each_part_of_a_long_table_has_its_header(folder):
    header, rows = "| Code | Meaning |\n|---|---|\n", [f"| E{number} | hot |" for number in range(40)]
    (folder / "1.md").write_text(header + "\n".join(rows))
    texts = list(passages(passage_tokens=100).values())
    assert all(text.startswith(header) and estimate_tokens(text) <= 100 for text in texts)
    assert [line for text in texts for line in text.splitlines()[2:]] == rows


def test_a_code_keeps_its_hyphen_at_the_end_of_a_line(folder):
    documents.write_pdf(folder / "a.pdf", pages={"Parts": "Use TX-\n400 or AB-\ncd12 to de-\nscale."})
    assert passages()["docs/a.pdf#page=1"].endswith("Use TX-400 or AB-cd12 to descale.")


def test_a_copy_is_known_in_another_format_and_a_short_fact_stays_with_each_product(folder):
    (folder / "a.md").write_text(f"**Bold** [link](http://localhost/a) {LONG}")
    (folder / "b.html").write_text(f"<b>Bold</b> <a href=x>link</a> {LONG}")
    for name in ("Tern 40", "Tern 60"):
        (folder / f"{name}.txt").write_text("It lasts 16 hours.")
    assert list(passages()) == ["docs/Tern 40.txt", "docs/Tern 60.txt", "docs/a.md"]


def test_words_are_spelled_as_a_question_would_spell_them(folder):
    (folder / "1.md").write_text("# Cafe\u0301\nThe \ufb01l\u00adter")
    assert list(passages().values()) == ["Café\n\nThe filter"]
