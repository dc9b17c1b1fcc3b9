"""Run folders that earlier releases wrote. Each stopped before its last checkpoint, and has relative paths."""

import json
import shutil
from pathlib import Path

import pytest

import adaptgrit
from adaptgrit.config.files import resolve_train_config
from adaptgrit.config.flags import flags_of
from adaptgrit.config.run_format import ADDED_SETTINGS
from adaptgrit.config.settings import TrainConfig
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.runs.checkpoint import read_checkpoint
from adaptgrit.runs.manifest import read_manifest
from tests.support.ranks import steps_of


# Release 6a20884 wrote format-1-sink, and earlier ones the other folders of format 1.
@pytest.mark.parametrize("name", ["format-1", "format-1-mixtral", "format-1-qwen3.5", "format-1-sink", "format-2"])
def test_it_merges_and_resumes_as_its_release_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / name, tmp_path / name))
    assert adaptgrit.merge("run", "before", dtype="fp32").verified
    run = adaptgrit.train(output_dir="run", resume=True).output_dir
    expected = json.loads(Path("losses.json").read_text())
    assert [line["loss"] for line in steps_of(run)] == pytest.approx(expected, rel=1e-4)
    assert adaptgrit.merge(run, "after", dtype="fp32").verified


def test_a_flag_that_an_old_run_lacks_has_a_stated_meaning(tmp_path, monkeypatch):
    """A new flag needs an entry, or old runs would take its default for new ones."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "format-1"))
    stored = json.loads(Path("run/adaptgrit.json").read_text())["settings"]
    assert ADDED_SETTINGS.keys() == flags_of(TrainConfig).keys() - stored.keys()
    assert read_manifest(Path("run")).settings.run.save_minutes == 0
    assert resolve_train_config(None, {"output_dir": "run", "resume": True}).run.save_minutes == 0


def test_an_old_state_json_is_read_whole():
    folder = Path(__file__).parent / "format-1/run/checkpoint-2"
    stored, state = json.loads((folder / "state.json").read_text()), read_checkpoint(folder).state
    assert state.plans == {"contrastive": MicrobatchPlan(115, "none", 230), "sft": MicrobatchPlan(133)}
    found = state.step, state.loss_scale, state.num_processes, state.initial_scores, state.is_timed
    assert found == (stored["step"], stored["loss_scale"], stored["num_processes"], stored["before"], False)
