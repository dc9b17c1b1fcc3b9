"""Whole runs, and the folders that they leave."""

import errno
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import adaptgrit
from adaptgrit.runs import checkpoint
from adaptgrit.system.cpu import CpuBackend
from adaptgrit.training.step import TrainModule
from tests.support import tiny
from tests.support.reference import PlainModel, load_stock, start_run


def metrics_of(folder):
    lines = tiny.read_jsonl(folder / "metrics.jsonl")
    return [
        {key: value for key, value in line.items() if key not in ("seconds", "data_seconds", "peak_memory_bytes")}
        for line in lines
    ]


def weights_of(folder):
    return (folder / "adapter" / "adapter_model.safetensors").read_bytes()


def test_the_run_folder(flags):
    folder = adaptgrit.train(
        **flags | {"max_steps": 5}, save_steps=2, save_total_limit=2, loss_gen_factor=0.5
    ).output_dir
    names = {"adaptgrit.json", "config.yaml", "metrics.jsonl", "adapter", "checkpoint-4", "checkpoint-5", "report.html"}
    assert {path.name for path in folder.iterdir()} == names | {"samples.json"}
    assert json.loads((folder / "adaptgrit.json").read_text())["format_version"] == 2
    lines = tiny.read_jsonl(folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    keys = "step loss loss_emb loss_gen loss_retention grad_norm grad_ratio learning_rate tokens seconds data_seconds"
    for line in lines:
        assert " ".join(line) == f"{keys} flops mfu peak_memory_bytes"
        assert line.pop("loss_retention") >= 0
        assert (line.pop("grad_ratio"), line.pop("mfu"), min(line.values()) > 0) == (None, None, True)
    assert lines[0]["loss"] == pytest.approx(lines[0]["loss_emb"] + 0.5 * lines[0]["loss_gen"])


@pytest.mark.parametrize("factor", [1, "auto"])
def test_a_run_follows_a_plain_peft_loop(factor, flags, tmp_path):
    flags |= {"max_steps": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "weight_decay": 0.1}
    flags["retention_weight"] = 0
    plain = PlainModel(
        load_stock(flags["model"]), flags["model"], start_run(**flags | {"output_dir": tmp_path / "start"})
    )
    optimizer = torch.optim.AdamW(plain.parameters, lr=1e-3, weight_decay=0.1)
    for line in metrics_of(adaptgrit.train(**flags, micro_batch_tokens=50, loss_gen_factor=factor).output_dir):
        emb, gen = plain.gradients(plain.loss_emb(tiny.pair_rows())), plain.gradients(plain.loss_gen(tiny.chat_rows()))
        loss_emb, loss_gen = plain.loss_emb(tiny.pair_rows()), plain.loss_gen(tiny.chat_rows())
        expected = [(loss_emb + loss_gen).item(), (emb + gen).norm().item()]
        assert [line["loss"], line["grad_norm"]] == pytest.approx(expected, rel=1e-4)
        ratio = (emb.norm() / gen.norm()).item()
        assert ratio > 2
        assert line["grad_ratio"] == (pytest.approx(ratio, rel=1e-4) if factor == "auto" else None)
        (loss_emb + (ratio if factor == "auto" else factor) * loss_gen).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def test_both_skills_are_learned_and_scoring_changes_nothing(cli, flags, tmp_path):
    flags |= {"max_steps": 12, "temperature": 0.2, "init": "pissa", "bits": 4, "lora_dropout": 0.1}
    result = adaptgrit.train(**flags, eval_data=flags["train_data"], eval_steps=5)
    assert result.before["ndcg@10"] < 0.9 < result.after["ndcg@10"]
    assert result.after["loss_gen"] < result.before["loss_gen"] - 0.3
    assert [line["step"] for line in metrics_of(result.output_dir) if "eval_loss_gen" in line] == [0, 5, 10, 12]
    assert weights_of(adaptgrit.train(**flags | {"output_dir": tmp_path / "unscored"}).output_dir) == weights_of(
        result.output_dir
    )


def test_scores_before_training_are_the_bases(flags, tmp_path):
    from sklearn.metrics import ndcg_score

    rows = tiny.pair_rows(9, seed=5)
    rows[1]["query"] = rows[0]["query"]
    plain = PlainModel(
        load_stock(flags["model"]), flags["model"], start_run(**flags | {"output_dir": tmp_path / "start"})
    )
    before = adaptgrit.train(
        **flags, init="pissa", eval_data=[rows, tiny.chat_rows(seed=5)], micro_batch_tokens=50
    ).before

    queries = list(dict.fromkeys(row["query"] for row in rows))
    passages = [text for row in rows for text in row["pos"] + row["neg"]]
    scores = torch.tensor([[(plain.embed(query) @ plain.embed(text)).item() for text in passages] for query in queries])
    relevant = torch.tensor(
        [[any(r["query"] == q and r["pos"] == [text] for r in rows) for text in passages] for q in queries]
    )
    hits = relevant.gather(1, scores.topk(10).indices)
    assert before == pytest.approx(
        {
            "ndcg@10": ndcg_score(relevant, scores, k=10),
            "recall@10": (hits.sum(1) / relevant.sum(1)).mean().item(),
            "mrr@10": (hits / torch.arange(1, 11)).amax(1).mean().item(),
            "loss_gen": plain.loss_gen(tiny.chat_rows(seed=5)).item(),
        },
        rel=1e-5,
    )


def test_the_saved_config_repeats_the_run_from_any_folder(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(flags["train_data"][0].parent)
    first = adaptgrit.train(**flags | {"train_data": "*.jsonl"}, init="pissa", bits=4, query_instruction="1.50", seed=7)
    monkeypatch.chdir(tmp_path)
    second = adaptgrit.train(config=first.output_dir / "config.yaml", output_dir="again")
    assert weights_of(second.output_dir) == weights_of(first.output_dir)
    other = adaptgrit.train(config=first.output_dir / "config.yaml", output_dir="other", seed=8)
    assert weights_of(other.output_dir) != weights_of(first.output_dir)


@pytest.mark.parametrize("optim", ["adamw_torch", "paged_adamw_8bit"])
def test_a_checkpoint_resumes_bit_for_bit(optim, flags, tmp_path):
    flags |= {
        "max_steps": 5,
        "batch_size": 4,
        "init": "pissa",
        "bits": 4,
        "lora_dropout": 0.2,
        "micro_batch_tokens": 50,
    }
    whole = adaptgrit.train(**flags, optim=optim, save_steps=3, eval_data=flags["train_data"])
    stopped = shutil.copytree(whole.output_dir, tmp_path / "stopped")
    for name in ("checkpoint-5", "adapter"):
        shutil.rmtree(stopped / name)
    resumed = adaptgrit.train(output_dir=stopped, resume=True)
    assert weights_of(stopped) == weights_of(whole.output_dir)
    assert metrics_of(stopped) == metrics_of(whole.output_dir)
    assert (resumed.before, resumed.after) == (whole.before, whole.after)


def test_resume_refuses_another_experiment_by_name(refusal, flags):
    adaptgrit.train(**flags, resume=True)
    assert "--learning_rate was 0.01 and is 0.02" in refusal("train", **flags | {"learning_rate": 0.02}, resume=True)
    assert "--train_data" in refusal("train", **flags | {"train_data": flags["train_data"][::-1]}, resume=True)
    assert "already at step 2" in refusal("train", **flags | {"max_steps": 1}, resume=True)
    adaptgrit.train(**flags | {"max_steps": 3}, resume=True)
    assert [line["step"] for line in metrics_of(flags["output_dir"])] == [1, 2, 3]


def test_gradients_that_stay_not_finite_stop_the_run_and_spoil_nothing(cli, flags, monkeypatch):
    real = TrainModule.compute_gradients

    def spoiled(run, plan):
        losses = real(run, plan)
        run.optimizer.gradients[0] += math.nan if plan.step not in (1, 3) else 0
        return losses

    monkeypatch.setattr(TrainModule, "compute_gradients", spoiled)
    status, _, errors = cli("train", **flags | {"max_steps": 20}, save_steps=1)
    assert status == 1
    assert "step 2 is not finite, so its update is skipped" in errors
    assert [line["grad_norm"] is None for line in metrics_of(flags["output_dir"])] == [False, True, False] + [True] * 5
    newest = checkpoint.list_checkpoints(flags["output_dir"])[-1]
    assert newest.name == "checkpoint-3"
    assert all(tensor.isfinite().all() for tensor in load_file(newest / "factors.safetensors").values())


def test_a_full_disk_leaves_earlier_checkpoints_whole(cli, flags, tmp_path, monkeypatch):
    real = checkpoint.save_file

    def save_until_full(tensors, path):
        if "checkpoint-2" in str(path) and path.name == "optimizer.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(tensors, path)

    monkeypatch.setattr(checkpoint, "save_file", save_until_full)
    status, _, errors = cli("train", **flags, save_steps=1, save_total_limit=1)
    assert status == 1
    assert "No space left" in errors
    assert [path.name for path in flags["output_dir"].glob("*checkpoint*")] == ["checkpoint-1"]
    assert adaptgrit.merge(flags["output_dir"], tmp_path / "merged").verified


def test_each_step_logs_its_flops_its_mfu_and_its_wait_for_data(cli, flags, monkeypatch):
    """torch's own counter, on the stock modules, is the reference."""
    monkeypatch.setattr(CpuBackend, "peak_flops", lambda *_: 1e9)
    errors = cli("train", **flags, retention_weight=0)[2]
    line = tiny.read_jsonl(flags["output_dir"] / "metrics.jsonl")[0]
    assert line["mfu"] == pytest.approx(line["flops"] / line["seconds"] / 1e9)
    assert 0 < line["data_seconds"] < line["seconds"]
    assert f"MFU {line['mfu']:.0%}" in errors
    run, unsupervised = start_run(**flags | {"output_dir": flags["output_dir"].parent / "again"}), 0
    run.model.unfuse()
    run.model.uses_chunked_loss = False
    for conversation in (batch := run.schedule.batch(1)).batches["sft"].sequences:
        unsupervised += int((~conversation.mask).sum())
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run.module.compute_gradients(batch)
    # The stock model also computes the logits of the tokens that are not supervised.
    needless = 4 * unsupervised * run.model.config.hidden_size * run.model.config.vocab_size
    assert line["flops"] == pytest.approx(counter.get_total_flops() - needless, rel=0.1)
