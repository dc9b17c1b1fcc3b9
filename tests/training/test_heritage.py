"""A run that continues or repeats another."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from sentence_transformers import SentenceTransformer

import adaptgrit
from tests.dataset.tokenization.test_templates import save_base, twin_rows
from tests.support import tiny

SETTINGS = {"temperature": 0.1, "matryoshka_dims": [8], "query_max_len": 20, "passage_max_len": 24}
SETTINGS |= {"generative_max_len": 200, "pooling_method": "weightedmean"}


@pytest.fixture(scope="module")
def parent(llama, tmp_path_factory):
    """A unified run whose query instruction comes from its rows."""
    folder = tmp_path_factory.mktemp("parent")
    pairs = [row | {"query": ["why a leaf", row["query"]]} for row in tiny.pair_rows()]
    files = [tiny.write_jsonl(folder / "p.jsonl", pairs), tiny.write_jsonl(folder / "c.jsonl", tiny.chat_rows())]
    options = {"lora_r": 4, "learning_rate": 0.01, "warmup_ratio": 0, "max_steps": 2}
    return adaptgrit.train(model=llama, train_data=files, output_dir=folder / "run", **options, **SETTINGS).output_dir


@pytest.mark.slow
def test_chats_alone_keep_the_retriever_over_two_generations(parent, tmp_path, capsys):
    run = parent
    for name in ("child", "grandchild"):
        run = adaptgrit.train(init_from=run, train_data=tiny.chat_rows(seed=1), output_dir=tmp_path / name, max_steps=1)
        assert "learned to retrieve, and this run has no retrieval pairs" in capsys.readouterr().err
    assert yaml.safe_load((run.output_dir / "config.yaml").read_text()).items() >= SETTINGS.items()
    merged = adaptgrit.merge(run, tmp_path / "merged")
    assert merged.verified
    assert merged.deviation.keys() == {"logits", "embeddings"}
    stock, texts = SentenceTransformer(str(merged.output_dir)), ["the root needs water", "lamp " * 40]
    assert stock.prompts["query"] == "why a leaf\n"
    np.testing.assert_allclose(stock.encode_query(texts), adaptgrit.load(run).encode_query(texts), atol=1e-5)
    card = (merged.output_dir / "README.md").read_text()
    assert "retrieve and to answer" in card
    assert "| Continues | child/checkpoint-1 (" in card
    assert str(tmp_path) not in card
    assert str(tmp_path / "child" / "checkpoint-1") in (run.output_dir / "report.html").read_text()


@pytest.mark.slow
def test_a_runs_own_adapter_folder_keeps_the_retriever_too(parent, tmp_path):
    run = adaptgrit.train(init_from=parent / "adapter", train_data=tiny.chat_rows(), output_dir=tmp_path / "run")
    stock = SentenceTransformer(str(adaptgrit.merge(run, tmp_path / "merged").output_dir))
    assert (stock.prompts["query"], stock[1].pooling_mode) == ("why a leaf\n", "weightedmean")


@pytest.mark.slow
def test_an_adapted_head_stays_as_it_is_under_pairs_alone(flags, tmp_path):
    first = adaptgrit.train(**flags, target_modules=["q_proj", "lm_head"])
    second = adaptgrit.train(init_from=first, train_data=tiny.pair_rows(), output_dir=tmp_path / "b", max_steps=2)
    assert adaptgrit.merge(second, tmp_path / "merged").verified


@pytest.mark.parametrize("names_template", [False, True])
def test_pairs_alone_keep_a_repaired_end_of_turn(names_template, tmp_path, capsys):
    base = save_base(tmp_path / "base", twin_rows, eos_token="<|im_end|>")
    flags = {"max_steps": 1, "chat_template": base / "chat_template.jinja" if names_template else None}
    first = adaptgrit.train(model=base, train_data=tiny.chat_rows(), output_dir=tmp_path / "first", **flags)
    second = adaptgrit.train(init_from=first, train_data=tiny.pair_rows(), output_dir=tmp_path / "second", **flags)
    assert "learned to answer, and this run has no conversations" in capsys.readouterr().err
    shutil.copytree(first, tmp_path / "kept")
    shutil.rmtree(first)
    adaptgrit.train(output_dir=second, train_data=tiny.pair_rows(), resume=True, max_steps=2)
    folders = [adaptgrit.merge(run, f"{Path(run)}-merged").output_dir for run in (tmp_path / "kept", second)]
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer_config.json"):
        assert (folders[0] / name).read_text() == (folders[1] / name).read_text()


def test_it_prints_what_differs_from_its_parent(parent, tmp_path, cli):
    rows = tiny.write_jsonl(tmp_path / "new.jsonl", tiny.pair_rows(seed=3))
    data = [rows, parent.parent / "c.jsonl"]
    errors = cli("train", init_from=parent, train_data=data, output_dir=tmp_path / "b", max_steps=2, temperature=0.2)[2]
    [line] = [line for line in errors.splitlines() if line.startswith("Differences")]
    assert all(part in line for part in ("--temperature 0.2 (was 0.1)", "new.jsonl is new", "p.jsonl is left out"))
    assert not any(part in line for part in ("c.jsonl", "max_len", "matryoshka"))


@pytest.mark.slow
def test_a_repeat_names_what_has_changed(parent, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = shutil.copytree(parent, tmp_path / "parent")
    # The saved config names this file by its absolute path.
    rows = tiny.write_jsonl(Path("rows.jsonl"), tiny.pair_rows(seed=3))
    run = adaptgrit.train(init_from=start, train_data=rows, output_dir=tmp_path / "run", max_steps=1).output_dir
    assert "nothing that it recorded has changed" in cli("train", config=run / "config.yaml", output_dir=run / "a")[2]

    adaptgrit.train(output_dir=start, resume=True, max_steps=3)
    tiny.write_jsonl(rows, tiny.pair_rows(seed=4))
    manifest = json.loads((run / "adaptgrit.json").read_text())
    manifest["lineage"]["versions"]["peft"] = "0.1"
    (run / "adaptgrit.json").write_text(json.dumps(manifest))
    errors = cli("train", config=run / "config.yaml", output_dir=run / "b")[2]
    [line] = [line for line in errors.splitlines() if line.startswith("warning: This run may not repeat")]
    assert all(part in line for part in ("its parent has changed", "rows.jsonl has changed", "(was 0.1)"))


def test_a_callback_gets_each_step_and_quiet_prints_json_alone(flags, cli, tmp_path):
    lines = []
    run = adaptgrit.train(**flags, callback=lines.append)
    assert lines == tiny.read_jsonl(run.output_dir / "metrics.jsonl")
    flags |= {"output_dir": tmp_path / "other", "eval_data": flags["train_data"][0], "merge_and_save": True}
    status, output, errors = cli("train", "--json", "--quiet", **flags)
    assert (status, json.loads(output)["after"].keys()) == (0, {"ndcg@10", "recall@10", "mrr@10"})
    assert errors
    assert all(line.startswith("warning: ") for line in errors.splitlines())
