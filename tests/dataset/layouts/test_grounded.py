"""A question, its context and an answer train both skills, and never make a false positive."""

import json

import pytest

import adaptgrit
from adaptgrit.dataset.layouts.grounded import is_generic
from adaptgrit.inference.engine import Engine
from tests.dataset.support import as_table, chat, pair, read_examples
from tests.support import tiny

QUESTION, CONTEXT, OTHER = "When does it shut?", "The office shuts at five.", "Gulls nest on the crane."
ROW = {"question": QUESTION, "context": CONTEXT, "answer": "five"}
NO_ANSWER = "The passages do not answer the question."


def answered(*passages, question=QUESTION, answer="five"):
    listed = "".join(f"[{number}] {text}\n\n" for number, text in enumerate(passages, 1))
    return chat(f"Answer the question from these passages.\n\n{listed}Question: {question}", answer)


def squad(*questions):
    return {
        "version": "v2.0",
        "data": [{"title": "Port", "paragraphs": [{"context": CONTEXT, "qas": list(questions)}]}],
    }


QA = {"id": "1", "question": QUESTION, "answers": [{"text": "five", "answer_start": 20}, {"text": "at five"}]}
SPELLINGS = {
    "standard": ROW,
    "a list of one": ROW | {"context": [CONTEXT]},
    "Dolly": {"instruction": QUESTION, "context": CONTEXT, "response": "five", "category": "closed_qa"},
    "Alpaca with a context": {"instruction": QUESTION, "input": "", "context": CONTEXT, "output": "five"},
    "SQuAD on the Hub": {"Question": QUESTION, "context": CONTEXT, "answers": {"text": ["five"], "answer_start": [20]}},
    "RAGAS": {"user_input": QUESTION, "reference_contexts": [CONTEXT], "reference": "five"},
    "a passage": {"query": QUESTION, "passage": CONTEXT, "answer": "five"},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_row_gives_a_pair_and_a_conversation_and_the_mode_narrows_it(spelling, write):
    both = [pair(QUESTION, CONTEXT), answered(CONTEXT)]
    for path in (write("rows.jsonl", [SPELLINGS[spelling]]), write("rows.csv", as_table([SPELLINGS[spelling]]))):
        assert read_examples(path) == both
        assert read_examples(path, mode="embedding") + read_examples(path, mode="generative") == both


@pytest.mark.parametrize("indent", [None, 2])
def test_squads_nested_form_is_read_an_article_at_a_time(indent, write, dump, monkeypatch):
    content = squad(QA, {"question": "Who built it?", "answers": [], "is_impossible": True})
    expected = [
        pair(QUESTION, CONTEXT),
        answered(CONTEXT),
        answered(CONTEXT, question="Who built it?", answer=NO_ANSWER),
    ]
    assert dump([content]) == read_examples(write("articles.jsonl", content["data"])) == expected
    monkeypatch.setattr("adaptgrit.dataset.readers.files.MAX_ROW_CHARACTERS", 2000)
    large = {"data": content["data"] * 400, "version": "1.1"}
    assert read_examples(write("squad.json", json.dumps(large, indent=indent))) == expected * 400


def test_named_columns_keep_the_context_in_the_prompt(dump):
    assert dump([SPELLINGS["Dolly"]], dataset_field=["instruction", "response"]) == [answered(CONTEXT)]
    assert dump([ROW], mode="generative", ignore_columns=["context"]) == [chat(QUESTION, "five")]


@pytest.mark.parametrize(
    "other", [{"document": "HR Manual 2024.pdf"}, {"passage": "p17"}, {"context": {"locale": "en"}}]
)
def test_a_name_or_a_setting_is_no_context(other, dump):
    rows = [{"instruction": "q", "output": "a"} | other]
    assert dump(rows) == dump(rows, dataset_field=["instruction", "output"]) == [chat("q", "a")]


def test_lists_as_pandas_prints_them_within_an_object(write):
    rows = [
        {"question": QUESTION, "context": CONTEXT, "answers": f"{{'text': array({texts}, dtype=object)}}"}
        for texts in (["five"], [])
    ]
    expected = [pair(QUESTION, CONTEXT), answered(CONTEXT), answered(CONTEXT, answer=NO_ANSWER)]
    assert read_examples(write("rows.csv", as_table(rows))) == expected


def test_a_gold_passage_without_an_answer_is_a_pair_and_teaches_no_refusal(dump):
    row = {"question": QUESTION, "answers": [], "positive_ctxs": [{"text": CONTEXT}], "hard_negative_ctxs": [OTHER]}
    assert dump([row]) == [pair(QUESTION, CONTEXT, OTHER)]


def test_an_answer_that_is_labelled_0_or_rejected_is_not_trained(dump, refused, write):
    path = write("rows.jsonl", [ROW | {"label": 1}, ROW | {"context": OTHER, "label": 0}])
    assert dump(path) == [pair(QUESTION, CONTEXT, OTHER), answered(CONTEXT)]
    assert "may mark the reply as a wrong one" in refused(path, mode="generative")
    assert "preference data" in refused(write("rejected.jsonl", [ROW | {"rejected_response": "six"}]))


def test_of_several_accepted_answers_the_first_is_trained(dump):
    assert dump([{"question": "q", "answer": ["a", "b"]}], dataset_field=["question", "answer"]) == [chat("q", "a")]


@pytest.mark.parametrize(
    ("row", "conversation", "reason"),
    [
        (ROW | {"context": ""}, chat(QUESTION, "five"), "no context"),
        ({"question": QUESTION, "answer": "five"}, chat(QUESTION, "five"), "no context"),
        (ROW | {"answer": None}, answered(CONTEXT, answer=NO_ANSWER), "unanswerable"),
        (ROW | {"answer": "I don't know."}, answered(CONTEXT, answer="I don't know."), "unanswerable"),
        (ROW | {"answerable": False}, answered(CONTEXT, answer=NO_ANSWER), "unanswerable"),
        (ROW | {"question": "Summarise this"}, answered(CONTEXT, question="Summarise this"), "a generic instruction"),
        (
            ROW | {"context": [OTHER] * 2},
            answered(OTHER, OTHER),
            "none of several contexts is marked, or holds the answer",
        ),
    ],
)
def test_a_row_whose_context_may_not_match_trains_sft_only_and_is_counted(row, conversation, reason, dump, preview):
    assert dump([row, ROW]) == [conversation, pair(QUESTION, CONTEXT), answered(CONTEXT)]
    assert preview([row, ROW])["sources"][0]["notes"] == {f"for SFT only ({reason})": 1}
    assert preview([row, ROW], mode="embedding")["sources"][0]["dropped"] == {reason: 1}


def test_which_instructions_are_generic():
    generic = ["TL;DR", "Translate the following text into French.", "What is this passage about?"]
    generic += ["Give me 3 key points from the text above", "Extract all the dates", "Rewrite it for a child"]
    generic += ["Fix the grammar.", "What is the sentiment of this review?", "Summarize this in plain English."]
    specific = [QUESTION, "Who was Ada Lovelace?", "Given this text, when does the office close?", "Wann schließt es?"]
    assert [question for question in generic + specific if is_generic(question, [CONTEXT])] == generic


def test_an_instruction_in_any_language_is_generic_if_it_is_put_to_many_texts(write):
    rows = [{"question": "Fasse zusammen", "context": f"Text {n}", "answer": f"Kurz {n}"} for n in range(4)]
    rows += [ROW | {"context": f"{CONTEXT} {n}"} for n in range(4)]
    assert [row["query"] for row in read_examples(write("rows.jsonl", rows), mode="embedding")] == [QUESTION] * 4


@pytest.mark.parametrize(
    ("columns", "negatives"),
    [
        ({"context": [OTHER, CONTEXT]}, []),
        ({"context": [OTHER, CONTEXT], "labels": [0, 1], "answer": "crane"}, [OTHER]),
        ({"context": {"contexts": [OTHER, CONTEXT], "labels": ["AIMS", "RESULTS"], "meshes": ["Ports"]}}, []),
        ({"ctxs": [{"text": OTHER, "has_answer": False}, {"text": CONTEXT, "has_answer": True}]}, [OTHER]),
        ({"passages": {"passage_text": [OTHER, CONTEXT], "is_selected": [0, 1]}}, [OTHER]),
        (
            {
                "context": [["Gulls", ["nest on", " the crane."]], ["The", ["office shuts at five."]]],
                "supporting_facts": [["The", 0]],
            },
            [OTHER],
        ),
    ],
    ids=["unmarked", "labels beside", "PubMedQA", "DPR", "MS MARCO", "HotpotQA"],
)
def test_the_positives_of_a_list_are_marked_or_hold_the_answer(columns, negatives, dump, preview):
    rows = [{"question": QUESTION, "answer": "five"} | columns]
    assert dump(rows) == [pair(QUESTION, CONTEXT, *negatives), answered(OTHER, CONTEXT, answer=rows[0]["answer"])]
    (note,) = preview(rows)["sources"][0]["notes"]
    assert note.endswith("that the row marks" if negatives else "that hold the answer")


def test_evidence_that_truncation_cuts_off_is_counted(preview):
    rows = [ROW | {"context": text} for text in ("lamp " * 50 + "five", "five" + " lamp" * 50)]
    assert list(preview(rows, passage_max_len=16)["sources"][0]["notes"].values()) == [1]
    assert not preview(rows)["sources"][0]["notes"]


def test_a_held_out_row_is_held_out_from_both(job_of):
    rows = [{"question": f"why lamp {n}?", "context": f"lamp {n // 2}", "answer": "so"} for n in range(20)]
    data = job_of(rows, eval_fraction=0.2).data
    (train,), (held_out,) = data.train.parts, data.held_out.parts
    assert len(held_out.pairs) == 4
    for part in (train, held_out):
        assert part.pairs["row"].tolist() == part.conversations["row"].tolist()


def test_ask_sends_the_prompt_that_was_trained_and_is_stored(flags, write, monkeypatch):
    rows = [ROW, {"question": "Where do $sources nest?", "context": "On the $question {crane}.", "answer": "There."}]
    run = adaptgrit.train(**flags | {"train_data": rows, "max_steps": 1}, merge_and_save=True)
    merged, sent = run.merged.output_dir, []
    monkeypatch.setattr(Engine, "generate", lambda _, prompts, sampling: sent.extend(prompts) or [""])
    corpus, tokenizer = write("corpus.txt", rows[1]["context"]), tiny.build_tokenizer()
    for model in (run, merged):
        adaptgrit.ask(model, corpus, rows[1]["question"])
    messages = answered(rows[1]["context"], question=rows[1]["question"])["messages"][:1]
    assert sent == [tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)] * 2

    record = json.loads((path := merged / "adaptgrit_merge.json").read_text())
    path.write_text(json.dumps(record | {"answer_prompt": record["answer_prompt"] | {"whole": "basil $question"}}))
    adaptgrit.ask(merged, corpus, "why")
    assert "user\nbasil why<|im_end|>" in tokenizer.decode(sent[-1])
