"""`eval --corpus`: ranking a whole corpus, the hybrid, and answers and abstention."""

import re
from collections import defaultdict

import pytest

import adaptgrit
from adaptgrit.dataset.answer_prompt import NO_ANSWER
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.reading import Passage
from adaptgrit.evaluation import end_to_end
from adaptgrit.evaluation.end_to_end import Question, score_answers
from adaptgrit.evaluation.eval_set import find_in_corpus
from adaptgrit.reporting.results import format_scores
from tests.support import tiny

ROWS = [
    {"question": f"Where is item{n}?", "context": f"The {word} item{n} lies at place{n}.", "answer": f"place{n}"}
    for n, word in enumerate(tiny.WORDS[:8])
]


@pytest.fixture
def half(tmp_path):
    """A corpus with the passages of the first four rows, and two others."""
    (tmp_path / "docs").mkdir()
    for number, text in enumerate([row["context"] for row in ROWS[:4]] + ["Nothing.", "Nothing more."]):
        (tmp_path / "docs" / f"{number}.md").write_text(f"# Part {number}\n{text}")
    return tmp_path / "docs"


@pytest.mark.parametrize(
    ("reply", "exact", "f1"),
    [("The Lamp!", 1, 1), ("a red lamp, a lamp", 0, 1 / 2), ("pump", 0, 0), ("", 0, 0), ("16-hour days", 0, 4 / 7)],
)
def test_exact_match_and_f1_are_squads_by_hand(reply, exact, f1):
    question = Question("?", ("lamp", "red lamp of 16-hour days"), frozenset("p"))
    scores = score_answers([question], [f"{reply} [1]"], [["p"]])
    assert (scores["answer_em"].value, scores["answer_f1"].value) == pytest.approx((exact, f1))


def test_abstentions_and_citations_are_counted_by_hand():
    questions = [Question("?", ("the question",), frozenset("p"))] * 4 + [Question("?", (), frozenset())] * 3
    replies = [NO_ANSWER, "question [2]", "question [1]", "question [2] [7]", NO_ANSWER, "I don't know.", "x [2]"]
    scores = {name: score.value for name, score in score_answers(questions, replies, [["q", "p"]] * 7).items()}
    expected = {"answer_em": 3 / 4, "answer_f1": 3 / 4, "right_citation": 1 / 4, "wrong_abstention": 1 / 4}
    assert scores == pytest.approx(expected | {"right_abstention": 2 / 3})


def test_a_positive_is_found_however_the_corpus_is_split():
    words = [f"w{number}" for number in range(40)]
    texts = [" ".join(words[:20]), " ".join(words[20:]), "Short one", "w1 w2 w3 w4 w5 a b c d e f g"]
    passages = [Passage("", Text(f"Title\n\n{text}"), "", 7) for text in texts]
    wanted = {
        " ".join(words): [0, 1],
        " ".join(words[22:30]): [1],
        "short  ONE.": [2],
        "Title Short one": [2],
        "w1": [],
    }
    wanted[" ".join([*words[:20], *"abcdefghijklmnopqrstuvwxyz"[::-1]])] = []
    assert find_in_corpus(list(wanted), passages) == wanted


def test_a_later_hybrid_is_compared_with_the_first_hybrid_and_with_bm25(trained, half):
    result = adaptgrit.eval([trained, trained / "merged"], ROWS, corpus=half, mode="embedding")
    first, later = result["hybrid_rows"]
    assert first["differences"]["ndcg@10"] == pytest.approx(first["ndcg@10"] - result["ndcg@10"]) != 0
    assert later["differences"]["ndcg@10"] == pytest.approx(later["ndcg@10"] - first["ndcg@10"])
    lead = later["ndcg@10"] - result["rows"][-1]["ndcg@10"]
    assert later["over_bm25"]["differences"]["ndcg@10"] == pytest.approx(lead)
    shown = re.search(r"from the first hybrid .*\n  change from BM25 +(\S+)", format_scores(result))
    assert shown[1] == f"{lead:+.3f}"


def test_the_replies_that_are_scored_are_those_of_ask(trained, half, monkeypatch, cli, tmp_path):
    seen = []
    monkeypatch.setattr(end_to_end, "score_answers", lambda *given: seen.append(given) or score_answers(*given))
    result = adaptgrit.eval(trained, ROWS, corpus=half, max_new_tokens=4)
    counts = [result[f"num_{name}"] for name in ("queries", "passages", "answerable", "unanswerable")]
    assert counts == [4, 6, 4, 4]
    for row, reply, sources in [*zip(ROWS, *seen[0][1:], strict=True)][::3]:
        asked = adaptgrit.ask(trained, half, row["question"], max_new_tokens=4)
        assert (reply.strip(), sources) == (asked["answer"], [source["text"] for source in asked["sources"]])
    assert [row["model"] for row in result["rows"]] == [str(trained), "BM25"]
    assert result["rows"][1]["ndcg@10"] == 1 >= result["hybrid_rows"][0]["ndcg@10"] > result["ndcg@10"]
    printed = cli(
        "eval", trained, eval_data=tiny.write_jsonl(tmp_path / "r.jsonl", ROWS), corpus=half, max_new_tokens=1
    )[1]
    assert all(name in printed for name in ("+ BM25", "answer_f1", "wrong_abstention", "right_abstention"))


def test_a_corpus_that_has_none_of_the_passages_is_refused(llama, half):
    with pytest.raises(adaptgrit.InputError, match="none of the passages"):
        adaptgrit.eval(llama, ROWS[4:], corpus=half)


@pytest.mark.parametrize(("metric", "worse"), [("wrong_abstention", 0.2), ("loss_gen", 0.2), ("answer_f1", -0.2)])
def test_a_sure_change_for_the_worse_says_so(metric, worse):
    def printed(change, spread):
        row = {"model": "run", "truncate_dim": None, metric: 0.5, "intervals": {}, "differences": {metric: change}}
        row["difference_intervals"] = {metric: (change - spread, change + spread)}
        return format_scores(
            defaultdict(int, rows=[row], hybrid_rows=[], reranked_rows=[], by_source={}, trained_on={})
        )

    assert "]* worse" in printed(worse, 0.1)
    assert "worse" not in printed(-worse, 0.1) + printed(worse, 0.3)
