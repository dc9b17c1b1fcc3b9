"""Vectors, against sentence-transformers on the merged folder."""

import itertools
import json
import shutil

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers.processors import TemplateProcessing

import adaptgrit
from tests.support import tiny
from tests.support.reference import cases

TEXTS = ["why the lamp turns green", "water", " ".join(tiny.WORDS), "007", "basil  needs light "]


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS) + "\n")
    return tmp_path / "texts.txt"


@pytest.fixture(scope="module")
def reference(trained):
    return SentenceTransformer(str(trained / "merged"), device="cpu")


POOLINGS = ["mean", "weightedmean", "lasttoken", "cls"]
INSTRUCTIONS = {
    "bare": {},
    "instructed": {"query_instruction": "why a leaf", "passage_instruction": "the pod"},
    "pooled": {"query_instruction": "why a leaf", "pool_instruction": True},
}


@pytest.mark.parametrize(
    "case",
    cases(
        itertools.product(POOLINGS, INSTRUCTIONS),
        keep=[("weightedmean", "instructed"), ("lasttoken", "bare"), ("cls", "instructed"), ("mean", "pooled")],
    ),
    ids="-".join,
)
def test_a_run_embeds_as_sentence_transformers_does_on_its_merge(case, flags, lines, tmp_path):
    options = {"pooling_method": case[0], "query_max_len": 12, "passage_max_len": 14} | INSTRUCTIONS[case[1]]
    run = adaptgrit.train(**flags | options, merge_and_save=True)
    stock = SentenceTransformer(str(run.merged.output_dir), device="cpu")
    for model in (run, run.merged):
        for role, expected in (("query", stock.encode_query(TEXTS)), ("document", stock.encode_document(TEXTS))):
            found = np.load(adaptgrit.embed(model, lines, tmp_path / "out.npy", role=role, micro_batch_tokens=8))
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_loaded_model_has_the_methods_of_sentence_transformers(trained, reference):
    model = adaptgrit.load(trained / "checkpoint-2")
    assert isinstance(model, adaptgrit.Model)
    for name, options in [("encode", {}), ("encode", {"prompt": "the pod\n"}), ("encode_query", {"batch_size": 2})]:
        for texts in (TEXTS, TEXTS[0]):
            found, expected = (getattr(side, name)(texts, **options) for side in (model, reference))
            np.testing.assert_allclose(found, expected, atol=1e-5)
    short = model.encode_document(TEXTS, truncate_dim=8)
    np.testing.assert_allclose(short, reference.encode(TEXTS, truncate_dim=8, normalize_embeddings=True), atol=1e-5)
    np.testing.assert_allclose(model.similarity(short[0], short), reference.similarity(short[0], short), atol=1e-5)
    assert model.encode([]).shape == (0, 32)
    with pytest.raises(adaptgrit.InputError, match="text 2 is of type NoneType"):
        model.encode(["a", None])


def test_a_sentence_transformers_folder_keeps_its_own_ways(trained, reference, tmp_path):
    folder = shutil.copytree(trained / "merged", tmp_path / "other", ignore=shutil.ignore_patterns("adaptgrit*"))
    np.testing.assert_allclose(adaptgrit.load(folder).encode_query(TEXTS), reference.encode_query(TEXTS), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\ufefflamp\r\n\r\nseed, pod".encode(), ["lamp", "", "seed, pod"]),
        ("a.txt", "lamp\u2028é\n{1}\n".encode("utf-16"), ["lamp\u2028é", "{1}"]),
        ("a.jsonl", b'{"title": "lamp", "text": "seed"}\n\n{"Text": 1.50}\n"pod"\n', ["lamp seed", "1.50", "pod"]),
        ("a.jsonl", b'{"query": "why", "pos": ["lamp", "seed"]}\n', ["lamp"]),
        ("a.csv", b'id;text\n1;"lamp; seed"\n2;\n', ["lamp; seed", ""]),
    ],
)
def test_each_line_or_row_keeps_its_place(name, content, expected, trained, reference, cli, tmp_path):
    (tmp_path / name).write_bytes(content)
    status, output, errors = cli("embed", trained, input=tmp_path / name, output=tmp_path / "out.npy")
    assert (status, output.strip(), "blank texts" in errors) == (0, str(tmp_path / "out.npy"), "" in expected)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), reference.encode_document(expected), atol=1e-5)


def test_faults_are_refused_and_nothing_is_written(trained, model_of, refusal, lines, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "a"}, {"body": "b"}])
    faults = {
        'line 2: the columns ("body") include no "text"': {"input": rows},
        "is not as adaptgrit wrote it": {"output": lines},
        "have 32 values": {"truncate_dim": 33},
        "was trained with --bits 4": {"bits": 16},
        "Point --base_model at the same base": {
            "base_model": tiny.save_model(tmp_path / "b", "llama", rms_norm_eps=1e-5, initializer_range=0.1)
        },
    }
    for cause, wrong in faults.items():
        assert cause in refusal("embed", trained, **{"input": lines, "output": tmp_path / "out.npy"} | wrong)
    assert not list(tmp_path.glob("*npy*"))


def test_ask_answers_from_the_nearest_passages(trained, llama, reference, cli, refusal, tmp_path):
    texts = [row["pos"][0] for row in tiny.pair_rows(12)]
    rows = [{"id": f"p{number}", "text": text} for number, text in enumerate(texts + texts)]
    options = {"corpus": tiny.write_jsonl(tmp_path / "corpus.jsonl", rows), "prompt": "why lamp", "max_new_tokens": 6}
    result = json.loads(cli("ask", trained, "--json", **options)[1])
    cosines = reference.encode_document(texts) @ reference.encode_query("why lamp")
    nearest = [texts[number] for number in np.argsort(-cosines)[:3]]
    assert [source["text"] for source in result["sources"]] == nearest
    assert [source["score"] for source in result["sources"]] == pytest.approx(sorted(cosines)[:-4:-1], abs=1e-5)
    prompt = "Answer the question from these passages.\n\n[1] {}\n\n[2] {}\n\n[3] {}\n\nQuestion: why lamp"
    assert result["answer"] == adaptgrit.generate(trained, prompt.format(*nearest), max_new_tokens=6).strip()

    vectors = adaptgrit.embed(trained, options["corpus"], tmp_path / "corpus.npy")
    assert f"[3] {result['sources'][2]['id']} (cosine" in cli("ask", trained, vectors=vectors, **options)[1]
    assert "does not hold this model's vectors" in refusal("ask", llama, vectors=vectors, **options)
    np.save(vectors, np.load(vectors)[1:])
    assert "there are 24 passages" in refusal("ask", trained, vectors=vectors, **options)


def test_mining_takes_the_nearest_within_range_and_margin_and_never_a_positive(trained, reference, refusal, tmp_path):
    rows = tiny.pair_rows(20)
    rows.append({"query": rows[0]["query"], "pos": [rows[1]["pos"][0].upper()], "neg": rows[0]["pos"]})
    options = {"num_negatives": 3, "range_min": 2, "range_max": 25, "margin": 0.01}
    mined = tiny.read_jsonl(adaptgrit.mine(trained, rows, tmp_path / "mined.jsonl", **options))
    texts = [text for row in rows[:20] for text in row["pos"] + row["neg"]]
    for number, (row, found) in enumerate(zip(rows[:20], mined, strict=False)):
        cosine = dict(zip(texts, reference.encode_document(texts) @ reference.encode_query(row["query"]), strict=True))
        known = row["pos"] + rows[1]["pos"] * (number == 0)
        ranked = sorted(set(texts) - set(known), key=cosine.get, reverse=True)[2:25]
        added = [text for text in ranked if cosine[text] <= cosine[row["pos"][0]] - 0.01 and text not in row["neg"]]
        assert found == row | {"neg": row["neg"] + added[:3]}
    assert {len(row["neg"]) for row in mined} > {4}
    assert not {rows[0]["pos"][0], rows[1]["pos"][0]} & set(mined[20]["neg"])
    again = tmp_path / "mined.jsonl"
    assert "already exists" in refusal("mine", trained, train_data=again, output=again)


def test_a_positive_is_not_mined_under_its_title(trained, tmp_path):
    rows = tiny.pair_rows(3)
    corpus = tiny.write_jsonl(tmp_path / "corpus.jsonl", [{"title": "basil", "text": row["pos"][0]} for row in rows])
    for row in tiny.read_jsonl(adaptgrit.mine(trained, rows, tmp_path / "mined.jsonl", corpus=corpus, num_negatives=9)):
        assert len(row["neg"]) == 7
        assert not any(row["pos"][0] in text for text in row["neg"])


def test_a_stock_model_keeps_its_own_closing_token_and_length_limit(tmp_path):
    tokenizer = tiny.build_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", 3)])
    tokenizer.chat_template = None
    base = modules.Transformer(str(tiny.save_model(tmp_path / "base", "llama", tokenizer)), max_seq_length=10)
    stock = SentenceTransformer(modules=[base, modules.Pooling(32, "lasttoken"), modules.Normalize()], device="cpu")
    stock.save(str(tmp_path / "stock"))
    np.testing.assert_allclose(adaptgrit.load(tmp_path / "stock").encode(TEXTS), stock.encode(TEXTS), atol=1e-5)
