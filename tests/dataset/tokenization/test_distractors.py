"""The prompts and replies that grounded rows are trained in, with distractors."""

import re

import pytest
import yaml

import adaptgrit
from adaptgrit.dataset.answer_prompt import NO_ANSWER
from tests.support import tiny

ROWS = [
    {"question": f"Where is item{n} of {word}?", "context": f"Item{n} of {word} is at x{n}y.", "answer": f"x{n}y"}
    for n, word in enumerate(["lamp", "pump", "seed", "tank"] * 25)
]


@pytest.fixture
def dumped(llama, tmp_path):
    def dump(rows=ROWS, **flags):
        """Return the report, the pairs, and each conversation's question, passages and reply."""
        report = adaptgrit.data(model=llama, train_data=rows, dump=tmp_path / "dump.jsonl", overwrite=True, **flags)
        examples = tiny.read_jsonl(tmp_path / "dump.jsonl")
        turns = [[turn["content"] for turn in row["messages"]] for row in examples if "messages" in row]
        chats = [(asked.rpartition("Question: ")[2], re.findall(r"\[\d\] (.*)", asked), said) for asked, said in turns]
        return report, [row for row in examples if "query" in row], chats

    return dump


@pytest.mark.parametrize("mode", ["auto", "generative"])
def test_a_reply_cites_its_passage_or_abstains_without_it(dumped, mode):
    _, pairs, chats = dumped(mode=mode, abstain_fraction=0.2)
    kinds = []
    for row, (question, passages, reply) in zip(ROWS, chats, strict=True):
        assert question == row["question"]
        assert all(row["question"].split()[-1][:-1] in passage for passage in passages)
        if row["context"] not in passages:
            assert (len(set(passages)), reply) == (3, NO_ANSWER)
            kinds.append(0)
        elif len(passages) > 1:
            kinds.append(number := passages.index(row["context"]) + 1)
            assert (len(set(passages)), reply) == (3, f"{row['answer']} [{number}]")
        else:
            assert reply == row["answer"]
    assert set(kinds) == {0, 1, 2, 3}
    assert 10 <= kinds.count(0) <= 30
    assert 60 <= len(kinds) <= 80
    assert [pair["pos"] for pair in pairs] == [[row["context"]] for row in ROWS if mode == "auto"]


@pytest.mark.parametrize(("num_own", "wanted", "fewest", "most"), [(25, 0, 0, 0), (25, 0.2, 0, 0), (10, 0.3, 15, 31)])
def test_own_unanswerable_rows_count_as_refusals_and_show_as_many_passages(num_own, wanted, fewest, most, dumped):
    own = [{"question": f"Who sold lamp {n}?", "context": f"Lamp {n} is red.", "answer": ""} for n in range(num_own)]
    chats = dumped(ROWS + own, abstain_fraction=wanted)[2]
    assert fewest <= sum(reply == NO_ANSWER for _, _, reply in chats[: len(ROWS)]) <= most
    for row, (_, passages, reply) in zip(own, chats[len(ROWS) :], strict=True):
        assert (len(set(passages)), row["context"] in passages, reply) == (3, True, NO_ANSWER)
    as_before = dumped(ROWS + own, abstain_fraction=wanted, count_unanswerable=False)[2]
    assert as_before == dumped(abstain_fraction=wanted)[2] + [
        (row["question"], [row["context"]], NO_ANSWER) for row in own
    ]


def test_an_unanswerable_row_is_not_shown_the_passage_that_answers_it(dumped):
    rows = [
        *ROWS,
        {"question": "Which river is in Paris?", "context": "The river of Paris is the Seine.", "answer": "Seine"},
    ]
    rows.append({"question": "Name the river of Paris.", "context": "Item7 of tank at x7y was sold.", "answer": ""})
    _, passages, reply = dumped(rows)[2][-1]
    assert (len(passages), reply) == (3, NO_ANSWER)
    assert "Seine" not in " ".join(passages)


def test_no_distractor_answers_the_question(dumped):
    rows = [
        {"question": "Who built the lamp?", "context": "Ada built the lamp.", "answer": "Ada"},
        {"question": "who built the  lamp?", "context": "Lovelace built the lamp.", "answer": "Lovelace"},
        {"question": "When was the lamp built?", "context": "In May the lamp was built by _ADA_.", "answer": "In May"},
        {"question": "Where is the lamp?", "context": "Ada built the lamp. It is here.", "answer": "here"},
        {"question": "What is the pump?", "context": "The pump is a toy.", "answer": "a toy"},
    ]
    assert dumped(rows, abstain_fraction=1, distractor_fraction=0)[2][0][1:] == (["The pump is a toy."], NO_ANSWER)


def test_no_held_out_passage_is_shown_in_training(dumped):
    _, pairs, chats = dumped(eval_fraction=0.5, distractor_fraction=0.8)
    assert 35 < len(pairs) == len(chats) < 65
    assert {text for _, passages, _ in chats for text in passages} <= {pair["pos"][0] for pair in pairs}


def test_distractors_never_push_the_reply_past_the_limit(dumped):
    rows = [row | {"context": row["context"] + " seed" * 60} for row in ROWS]
    report, _, chats = dumped(rows, generative_max_len=330, num_sources=8)
    assert len(chats) == len(ROWS)
    assert 1 < max(len(passages) for _, passages, _ in chats) < 8
    assert not any(source["truncated"] for source in report["sources"])


def test_both_fractions_at_zero_leave_rows_alone(dumped):
    chats = dumped(abstain_fraction=0, distractor_fraction=0)[2]
    assert chats == [(row["question"], [row["context"]], row["answer"]) for row in ROWS]


def test_fractions_above_one_are_refused(flags, refusal):
    assert "add up to more than 1" in refusal("train", **flags, abstain_fraction=0.6)


def test_mined_grounded_rows_still_train_their_answers(dumped, tmp_path):
    rows = [*ROWS[:9], {"question": "Where is the cat?", "context": "No pets.", "answer": "", "source": "a.md"}]
    rows[0] = rows[0] | {"negative": "A given one."}
    mined = adaptgrit.mine("bm25", rows, tmp_path / "mined.jsonl", num_negatives=2)
    _, pairs, chats = dumped(mined)
    assert chats == dumped(rows)[2]
    assert [len(pair["neg"]) for pair in pairs] == [3] + [2] * 8
    assert tiny.read_jsonl(mined)[-1] == rows[-1]


def test_a_run_trains_and_evaluates_on_them(flags):
    result = adaptgrit.train(**flags | {"train_data": ROWS[:20], "eval_fraction": 0.3})
    assert {"ndcg@10", "loss_gen"} <= result.after.keys()
    assert yaml.safe_load((result.output_dir / "config.yaml").read_text())["abstain_fraction"] == 0


def test_mining_keeps_a_tables_lists_and_leaves_out_what_is_ignored(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "question,contexts,answer,note\nHow long?,\"['For six hours.', 'Blue.']\",six hours,x\n"
    )
    mined = adaptgrit.mine("bm25", tmp_path / "rows.csv", tmp_path / "mined.jsonl", ignore_columns="note")
    expected = {"question": "How long?", "contexts": ["For six hours.", "Blue."], "answer": "six hours", "neg": []}
    assert tiny.read_jsonl(mined) == [expected]
