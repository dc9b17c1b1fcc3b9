"""Nothing that a run depends on is replaced, and nothing private is left where others can read it."""

import os
import shutil
import stat

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import adaptgrit
from adaptgrit import InputError
from adaptgrit.config.files import resolve_train_config
from adaptgrit.config.flags import flatten
from adaptgrit.inference.engine import Engine
from adaptgrit.utils.files import remove_folder
from tests.support import tiny


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTGRIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def content_of(cache):
    return b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())


def test_a_checkpoint_that_is_being_copied_stays_whole_when_it_is_pruned(tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1" / "weights").write_bytes(b"1234")
    with (tmp_path / "checkpoint-1" / "weights").open("rb") as copying:
        remove_folder(tmp_path / "checkpoint-1")
        assert copying.read() == b"1234"


def test_a_merge_stays_while_it_is_the_base_of_a_run(flags, refusal, tmp_path):
    first = adaptgrit.train(**flags | {"max_steps": 1}, merge_and_save=True).output_dir
    second = adaptgrit.train(**flags | {"model": first / "merged", "output_dir": tmp_path / "b", "max_steps": 1})
    assert f"base model of the run {second.output_dir}" in refusal("train", output_dir=first, resume=True, max_steps=2)
    second.output_dir.rename(tmp_path / "moved")
    assert "base model of the run" in refusal("merge", first, "--overwrite", output_dir=first / "merged")
    shutil.rmtree(first / "merged")
    assert adaptgrit.train(output_dir=first, resume=True, max_steps=2).merged.verified


def test_only_beside_its_run_does_a_merge_know_what_it_was_trained_on(trained, data_files, tmp_path, cli):
    copy = shutil.copytree(trained / "merged", tmp_path / "copy")
    said = [cli("eval", model, eval_data=data_files[0])[2] for model in (trained / "merged", copy)]
    assert ["no record" in each for each in said] == [False, True]


def test_the_cache_is_private_and_forgets_a_deleted_file(cache, llama, data_files, tmp_path):
    (tmp_path / "docs").mkdir()
    (secret := tmp_path / "docs" / "pay.md").write_text("# Pay\nThe code is zq4417.")
    rows = shutil.copy(data_files[0], tmp_path / "rows.jsonl")
    for text in ("It was kx9021.", ""):
        (secret.parent / "emptied.md").write_text(text)
        adaptgrit.ask(llama, secret.parent, "why", max_new_tokens=1)
    assert b"kx9021" not in content_of(cache)
    adaptgrit.data(model=llama, train_data=rows, retention_weight=0)
    assert b"zq4417" in content_of(cache)
    assert not [path for path in cache.rglob("*") if path.stat().st_mode & 0o077]
    secret.unlink()
    rows.unlink()
    adaptgrit.plan(model=llama)
    assert b"zq4417" not in content_of(cache)
    assert not list(cache.glob("tokens/*"))


def test_the_cache_does_not_grow_as_a_document_is_edited(cache, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "embed_all", lambda _, texts, __: torch.ones(len([*texts]), 32))
    (tmp_path / "docs").mkdir()
    sizes = []
    for edit in range(4):
        (tmp_path / "docs" / "a.md").write_text("".join(f"# Part {n}\n{edit} {'word ' * 50}\n" for n in range(200)))
        adaptgrit.ask(llama, tmp_path / "docs", "why", max_new_tokens=1)
        sizes.append(len(content_of(cache)))
    assert sizes[-1] < 1.1 * sizes[1]


def test_the_cache_drops_its_oldest_entries_and_nothing_else(cache, llama, monkeypatch):
    for seed in range(2):
        adaptgrit.data(model=llama, train_data=tiny.pair_rows(seed=seed), retention_weight=0)
    (cache / "tokens" / "mine.txt").write_text("mine")
    old, new = sorted(cache.glob("tokens/*/sources.json"))
    os.utime(old, (0, new.stat().st_mtime - 200))
    os.utime(new, (0, new.stat().st_mtime - 100))
    size = sum(path.stat().st_size for path in (new.parent, *new.parent.iterdir()))
    monkeypatch.setattr("adaptgrit.dataset.cache.MAX_BYTES", size)
    adaptgrit.plan(model=llama)
    assert set(cache.glob("tokens/*")) == {new.parent, cache / "tokens" / "mine.txt"}


def test_an_output_that_is_replaced_keeps_its_permissions(llama, trained, tmp_path):
    def write():
        adaptgrit.embed(llama, ["a text"], tmp_path / "v.npy")
        adaptgrit.merge(trained, tmp_path / "merged", overwrite=True)

    write()
    modes = {tmp_path / "v.npy": 0o600, tmp_path / "merged": 0o700}
    for path, mode in modes.items():
        path.chmod(mode)
    write()
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes


def test_a_continued_run_reads_and_splits_its_rows_as_its_parent_did(flags, data_files):
    chosen = {"data_encoding": "cp1251", "eval_fraction": 0.3, "abstain_fraction": 0.1, "num_sources": 2}
    parent = adaptgrit.train(**flags | {"max_steps": 1}, **chosen).output_dir
    child = {"init_from": parent, "output_dir": "unused"}
    assert flatten(resolve_train_config(None, child)).items() >= chosen.items()
    assert resolve_train_config(None, child | {"eval_data": data_files}).data.eval_fraction == 0


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_a_peft_adapter_with_changed_frozen_weights_is_refused(target, llama, flags, refusal, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), LoraConfig(r=4, target_modules=[target]))
    next(module for name, module in model.named_modules() if name.endswith(target)).base_layer.weight.data[5] += 1
    model.save_pretrained(tmp_path / "peft", save_embedding_layers=True)
    assert f"other weights for {target}.weight" in refusal("train", **flags, init_from=tmp_path / "peft")


def test_an_argument_is_honoured_or_refused(llama, flags):
    model = adaptgrit.load(llama)
    with pytest.raises(InputError, match="model cannot be a loaded model"):
        adaptgrit.train(**flags | {"model": model})
    with pytest.raises(InputError, match="normalize_embeddings"):
        model.encode("a", normalize_embeddings=False)
    assert model.similarity(torch.tensor([3.0, 4]), torch.tensor([2.0, 0])).item() == pytest.approx(0.6)
