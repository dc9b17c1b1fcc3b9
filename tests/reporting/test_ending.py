"""What `train` says as it starts, while it works in silence, and as it ends."""

import queue
import threading
from pathlib import Path

import pytest

from adaptgrit.reporting import display
from adaptgrit.reporting.results import format_training
from adaptgrit.training.findings import derive_findings
from adaptgrit.utils.progress import activity, track
from adaptgrit.utils.results import TrainResult


def test_the_internals_are_kept_for_verbose(flags, cli, tmp_path):
    calm = cli("train", **flags)[2]
    verbose = cli("train", "--verbose", **flags | {"output_dir": tmp_path / "other"})[2]
    for internal in ("Fast paths", "micro-batches of", "Used: "):
        assert internal in verbose
        assert internal not in calm
    assert "Training 2 steps" in calm


def test_a_long_silence_is_broken_by_what_is_going_on(monkeypatch):
    monkeypatch.setattr(display, "LONGEST_SILENCE", 0)
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LOOKS", 0.001)
    shown, has_spoken = display.Display(), threading.Event()
    monkeypatch.setattr(shown, "_print", lambda text: text.plain.startswith("Loading: 1 of 2") and has_spoken.set())
    with shown.showing(), shown.breaking_silence():
        assert [has_spoken.wait(60 * number) for number in track(range(2), "Loading")] == [False, True]


def test_a_silence_names_the_innermost_work_that_has_not_ended(monkeypatch):
    monkeypatch.setattr(display, "LONGEST_SILENCE", 0)
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LOOKS", 0.001)
    shown, said = display.Display(), queue.SimpleQueue()
    monkeypatch.setattr(shown, "_print", lambda text: said.put(text.plain.partition(" (")[0]))

    def now_said():
        # The line that was being composed may be of earlier work.
        return [said.get(timeout=60) for _ in range(said.qsize() + 2)][-1]

    with shown.showing(), shown.breaking_silence():
        with activity("Evaluating"):
            assert [now_said() for _ in track([1], "Embedding")] == ["Embedding: 0 of 1"]
            assert now_said() == "Evaluating"
        assert now_said() == "Setting up"


def stage(values=None, loss=None, chat_loss=1.0):
    task = {"metric": "accuracy", "sign": 1, "values": values, "num_cut": 0, "wrong": [], "confusions": []}
    return {"step": 5, "task": values and task, "loss": loss, "chat_loss": chat_loss}


@pytest.mark.parametrize(
    ("before", "after", "verdict", "next_step"),
    [
        (stage([0] * 20), stage([1, 0] * 10), "better", "merge"),
        (stage([1] * 20, loss=2), stage([1, 0] * 10, loss=1), "worse", "tune"),
        (stage([0, 1] * 10, loss=2), stage([1, 0] * 10, loss=1), "cannot tell", "tune"),
        (stage([0] * 20), stage([1] * 20, chat_loss=2), "chat suffered", "train"),
        (stage(loss=2), stage(loss=1), "lower loss", "merge"),
        (stage(loss=1), stage(loss=2), "worse", "tune"),
        (stage(loss=1), stage(loss=1.002), "cannot tell", "tune"),
        (stage(), stage(), "not measured", "merge"),
    ],
)
def test_the_next_step_suits_the_verdict(before, after, verdict, next_step):
    scores = {0: {"loss_gen": before["loss"]}, 5: {"loss_gen": after["loss"]}}
    findings = derive_findings({"before": before, "after": after}, 5, scores)
    assert findings["verdict"] == verdict
    result = TrainResult(output_dir=Path("run"), num_steps=5, before={}, after={}, findings=findings)
    assert f"\nNext: adaptgrit {next_step} " in format_training(result)
    assert ("NEW_FOLDER --retention_weight 1\n" in format_training(result)) == (verdict == "chat suffered")


def test_the_notes_say_what_was_there_before_training():
    before, after = stage([0] * 20), stage([1] * 20)
    before["task"]["confusions"] = [("lamp", None, 17), ("lamp", "tank", 3)]
    for kl, is_blamed in ((0.25, True), (0.03, False)):
        before["chat"] = after["chat"] = {"kl_from_base": kl, "run": {"is_quantised": True}}
        notes = " ".join(derive_findings({"before": before, "after": after}, 5, {})["notes"])
        assert "Before training, 17 replies were no label" in notes
        assert ("merge --base original" in notes) == is_blamed


def test_the_suggested_merge_spares_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("merged").mkdir()
    result = TrainResult(output_dir=Path("run2"), num_steps=5, before={}, after={})
    assert "adaptgrit merge run2 --output_dir run2-merged" in format_training(result)
