"""The GPU suite's own logic, at toy size on the CPU."""

import json

import pytest

from benchmarks import gpu_check
from benchmarks.gpu.scale import TOY, Scale
from benchmarks.speed import ours, peers


@pytest.fixture(scope="module")
def scale(tmp_path_factory):
    return Scale(tmp_path_factory.mktemp("models"), **TOY)


@pytest.mark.parametrize("part", gpu_check.PARTS)
def test_each_part_passes_and_writes_its_figures(part, scale, tmp_path, monkeypatch):
    for side in (ours, peers):
        monkeypatch.setattr(side, "matmul_rate", lambda _: 1e9)
    passed = gpu_check.run_part(part, scale, tmp_path)
    rows = json.loads((tmp_path / f"{part}.json").read_text())["rows"]
    assert passed, rows[-1].get("error", rows)
    assert rows


def test_parity_notices_a_path_that_goes_wrong_after_its_probe(scale, tmp_path, monkeypatch):
    from adaptgrit.model import fusion

    real = fusion.rms_norm
    monkeypatch.setattr(fusion, "rms_norm", lambda x, *rest: real(x, *rest) * (1.2 if x.shape[:-1].numel() > 80 else 1))
    assert not gpu_check.run_part("parity", scale, tmp_path)
    errors = json.loads((tmp_path / "parity.json").read_text())["rows"][-1]["errors"]
    assert errors["fused RMSNorm"] > 5 * errors["fused RoPE"]


def test_without_a_gpu_it_skips(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpu_check"])
    gpu_check.main()
    assert "Skipped" in capsys.readouterr().out
