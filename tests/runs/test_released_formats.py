"""Run folders that earlier releases wrote. Each stopped before its last checkpoint, and has relative paths."""

import json
import shutil
from pathlib import Path

import pytest

import adaptgrit
from tests.support.ranks import steps_of


@pytest.mark.parametrize("name", ["format-1"])
def test_it_merges_and_resumes_as_its_release_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / name, tmp_path / name))
    assert adaptgrit.merge("run", "before", dtype="fp32").verified
    run = adaptgrit.train(output_dir="run", resume=True).output_dir
    expected = json.loads(Path("losses.json").read_text())
    assert [line["loss"] for line in steps_of(run)] == pytest.approx(expected, rel=1e-4)
    assert adaptgrit.merge(run, "after", dtype="fp32").verified
