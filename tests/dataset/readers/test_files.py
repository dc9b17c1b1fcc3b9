"""Files as people save them."""

import codecs
import datetime
import gzip
import json
import time

import pytest

from adaptgrit.dataset.examples import MAX_NESTING, MAX_ROW_CHARACTERS
from adaptgrit.utils.errors import InputError
from tests.dataset.support import FORMS, as_jsonl, as_table, chat, numbered_pairs, pair, read_examples
from tests.support import tiny

EXAMPLES = [pair("café?", "1,50 €"), pair("why", "a; b")]
CSV = 'query,pos\ncafé?,"1,50 €"\nwhy,a; b\n'
JSONL = as_jsonl(EXAMPLES)
ARRAY = json.dumps(EXAMPLES, indent=2, ensure_ascii=False)
FILLER = as_jsonl([pair("q", "p") | {"note": "x" * 2**20}])
MESSY = {
    "semicolons.csv": 'query;pos\ncafé?;1,50 €\nwhy;"a; b"\n',
    "sep_line.csv": "\ufeffsep=|\r\nquery|pos\r\ncafé?|1,50 €\r\nwhy|a; b\r\n",
    "title.csv": "Tickets, March\n\nExported by the desk,\n" + CSV,
    "title_is_a_column.csv": "Text\n" + CSV,
    "blank_rows.csv": "\n" + CSV.replace("\nwhy", "\n\n,\n  \nwhy") + ",\n\x1a",
    "names.csv": CSV.replace("query,pos", " Query ,POS"),
    "spaced.csv": 'query, pos\ncafé?, "1,50 €"\nwhy, a; b\n',
    "extra_columns.csv": ',pos,note,query,\n0,"1,50 €",,café?,\n1,a; b,x,why,\n',
    "joined.csv": CSV.replace("why", "\ufeffquery,pos\nwhy"),
    "short_rows.csv": CSV.replace("query,pos", "query,pos,neg"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "tabs.csv": "query\tpos\ncafé?\t1,50 €\nwhy\ta; b",
    "blank_lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "names.jsonl": JSONL.replace('"query"', '" QUERY"').replace('"pos"', '"Pos "'),
    "nulls.jsonl": JSONL.replace('"neg": []', '"neg": null, "id": NaN, "chosen": null, "prompt": null'),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in EXAMPLES),
}


@pytest.mark.parametrize("name", MESSY)
def test_a_messy_file_reads_as_a_clean_one(name, write):
    assert read_examples(write(name, MESSY[name])) == EXAMPLES


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_encodings_and_line_ends(encoding, write):
    for name, text in {"rows.csv": CSV, "rows.jsonl": JSONL, "rows.json": ARRAY}.items():
        for line_end in ("\n", "\r\n", "\r"):
            assert read_examples(write(name, text.replace("\n", line_end).encode(encoding))) == EXAMPLES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_named_code_page_leaves_unicode_files_alone(encoding, dump, write):
    assert dump(write("rows.csv", CSV.encode(encoding)), data_encoding="cp1251") == EXAMPLES


def test_a_named_code_page_applies_after_a_long_ascii_opening(dump, write):
    assert dump(write("rows.jsonl", (FILLER * 2 + JSONL).encode("cp1252")), data_encoding="cp1252")[2:] == EXAMPLES


@pytest.mark.parametrize("text", ["{[<>]}|#$%^&*", "∑∫≈→ │──┤", "\x1b[0m é", "a\u200bb", "Ã©", "# coding: cp1251 é"])
def test_utf8_that_looks_messy_is_still_utf8(text, write):
    for count in (1, 2, 500):
        rows = [pair(text, text)] * count
        assert read_examples(write("rows.jsonl", rows)) == rows


def test_utf8_with_control_characters_is_still_utf8(write):
    text = "\x19\x19\x08\x19\x7f é"
    assert read_examples(write("rows.csv", f"query,pos\nwhy,{text}\n")) == [pair("why", text)]


def test_text_stays_as_typed(write):
    typed = ["1.50", "null", "007", "2024-03-01", "NA", "1e5", "true", " padded "]
    rows = [{"query": text, "pos": text} for text in typed]
    for name in ("rows.jsonl", "rows.csv", "rows.parquet"):
        assert read_examples(write(name, FORMS[name](rows))) == [pair(text, text) for text in typed]


def test_numbers_and_dates_where_text_is_expected(write):
    path = write("rows.jsonl", '{"query": 1.50, "pos": [1E5], "neg": [12345678901234567890123, false]}')
    assert read_examples(path) == [pair("1.50", "1E5", "12345678901234567890123", "false")]
    path = write("rows.parquet", FORMS["rows.parquet"]([{"query": 7, "pos": datetime.date(2024, 3, 1)}]))
    assert read_examples(path) == [pair("7", "2024-03-01")]


def test_tool_schemas_are_not_merged_across_rows(write):
    def tool(name):
        return {"type": "function", "function": {"name": name, "parameters": {"properties": {name: {"minimum": 1}}}}}

    rows = [chat("a", "b") | {"tools": [tool(name)]} for name in ("city", "day")]
    for name in ("rows.jsonl", "rows.csv", "rows.parquet"):
        assert read_examples(write(name, FORMS[name](rows))) == rows


def test_lists_as_numpy_prints_them_stay_lists(write):
    rows = [{"query": "q", "pos": "['one' \"it's\"\n 'a] [b']", "neg": "[{'text': 'x'}\n {'text': 'y'}]"}]
    assert read_examples(write("rows.csv", as_table(rows))) == [
        {"query": "q", "pos": ["one", "it's", "a] [b"], "neg": ["x", "y"]}
    ]


def test_a_cell_that_only_looks_like_a_list_is_text(write):
    passages = ["[1]", '["Hello"] she wrote', "[citation needed]"]
    path = write("rows.csv", as_table([{"query": "q", "pos": text} for text in passages]))
    assert read_examples(path) == [pair("q", text) for text in passages]


def test_quotation_marks_in_unquoted_tsv_are_text(write):
    path = write("rows.tsv", 'query\tpos\n"Hamlet" by whom\t5" pipe\n"open\tclosed\n')
    assert read_examples(path) == [pair('"Hamlet" by whom', '5" pipe'), pair('"open', "closed")]


def test_a_table_of_one_column(write):
    files = {"a.tsv": "text\nyes, please,\n", "b.csv": "sep=;\ntext\nyes, please,\n"}
    files["c.csv"] = '```csv\ntext\n"yes, please,"\n```\n'
    for name, content in files.items():
        assert read_examples(write(name, content)) == [{"text": "yes, please,"}]
    assert read_examples(write("d.csv", "text\n```\n")) == [{"text": "```"}]


def test_a_value_is_not_taken_for_the_header(refused, write):
    assert '("id", "kind", "body") match no' in refused(write("rows.csv", "id,kind,body\n1,text,hello\n2,link,there\n"))
    assert read_examples(write("title.csv", "Exported on March 3, 2024\nid,text\n1,hello\n")) == [{"text": "hello"}]


def test_an_array_larger_than_the_read_buffer(write):
    rows = numbered_pairs(3000, "é" * 20)
    assert read_examples(write("rows.json", json.dumps(rows, indent=1))) == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.jsonl", b"", "empty.jsonl has no rows"),
        ("mark.csv", codecs.BOM_UTF8, "mark.csv has no rows"),
        ("header.csv", "query,pos\n", "header.csv has no rows"),
        ("cut.json", ARRAY[:-1], "the file ends inside its array"),
        ("broken.json", ARRAY.replace('"why"', "why"), "broken.json, line 10: not valid JSON"),
        ("cut.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cut.jsonl.gz is damaged"),
        ("cut.parquet", FORMS["rows.parquet"](EXAMPLES)[:-20], "cut.parquet is damaged"),
        ("quote.csv", 'query,pos\nq,p\nq,"open\nq,p\n', "quote.csv, line 3: the row's quotation marks do not pair up"),
        ("comma.csv", 'query,pos\nq,"p\np"\nq,a, b\n', "comma.csv, line 4: the row has 3 cells, but the header has 2"),
        ("twice.csv", "query,pos,Pos\nq,p,r\n", 'twice.csv has two columns named "pos"'),
        ("bare.tsv", "10\t1\t1\n", "bare.tsv begins with values rather than a header"),
        ("one.csv", "text\nyes, please\n", 'add "sep=;" as the first line'),
        ("fence.jsonl", f"```json\n{JSONL}```\n", "line 1: not valid JSON at column 1 (a Markdown fence is not data)"),
        ("note.jsonl", "// March\n" + JSONL, "JSON has no comments"),
        ("python.jsonl", str(EXAMPLES[0]), "JSON needs straight double quotes"),
        ("comma.json", '[{"text": "a",\n}]', "line 2: not valid JSON (a comma follows the last item)"),
        ("pandas.json", '{"query": {"0": "q"}, "pos": {"0": "p"}}', 'to_json(orient="records", lines=True)'),
        ("wrapped.json", json.dumps({"version": 1, "data": EXAMPLES}), 'the rows seem to be inside "data"'),
        ("qrels.tsv", "query-id\tcorpus-id\tscore\n1\t2\t1\n", "Give the folder that holds qrels/"),
        ("book.csv", b"PK\x03\x04rest", "book.csv is a zip archive or an Excel workbook"),
        ("lfs.parquet", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_an_unusable_file_is_refused_by_cause(name, content, cause, refused, write):
    assert cause in refused(write(name, content))


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [("a.jsonl", '{"text": "', '"}\n'), ("a.json", '[{"text": "', '"}]'), ("a.csv", "text\n", "\n")],
)
def test_a_row_past_the_size_limit_is_refused_quickly(name, opening, closing, refused, write):
    path = write(name, opening + "a" * (MAX_ROW_CHARACTERS + 1) + closing)
    began = time.process_time()
    assert "the row is longer than 16,777,216 characters" in refused(path)
    assert time.process_time() - began < 10


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 900, 100_000])
def test_a_row_past_the_nesting_limit_is_refused(depth, refused, write):
    nested = "[" * depth + "]" * depth
    row = f'{{"text": "a", "extra": {nested}}}'
    assert "line 1: the row is nested more than 64 levels deep" in refused(write("rows.jsonl", row))
    assert "nested more than 64" in refused(write("rows.json", f"[{row}]"))
    assert "nested more than 64" in refused(write("rows.csv", f"query,pos\nq,[{nested}]\n"))


def test_rows_within_the_limits_load(write):
    nested = json.loads("[" * MAX_NESTING + "]" * MAX_NESTING)
    assert read_examples(write("deep.jsonl", [{"text": "a", "extra": nested}])) == [{"text": "a"}]
    assert read_examples(write("long.csv", "text\n" + "a" * 2**20)) == [{"text": "a" * 2**20}]


def test_python_rows_have_the_same_limits(preview):
    nested, endless = [], []
    for _ in range(50_000):
        nested = [nested]
    endless.append(endless)
    for value in (nested, endless):
        with pytest.raises(InputError, match="row 2: the row is nested more than 64"):
            preview([*tiny.pair_rows(1), {"text": "a", "extra": value}])
