"""Bytes become text as UTF-8, by a byte-order mark or as --data_encoding says, and never by a guess."""

import json

import pytest

import adaptgrit
from adaptgrit import InputError
from tests.dataset.support import as_jsonl, as_table, numbered_pairs, pair

TEXTS = {"cp1251": "Где причал?", "gbk": "码头在哪里", "cp1252": "Où est le quai ?", "shift_jis": "桟橋の表示"}
FORMS = {
    "rows.csv": as_table,
    "rows.jsonl": as_jsonl,
    "rows.json": lambda rows: json.dumps(rows, ensure_ascii=False, indent=1),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", [*TEXTS, "utf-16-le"])
def test_another_encoding_is_refused_every_time_until_it_is_named(encoding, name, write, dump, refused):
    rows = [pair(f"{TEXTS.get(encoding, 'Quay')} {number}", f"p{number}") for number in range(3)]
    path = write(name, FORMS[name](rows).encode(encoding))
    assert dump(path, data_encoding=encoding) == rows
    message = refused(path)
    assert "--data_encoding" in message
    assert name in message


def test_a_header_in_another_encoding_names_the_flag_too(write, refused):
    assert "--data_encoding" in refused(write("rows.csv", "вопрос,ответ\nа,б\n".encode("cp1251")))


def test_an_encoding_that_passes_for_utf8_is_refused_too(write, refused):
    assert "--data_encoding" in refused(write("rows.csv", "query,pos\n桟橋,北\n".encode("iso2022_jp")))


def test_a_stray_byte_spoils_one_row(write, dump):
    rows = numbered_pairs(40, "é")
    lines = as_jsonl(rows).encode().splitlines(keepends=True)
    lines[7] = lines[7].replace(b"q7", b"q\x927")
    assert dump(write("rows.jsonl", b"".join(lines)), skip_bad_rows=True) == rows[:7] + rows[8:]


def test_the_flag_leaves_utf8_files_as_they_are(write, dump):
    rows = numbered_pairs(4, "é")
    paths = write("old.jsonl", as_jsonl(rows[:2]).encode("cp1252")), write("new.jsonl", rows[2:])
    assert dump(*paths, data_encoding="cp1252") == rows


@pytest.mark.parametrize("read_as", ["rows", "documents"])
def test_a_text_file_is_refused_too(read_as, write, llama, tmp_path):
    path = write("notes.txt", "桟橋は北です\n".encode("shift_jis") * 5)
    with pytest.raises(InputError, match=r"(?s)notes\.txt.*--data_encoding"):
        adaptgrit.embed(llama, path, tmp_path / "v.npy", read_as=read_as)


def test_a_run_that_guessed_resumes_with_the_encoding_that_it_guessed(write, flags, refusal):
    path = write("rows.csv", as_table(numbered_pairs(4, "é")).encode("cp1252"))
    run = adaptgrit.train(**flags | {"train_data": path, "max_steps": 1}, data_encoding="cp1252").output_dir
    for stored in (run / "config.yaml", *run.rglob("adaptgrit.json")):
        stored.write_text(stored.read_text().replace('"cp1252"', "null").replace("cp1252", "null"))
    resume = {"output_dir": run, "resume": True, "max_steps": 2}
    assert "--data_encoding, such as" in refusal("train", **resume)
    assert "--data_encoding would change the examples" in refusal("train", **resume, data_encoding="cp1251")
    assert adaptgrit.train(**resume, data_encoding="cp1252").num_steps == 2
