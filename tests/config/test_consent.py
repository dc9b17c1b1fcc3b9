"""A stored file cannot switch on anything that reaches outside the run. A flag, or a --config that is named, can."""

import json
import shutil
import sys
from unittest import mock

import pytest
import yaml

import adaptgrit
from adaptgrit.model.base.pretrained import open_base


def edit(path, **changes):
    read, write = (yaml.safe_load, yaml.safe_dump) if path.suffix == ".yaml" else (json.loads, json.dumps)
    path.write_text(write(read(path.read_text()) | changes))


@pytest.fixture
def armed(flags, tmp_path, monkeypatch):
    """A run whose stored settings consent to its base's code, and the file that this code creates."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("transformers.configuration_utils.PreTrainedConfig.register_for_auto_class", lambda *_: None)
    base, sign = shutil.copytree(flags["model"], tmp_path / tmp_path.name), tmp_path / "code ran"
    run = adaptgrit.train(**flags | {"model": base}, retention_weight=0).output_dir
    (base / "custom.py").write_text(f"open({str(sign)!r}, 'w').close()\nraise ValueError('the code ran')\n")
    edit(base / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit(run / "config.yaml", trust_remote_code=True)
    for manifest in run.rglob("adaptgrit.json"):
        edit(manifest, settings=json.loads(manifest.read_text())["settings"] | {"trust_remote_code": True})
    return run, sign


def test_a_resumed_run_cannot_consent_to_code(armed, refusal):
    run, sign = armed
    for command in ("train", "plan", "data"):
        assert "--trust_remote_code" in refusal(command, output_dir=run, resume=True, max_steps=3)
    assert not sign.exists()


def test_no_other_use_of_a_run_runs_its_code(armed, cli, flags, tmp_path):
    run, sign = armed
    cli("merge", run, output_dir=tmp_path / "merged")
    cli("generate", run, prompt="lamp", max_new_tokens=1)
    cli("train", init_from=run, train_data=flags["train_data"], output_dir=tmp_path / "next", max_steps=1)
    assert not sign.exists()


@pytest.mark.parametrize("way", ["flag", "config"])
def test_the_present_command_can_consent(way, armed, cli):
    run, sign = armed
    consent = {"trust_remote_code": True} if way == "flag" else {"config": run / "config.yaml"}
    cli("train", output_dir=run, resume=True, max_steps=3, **consent)
    assert sign.exists()


def test_a_resumed_run_cannot_consent_to_an_upload(cli, flags, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock())
    run = adaptgrit.train(**flags, retention_weight=0).output_dir
    edit(run / "config.yaml", report_to=["wandb"])
    status, _, errors = cli("train", output_dir=run, resume=True, max_steps=3)
    assert (status, wandb.init.call_count) == (0, 0)
    assert "--report_to wandb" in errors
    cli("train", output_dir=run, resume=True, max_steps=4, report_to="wandb")
    assert wandb.init.call_count == 1


def test_a_run_in_the_current_folder_cannot_send_the_output_elsewhere(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(run := adaptgrit.train(**flags, retention_weight=0).output_dir)
    edit(run / "config.yaml", output_dir=str(tmp_path / "elsewhere"))
    assert adaptgrit.train(resume=True, max_steps=3).output_dir.resolve() == run
    assert not (tmp_path / "elsewhere").exists()


def test_a_bases_config_cannot_ask_for_a_kernel_from_the_hub(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    edit(base / "config.json", attn_implementation="somebody/kernel")
    assert open_base(str(base)).config._attn_implementation is None


def test_a_stored_merge_and_save_does_not_write_through_a_link(trained, refusal, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "merged").symlink_to(served := (run / "merged").rename(tmp_path / "served"))
    assert "Pass --merge_and_save" in refusal("train", output_dir=run, resume=True, max_steps=3)
    assert json.loads((served / "adaptgrit_merge.json").read_text())["step"] == 2
    assert adaptgrit.train(output_dir=run, resume=True, max_steps=3, merge_and_save=True).merged.verified
