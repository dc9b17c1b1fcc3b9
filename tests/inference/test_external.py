"""BM25 and sentence-transformers models as baselines, miners and teachers. The reference is that library itself."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.modules import Dense

import adaptgrit
from adaptgrit.config.commands import LoadConfig
from adaptgrit.config.flags import from_keywords
from adaptgrit.dataset.examples import Text
from adaptgrit.inference import external
from tests.support import tiny

ROWS = [{"query": row["query"], "pos": row["pos"]} for row in tiny.pair_rows(14)]
PASSAGES = [row["pos"][0] for row in ROWS]


def save_bert(folder, kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind(
        transformers.BertConfig(vocab_size=tiny.VOCAB_SIZE, **sizes, num_labels=1, initializer_range=0.3)
    ).save_pretrained(folder)
    tokenizer = tiny.build_tokenizer(template=None)
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.eos_token, 128
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    model = SentenceTransformer(save_bert(folder / "bert", transformers.BertModel), prompts={"query": "how: "})
    model.save(str(folder / "model"))
    return str(folder / "model")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("reranker"), transformers.BertForSequenceClassification)


@pytest.fixture(scope="module")
def with_dense(trained, tmp_path_factory):
    model, folder = SentenceTransformer(str(trained / "merged")), tmp_path_factory.mktemp("dense")
    shutil.copytree(trained / "merged", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("adaptgrit*"))
    (folder / "2_Dense").mkdir()
    Dense(model.get_embedding_dimension(), 8).save(str(folder / "2_Dense"))
    modules = json.loads((folder / "modules.json").read_text())
    modules[2] |= {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    (folder / "modules.json").write_text(json.dumps(modules))
    return str(folder)


def their_ndcg(folder):
    queries, corpus = ({str(n): text for n, text in enumerate(side)} for side in ([r["query"] for r in ROWS], PASSAGES))
    evaluator = InformationRetrievalEvaluator(queries, corpus, {n: {n} for n in queries}, write_csv=False)
    return evaluator(SentenceTransformer(folder))["cosine_ndcg@10"]


def cosines(folder, query, passages):
    model = SentenceTransformer(folder)
    return model.similarity(model.encode_query([query]), model.encode_document(passages))[0].numpy()


def test_eval_takes_encoders_and_bm25_beside_a_decoder(encoder, with_dense, llama, cli, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS + tiny.chat_rows())
    found = adaptgrit.eval(["BM25", encoder, with_dense, llama], rows)
    assert [row["model"] for row in found["rows"]] == ["BM25", encoder, with_dense, str(llama)]
    assert found["ndcg@10"] == adaptgrit.eval(llama, rows)["rows"][1]["ndcg@10"]
    for row in found["rows"][1:3]:
        assert row["ndcg@10"] == pytest.approx(their_ndcg(row["model"]))
        assert row["differences"]["ndcg@10"] == pytest.approx(row["ndcg@10"] - found["ndcg@10"])
    assert "loss_gen" in cli("eval", "bm25", llama, eval_data=rows)[1]


def test_replies_are_compared_with_the_first_model_that_writes_any(llama, model_of):
    found = adaptgrit.eval(["bm25", llama, model_of("qwen2")], [ROWS, tiny.chat_rows()])
    first, second = found["rows"][1:]
    assert found["loss_gen"] == first["loss_gen"]
    assert "loss_gen" not in first["differences"]
    assert second["differences"]["loss_gen"] == pytest.approx(second["loss_gen"] - first["loss_gen"])


def test_a_plain_language_model_as_the_teacher_is_warned_of(llama, cli, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    assert "poor teacher" in cli("mine", "bm25", train_data=rows, output=tmp_path / "out.jsonl", teacher=llama)[2]


def test_flags_and_rows_set_an_encoders_prompt_and_length(encoder):
    flags = from_keywords(LoadConfig, query_instruction="the", query_max_len=5)
    texts = [Text(PASSAGES[0]), Text(PASSAGES[1], "a"), Text(PASSAGES[2])]
    [found] = external.SentenceEncoder.load(encoder, flags).embed(texts, "query")
    theirs = SentenceTransformer(encoder)
    theirs.max_seq_length = 5
    expected = [
        theirs.encode(text.text, prompt=f"{text.instruction or 'the'}\n", normalize_embeddings=True) for text in texts
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_dense_module_is_not_silently_left_out(with_dense, refusal, tmp_path):
    (lines := tmp_path / "lines.txt").write_text("basil\n")
    assert "Dense module after pooling" in refusal("embed", with_dense, input=lines, output=tmp_path / "out.npy")
    model = adaptgrit.load(with_dense)
    assert isinstance(model.generate("why", max_new_tokens=1), str)
    with pytest.raises(adaptgrit.InputError, match="Dense"):
        model.encode("basil")
    assert adaptgrit.load(with_dense, pooling_method="mean").encode("basil").shape == (32,)


def test_mining_with_an_encoder_takes_its_nearest(encoder, tmp_path):
    mined = tiny.read_jsonl(adaptgrit.mine(encoder, ROWS, tmp_path / "mined.jsonl", num_negatives=3))[0]
    assert mined["neg"] == [PASSAGES[1 + n] for n in np.argsort(-cosines(encoder, mined["query"], PASSAGES[1:]))[:3]]


def test_mining_with_bm25_takes_the_passages_that_share_most(tmp_path):
    passages = ["red fox den", "red fox tail", "red hen coop", "blue sea wave"]
    rows = [{"query": "red fox", "pos": passages[:1]}, {"query": "other", "pos": passages[1:]}]
    for margin, expected in ((None, passages[1:3]), (0.01, passages[2:3])):
        mined = adaptgrit.mine("bm25", rows, tmp_path / f"{margin}.jsonl", num_negatives=2, margin=margin)
        assert tiny.read_jsonl(mined)[0]["neg"] == expected


@pytest.mark.parametrize("kind", ["reranker", "encoder"])
def test_a_teacher_scores_each_row_and_drops_what_it_prefers_to_the_positive(kind, request, flags, tmp_path):
    teacher, num_dropped = request.getfixturevalue(kind), 0
    plain = tiny.read_jsonl(adaptgrit.mine("bm25", ROWS, tmp_path / "plain.jsonl", num_negatives=4))
    path = adaptgrit.mine("bm25", ROWS, tmp_path / "scored.jsonl", num_negatives=2, teacher=teacher)
    for row, found in list(zip(plain, tiny.read_jsonl(path), strict=True))[:6]:
        texts = row["pos"] + row["neg"]
        if kind == "reranker":
            scores = CrossEncoder(teacher).predict([(row["query"], text) for text in texts], activation_fn=lambda x: x)
        else:
            scores = cosines(teacher, row["query"], texts)
        kept = [number for number in range(1, 5) if scores[number] < scores[0]][:2]
        assert found["neg"] == [texts[number] for number in kept]
        np.testing.assert_allclose(found["pos_scores"] + found["neg_scores"], scores[[0, *kept]], atol=1e-5)
        num_dropped += kept != [1, 2]
    assert num_dropped
    assert adaptgrit.train(**flags | {"train_data": path}, distill_weight=1).num_steps == 2


def test_models_that_cannot_do_the_job_are_refused(encoder, reranker, data_files, refusal, monkeypatch, tmp_path):
    pairs, chats = data_files
    mining = {"train_data": pairs, "output": tmp_path / "mined.jsonl"}
    assert "cannot search" in refusal("eval", reranker, eval_data=pairs)
    assert "only retrieves" in refusal("eval", "bm25", eval_data=chats)
    assert "cannot tell a false negative" in refusal("mine", "bm25", **mining, teacher="bm25")
    assert "does not exist" in refusal("mine", "bm25", **mining, teacher=tmp_path / "absent")
    monkeypatch.setattr(external, "find_spec", lambda _: None)
    assert "adaptgrit[baselines]" in refusal("mine", encoder, **mining)
    assert not mining["output"].exists()


@pytest.mark.parametrize(
    ("declared", "message"), [("CrossEncoder", "cannot search"), ("SparseEncoder", "dense vector")]
)
def test_a_model_is_what_its_sentence_transformers_files_declare(
    declared, message, llama, data_files, refusal, tmp_path
):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"model_type": declared}))
    assert message in refusal("eval", folder, eval_data=data_files)
