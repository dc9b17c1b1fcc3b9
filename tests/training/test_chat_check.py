"""The check of general chat: its figures against stock models, and its verdict."""

import pytest
import torch

import adaptgrit
from adaptgrit.dataset import builtin
from adaptgrit.runs.folder import read_samples
from adaptgrit.training import chat_check
from adaptgrit.training.findings import judge_chat
from tests.objectives.test_retention import plain_retention
from tests.support.reference import PlainObjective, cases, load_stock, start_run

SOUND = {"loss": 2.0, "kl_from_start": 0.0, "kl_from_base": 0.1, "num_replies": 6, "num_ending": 5, "num_looping": 0}


pytestmark = pytest.mark.usefixtures("all_check_chats")


@pytest.mark.parametrize("family", cases(["llama", "mixtral", "qwen3.5"], keep=["llama"]))
def test_the_divergences_are_those_from_the_stock_base_and_from_the_start(family, flags, model_of, tmp_path):
    flags |= {"model": model_of(family), "bits": 4, "init": "pissa", "mode": "generative", "merge_and_save": True}
    start = adaptgrit.train(**flags | {"learning_rate": 0, "max_steps": 1, "output_dir": tmp_path / "start"})
    run = adaptgrit.train(**flags)
    chats = start_run(**flags | {"output_dir": tmp_path / "chats"}).trainer.validator.chat_check.check_chats
    base, before, after = map(load_stock, (flags["model"], start.merged.output_dir, run.merged.output_dir))

    def divergence(expected, found):
        return pytest.approx(plain_retention(PlainObjective(found, flags["model"]), expected, chats).item(), rel=0.01)

    found = run.findings["chat"]
    assert found["before"]["kl_from_base"] == divergence(base, before)
    assert found["after"]["kl_from_base"] == divergence(base, after)
    assert found["after"]["kl_from_start"] == divergence(before, after)
    assert found["before"]["kl_from_start"] < 1e-6


def test_its_replies_are_stock_transformers_and_the_report_shows_them(flags, llama, monkeypatch):
    monkeypatch.setattr(chat_check, "MAX_REPLY_TOKENS", 8)
    run = adaptgrit.train(**flags, merge_and_save=True)
    prompt, page = builtin._read("check_chats")[0]["messages"][:1], (run.output_dir / "report.html").read_text()
    for stage, folder in (("before", llama), ("after", run.merged.output_dir)):
        plain, (first, *_) = (
            PlainObjective(load_stock(folder), llama),
            read_samples(run.output_dir)[stage]["chat"]["replies"],
        )
        ids = torch.tensor([plain.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]])
        reply = plain.lm.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert first["answer"] == plain.tokenizer.decode(reply, skip_special_tokens=True).strip()
        assert first["ends"] == (len(reply) < 8)
    assert "General chat, before and after" in page
    assert "KL from the starting model" in page


def test_a_loop_is_told_from_a_list():
    assert chat_check.loops([7, 8, 9, *[1, 2, 3, 4, 5] * 8])
    assert not chat_check.loops([token for number in range(10, 20) for token in (number, 1, 2, 3)])
    assert not chat_check.loops([1, 1])


@pytest.mark.parametrize(
    ("before", "after", "run", "remedy"),
    [
        ({}, {"loss": 2.05, "kl_from_start": 0.1, "num_ending": 4}, {}, None),
        ({}, {"loss": 1.5, "kl_from_start": 0.8}, {"retention_weight": 0}, "pass --retention_weight 1"),
        ({}, {"loss": 2.4}, {"retention_weight": 1}, "pass --retention_weight 2"),
        ({}, {"num_looping": 1}, {}, "--learning_rate"),
        ({}, {"num_ending": 2}, {}, "--learning_rate"),
        ({"kl_from_base": 0.9}, {"kl_from_base": 1.0}, {"is_quantised": True}, "--bits 16"),
        ({"kl_from_base": 0.9}, {"kl_from_base": 1.0}, {"has_sink": True}, "--attention_sink off"),
        ({"num_looping": 6}, {"num_looping": 6}, {"is_quantised": True}, "--bits 16"),
        ({"num_looping": 4}, {"loss": 1.1, "kl_from_start": 0.8, "kl_from_base": 0.9}, {"base_chats": False}, None),
    ],
)
def test_a_bad_verdict_names_the_flag_that_helps(before, after, run, remedy):
    notes = judge_chat({"before": SOUND | before, "after": SOUND | after}, run)
    assert notes[0].startswith(f"General chat ability has {'suffered' if remedy else 'survived'}")
    assert (remedy in notes[-1]) if remedy else "--" not in " ".join(notes)
