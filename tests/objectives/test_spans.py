"""Spans of passages as further queries, and as the only ones."""

import random

import numpy as np
import pytest

import adaptgrit
from adaptgrit.dataset.spans import cut_spans, is_single_question, is_span_of
from tests.support import reference, tiny

GENERATOR = random.Random(0)
ROWS = [{"query": tiny.sentence(GENERATOR, 3, 6), "pos": [tiny.sentence(GENERATOR, 30, 40)]} for _ in range(4)]


def test_a_span_is_a_run_of_words_with_a_fifth_dropped():
    spans = cut_spans(" ".join(map(str, range(40))), 600, np.random.RandomState(0))[::2]
    numbers = [[*map(int, span.split())] for span in spans]
    assert {len(each) for each in numbers} == set(range(5, 12))
    assert all(each == sorted(set(each)) and each[-1] - each[0] < 14 for each in numbers)
    assert {number for each in numbers for number in each} == set(range(40))


def test_keywords_are_a_few_content_words_in_the_passages_order():
    content = [f"word{letter * size}" for size in (1, 2) for letter in "abcdefghij"]
    spans = cut_spans(" ".join(f"of ({word})," for word in content), 40, np.random.RandomState(0))[1::2]
    places = [[content.index(word) for word in span.split()] for span in spans]
    assert all(each == sorted(each) for each in places)
    assert {len(each) for each in places} == set(range(4, 9))


def test_spans_and_conversations_are_told_from_questions():
    queries = ["How do I fill the tank?", "cold water", "fill tank with water", "User: a\nAssistant: b\nUser: c"]
    passages = ["A lamp.", "Fill the tank with cold water, and close the lid."]
    assert [is_single_question(query, passages) for query in queries] == [True, True, False, False]


def test_a_pooled_instruction_is_no_part_of_a_span(llama, tmp_path):
    flags = {"passage_instruction": "zqzq " * 20, "pool_instruction": True}
    run = reference.start_run(model=llama, train_data=ROWS, output_dir=tmp_path, **flags)
    spans = [run.data.train.decode(span, "query") for span in run.schedule.batch(1).batches["contrastive"].spans]
    assert (len(spans), "zqzq" in " ".join(spans)) == (16, False)


def test_a_script_without_spaces_gives_spans_and_a_class_name_none():
    passage = "".join(map(chr, range(0x4E00, 0x4E64)))
    spans = cut_spans(passage, 5, np.random.RandomState(0))
    assert [is_span_of(span, passage) and 10 <= len(span) <= 23 for span in spans] == [True] * 5
    assert cut_spans("wrong amount of cash received", 5, np.random.RandomState(0)) == []


@pytest.mark.parametrize("micro_batch_tokens", [None, 64])
def test_the_gradient_is_that_of_plain_peft_on_the_queries_and_the_spans(micro_batch_tokens, llama, tmp_path):
    instructions = {"query_instruction": "why a leaf", "passage_instruction": "assistant user"}
    run = reference.start_run(
        model=llama, train_data=ROWS, output_dir=tmp_path, micro_batch_tokens=micro_batch_tokens, **instructions
    )
    reference.disturb_adapters(run)
    step = run.schedule.batch(1)
    loss, _ = reference.compute_gradients(run, step)
    batch, decode = step.batches["contrastive"], run.data.encoder.decode_text
    spans = [
        {"query": decode(span), "pos": [decode(batch.passages[own])]}
        for span, own in zip(batch.spans, batch.span_positives, strict=True)
    ]
    assert len(spans) == 16
    assert all(set(row["query"].split()) <= set(row["pos"][0].split()) for row in spans)
    plain = reference.PlainModel(reference.load_stock(llama), llama, run)
    expected = (plain.loss_emb(ROWS, **instructions) + plain.loss_emb(spans, **instructions)) / 2
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert reference.distance(reference.gradients_of(run), plain.gradients(expected)) < 1e-4


def test_spans_follow_from_the_step_and_leave_the_rest_of_the_batch_alone(llama, tmp_path):
    def batch(step, rows=ROWS, **flags):
        run = reference.start_run(model=llama, train_data=rows, output_dir=tmp_path, **flags)
        found = run.schedule.batch(step).batches["contrastive"]
        return [each.key for each in found.queries + found.passages], [each.key for each in found.spans]

    rest, spans = batch(2)
    assert batch(2) == (rest, spans)
    assert batch(2, spans_per_passage=0) == (rest, [])
    assert not set(batch(1)[1]) & set(spans)
    assert batch(1, tiny.pair_rows())[1] == []


def test_bare_documents_train_with_no_writer(llama, cli, refusal, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    for number, text in enumerate([*(row["pos"][0] for row in ROWS), "See below."]):
        (docs / f"{number}.md").write_text(f"# Part {number}\n\n{text}")
    status, printed, errors = cli("synthesize", "spans", documents=docs, output=tmp_path / "rows.jsonl")
    assert (status, "Next: adaptgrit train" in printed, "too short to ask about: 1" in errors) == (0, True, True)
    rows = tiny.read_jsonl(tmp_path / "rows.jsonl")
    assert [is_span_of(row["query"], own["pos"][0]) for row, own in zip(rows, ROWS, strict=True)] == [True] * 4
    run = adaptgrit.train(
        model=llama, train_data=rows[:2], eval_data=rows[2:], output_dir=tmp_path / "run", max_steps=1
    )
    assert run.findings["calibration"] is None
    assert "is for a writer" in refusal("synthesize", "spans", documents=docs, output=tmp_path / "b.jsonl", bits=4)
    assert "adaptgrit synthesize" in refusal("train", model=llama, train_data=docs, output_dir=tmp_path / "other")
