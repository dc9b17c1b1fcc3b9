"""Labels and scores mean the same in every pair layout."""

import pytest

from tests.dataset.support import as_table, chat, pair, read_examples, user

LAYOUTS = {
    "gritlm": (lambda query, text: {"query": query, "pos": [text]}, {}),
    "Tevatron": (lambda query, text: {"query": query, "positive_passages": [{"text": text}]}, {}),
    "sentence-transformers": (lambda query, text: {"anchor": query, "positive": text}, {}),
    "ms-swift": (lambda query, text: {"messages": [user(query)], "positive_messages": [[user(text)]]}, {}),
    "by mode": (lambda query, text: {"query": query, "response": text}, {"mode": "embedding"}),
    "by flag": (lambda query, text: {"a": query, "b": text}, {"retrieval_field": ("a", "b")}),
    "grounded": (lambda query, text: {"question": query, "context": text}, {}),
}
# The non-match of "tide" comes before its match, and "fuel" has no match at all.
TEXTS = [("tide", "gulls"), ("fuel", "office"), ("tide", "noon")]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("column", "values", "threshold"),
    [
        ("label", [0, -1, 1], None),
        ("Label", ["contradiction", "No", "entailment"], None),
        ("is_duplicate", [False, False, True], None),
        ("label", [1, 0, 3], 2),
        ("score", [0.1, 2.5, 4], 4),
    ],
)
def test_a_non_match_is_a_negative_and_never_a_positive(layout, column, values, threshold, write):
    build, options = LAYOUTS[layout]
    rows = [build(*texts) | {column: value} for texts, value in zip(TEXTS, values, strict=True)]
    for path in (write("rows.jsonl", rows), write("rows.csv", as_table(rows))):
        assert read_examples(path, score_threshold=threshold, **options) == [pair("tide", "noon", "gulls")]


@pytest.mark.parametrize(("column", "values"), [("score", [1.0, 0.0]), ("label", [1, 0.1])])
def test_graded_values_need_a_threshold_even_where_bad_rows_are_skipped(column, values, refused, write):
    path = write("rows.jsonl", [pair("q", str(value)) | {column: value} for value in values])
    assert "--score_threshold" in refused(path, skip_bad_rows=True)


def test_a_threshold_leaves_binary_labels_and_a_label_leaves_scores_alone(write):
    assert read_examples(write("a.jsonl", [pair("q", "p") | {"label": 1}]), score_threshold=3) == [pair("q", "p")]
    assert read_examples(write("b.jsonl", [pair("q", "p") | {"label": 1, "score": 0.2}])) == [pair("q", "p")]


def test_a_list_of_labels_goes_by_passage(write):
    row = {"query": "q", "pos": ["a", "b", "c"], "labels": [0, 1, 0]}
    assert read_examples(write("rows.jsonl", [row])) == [pair("q", "b", "a", "c")]


def test_many_non_matches_are_dealt_out_and_none_is_lost(write):
    rows = [pair("q", f"p{number}") | {"label": int(number < 3)} for number in range(93)]
    negatives = [example["neg"] for example in read_examples(write("rows.jsonl", rows))]
    assert [*map(len, negatives)] == [30, 30, 30]
    assert len({text for texts in negatives for text in texts}) == 90


def test_the_report_counts_kept_and_dropped_non_matches(preview):
    rows = [pair(*texts) | {"label": label} for texts, label in zip(TEXTS, [0, 0, 1], strict=True)]
    (source,) = preview(rows)["sources"]
    assert (source["notes"], source["dropped"]) == (
        {"kept as negatives (no match)": 1},
        {"labelled 0, so no positive": 1},
    )


def test_a_rejected_response_is_a_negative_of_a_pair_and_refused_in_a_chat(dump, refused, write):
    path = write("rows.jsonl", [{"query": "q", "response": "p", "rejected_response": ["n"]}])
    assert dump(path, mode="embedding") == dump(path, retrieval_field=["query", "response"]) == [pair("q", "p", "n")]
    assert "preference data" in refused(path, mode="generative")
    assert "preference data" in refused(write("chat.jsonl", [chat("q", "a") | {"rejected_response": "b"}]))


def test_a_non_match_is_no_reply_either(dump):
    rows = [{"question": "q", "answer": text, "label": label} for text, label in (("right", 1), ("wrong", 0))]
    columns = ["question", "answer"]
    assert dump(rows, dataset_field=columns, retrieval_field=columns) == [
        pair("q", "right", "wrong"),
        chat("q", "right"),
    ]


def test_a_passages_own_label_counts_too(write):
    def rows(*labels):
        passages = [{"text": text, "relevance": label} for text, label in zip("ab", labels, strict=True)]
        return write(
            "rows.jsonl", [{"query": "lamp", "positive_passages": passages}, {"query": "lamp", "ctxs": passages}]
        )

    assert read_examples(rows(0, 1)) == read_examples(rows(1, 3), score_threshold=2) == [pair("lamp", "b", "a")] * 2


def test_in_nli_the_label_0_is_the_match(write):
    rows = [{"premise": "q", "hypothesis": text, "label": label} for label, text in enumerate("abc")]
    assert read_examples(write("rows.jsonl", rows), retrieval_field=("premise", "hypothesis")) == [pair(*"qabc")]
