"""Rows mean what their authors meant, in any language and in other trainers' forms."""

import json

import pytest

from tests.dataset.support import assistant, chat, numbered_pairs, read_examples, user


def is_pair(write, question, context):
    examples = read_examples(write("rows.jsonl", [{"question": question, "context": context, "answer": "So."}]))
    return any("query" in example for example in examples)


@pytest.mark.parametrize(
    "question",
    [
        "How do I write a review?",
        "Edit a document",
        "Where is the summary?",
        "零度以下怎么办",
        "Was steht im Text über Boote?",
    ],
)
def test_a_question_about_documents_is_a_pair(question, write):
    assert is_pair(write, question, "Boote: press New, and then Save.")


@pytest.mark.parametrize(
    "question",
    [
        "Summarise this.",
        "Give a short summary.",
        "What is it about?",
        "Fasse den Text zusammen.",
        "Résume ce texte.",
        "请总结一下这段文字。",
    ],
)
def test_an_instruction_that_fits_any_text_is_none(question, write):
    assert not is_pair(write, question, "Die Fähre fährt um neun. Le bac part à neuf heures. 渡轮九点出发。")


def test_an_answer_is_not_found_within_a_word_of_any_script(write):
    row = {"question": "Где?", "contexts": ["Это паспорт.", "Это порт."], "answer": "порт"}
    assert read_examples(write("rows.jsonl", [row]))[0]["pos"] == ["Это порт."]


def test_the_parts_of_a_message_stay_apart(write):
    parts = [{"type": "text", "text": text} for text in ("Gate 3", "15 minutes ", "from now")]
    (example,) = read_examples(write("rows.jsonl", [{"messages": [user(parts), assistant("Yes.")]}]))
    assert example == chat("Gate 3\n15 minutes from now", "Yes.")


def test_the_tags_of_a_dataset_index_are_applied_and_change_the_cached_rows(write, dump):
    path = write("data/sub/talks.json", [{"conversations": [{"who": "a", "say": "1"}, {"who": "b", "say": "2"}] * 2}])
    for first, second in ("ab", "ba"):
        tags = {"role_tag": "who", "content_tag": "say", "user_tag": first, "assistant_tag": second}
        write("data/dataset_info.json", json.dumps({"talks": {"file_name": "sub/talks.json", "tags": tags}}))
        assert dump(path)[0]["messages"][0]["role"] == ("user" if first == "a" else "assistant")


def test_flagembeddings_suffix_is_remarked_on(write, preview):
    path = write("classes-no_in_batch_neg/rows.jsonl", numbered_pairs(3))
    assert "which FlagEmbedding turns off" in json.dumps(preview(path.parent))


def test_a_folder_gives_each_side_of_a_split_its_own_files(write, preview):
    names = ["rows.jsonl", "rows.heldout.jsonl", "test/more.jsonl", "blood_test.jsonl"]
    for name in names:
        folder = write(f"data/{name}", numbered_pairs(2, name)).parent
    report = preview(folder, eval_data=folder / "rows*.jsonl")
    sides = [
        [source["name"].removeprefix(f"{folder}/") for source in report[key]] for key in ("sources", "eval_sources")
    ]
    assert sides == [["blood_test.jsonl", "rows.jsonl"], ["rows.heldout.jsonl"]]
    write("data/qa_train.jsonl", numbered_pairs(2, "qa"))
    assert len(preview(folder)["sources"]) == 2
    assert "blood_test" not in str([source["name"] for source in preview(folder)["sources"]])
