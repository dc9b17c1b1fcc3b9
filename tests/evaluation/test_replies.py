from decimal import Decimal

import pytest

import adaptgrit
from adaptgrit.evaluation.replies import final_number, plain_words
from tests.support import tiny


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,250\nQuestion 2", "1250"),
        ("She has $18.00.", "18"),
        ("It falls to -3.5 degrees", "-3.5"),
        ("pages 10-12", "12"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("#### 1. Add them\nThat is 72", "72"),
        ("none", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


def test_case_and_outer_marks_do_not_count():
    assert plain_words(' "Paris", France. ') == plain_words("paris france") != plain_words("paris")
    assert plain_words("-1.5") != plain_words("1.5") != plain_words("15")


def test_a_model_matches_the_answers_that_it_has_learned(flags, refusal, tmp_path):
    rows = [{"question": "why lamp", "answer": "green 7"}, {"question": "how the basil grows", "answer": "mint 12"}]
    options = {"train_data": rows, "mode": "generative", "max_steps": 150, "lora_r": 16}
    run = adaptgrit.train(**flags | options)
    rows += [{"question": "why lamp", "answer": "#### 7"}, {"question": "why lamp", "answer": "green 8"}]
    for match, share in (("exact", 0.5), ("number", 0.75)):
        assert adaptgrit.eval(run, rows, mode="generative", match=match, max_new_tokens=12)["exact_match"] == share
    chats = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chat_rows())
    assert "line 1: the reply holds no number" in refusal("eval", run.output_dir, eval_data=chats, match="number")
