"""The rule of every command: replace only what adaptgrit wrote, and otherwise refuse before any work, by name."""

import errno
import os
import shutil
import signal
import threading

import numpy as np
import pytest

import adaptgrit
from adaptgrit.export import merge as merging
from adaptgrit.inference.engine import Engine
from adaptgrit.training.step import TrainModule
from adaptgrit.utils import files
from tests.support import tiny
from tests.support.ranks import in_ranks, steps_of

MINE = '{"mine": "an afternoon of work"}\n'


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def without_records(run):
    """Remove the records of the exports' files."""
    for record in run.rglob(".adaptgrit_files.json"):
        record.unlink()
    return run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize("name", ["samples.json", "report.html", "wandb_id", "metrics.jsonl"])
def test_a_new_run_takes_no_name_that_is_in_use(name, refusal, flags):
    flags["output_dir"].mkdir()
    (flags["output_dir"] / name).write_text(MINE)
    assert name in refusal("train", **flags, eval_data=flags["train_data"])
    assert contents(flags["output_dir"]) == {flags["output_dir"] / name: MINE.encode()}


@pytest.mark.parametrize("lacks_records", [False, True])
@pytest.mark.parametrize("name", ["samples.json", "report.html", "adapter/README.md", "merged/NOTICE"])
def test_a_resume_is_refused_before_it_trains(name, lacks_records, refusal, run):
    (without_records(run) if lacks_records else run).joinpath(name).write_text(MINE)
    before = contents(run)
    assert name in refusal("train", output_dir=run, resume=True, max_steps=3)
    assert contents(run) == before


def test_without_a_record_the_standard_files_are_ours(run):
    result = adaptgrit.train(output_dir=without_records(run), resume=True, max_steps=3)
    assert '"step": 3' in (result.merged.output_dir / "adaptgrit_merge.json").read_text()


@pytest.mark.parametrize("name", ["NOTICE", "README.md", "1_Pooling/notes.txt", "onnx/model.safetensors"])
def test_merge_replaces_no_added_or_edited_file(name, refusal, run):
    (path := run / "merged" / name).parent.mkdir(exist_ok=True)
    path.write_text(MINE)
    before = contents(run)
    assert name in refusal("merge", run, output_dir=run / "merged", overwrite=True)
    assert contents(run) == before


def test_files_that_come_while_a_run_trains_stay(cli, flags, monkeypatch):
    names, real = ["checkpoint-1/notes.txt", "report.html", "adapter/README.md"], TrainModule.compute_gradients

    def compute_gradients(run, plan):
        for name in names if plan.step == 2 else []:
            (flags["output_dir"] / name).write_text(MINE)
        return real(run, plan)

    monkeypatch.setattr(TrainModule, "compute_gradients", compute_gradients)
    status, _, errors = cli("train", **flags | {"max_steps": 3}, save_steps=1, save_total_limit=1)
    assert [(flags["output_dir"] / name).read_text() for name in names] == [MINE] * 3
    assert sorted(path.name for path in flags["output_dir"].glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]
    assert (status, len(steps_of(flags["output_dir"]))) == (1, 3)
    assert all(name in errors for name in names)


@pytest.mark.parametrize("command", ["embed", "mine", "data"])
def test_an_output_file_replaces_only_an_unchanged_earlier_one(command, cli, refusal, llama, data_files, tmp_path):
    target = tmp_path / ("out.npy" if command == "embed" else "out.jsonl")
    (texts := tmp_path / "texts.txt").write_text("lamp\nwater\n")
    words = {
        "embed": ["embed", llama, "--input", texts, "--output", target],
        "mine": ["mine", llama, "--train_data", data_files[0], "--output", target, "--overwrite"],
        "data": ["data", "--model", llama, "--train_data", data_files[0], "--dump", target, "--overwrite"],
    }[command]

    def write_own():
        np.save(target, np.arange(3)) if command == "embed" else target.write_text(MINE)
        return target.read_bytes()

    own = write_own()
    assert f"{target} already exists and is not as adaptgrit wrote it" in refusal(*words)
    assert target.read_bytes() == own
    target.unlink()
    assert [cli(*words)[0], cli(*words)[0]] == [0, 0]
    own = write_own()
    assert str(target) in refusal(*words)
    assert target.read_bytes() == own


def test_mine_never_replaces_its_own_input(refusal, llama, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pair_rows())
    assert str(rows) in refusal("mine", llama, train_data=rows, output=rows, overwrite=True)
    assert tiny.read_jsonl(rows) == tiny.pair_rows()


def test_a_second_merge_into_one_folder_is_refused_and_harms_nothing(trained, tmp_path, monkeypatch):
    real, outcomes = merging.write_model_files, []

    def merge_again():
        try:
            outcomes.append(adaptgrit.merge(trained, tmp_path / "merged"))
        except adaptgrit.InputError as error:
            outcomes.append(str(error))

    def write_model_files(*arguments):
        monkeypatch.setattr(merging, "write_model_files", real)
        (second := threading.Thread(target=merge_again)).start()
        second.join()
        real(*arguments)

    monkeypatch.setattr(merging, "write_model_files", write_model_files)
    assert adaptgrit.merge(trained, tmp_path / "merged").verified
    assert "another command is writing" in outcomes[0]
    assert {path.name for path in tmp_path.iterdir()} == {"merged", ".merged.runs"}


def test_a_lock_refuses_a_second_holder_and_leaves_nothing_behind(tmp_path):
    path = tmp_path / "new" / ".lock"
    with files.locking(path, "first"):
        for _ in range(2):
            with pytest.raises(adaptgrit.InputError, match="busy"), files.locking(path, "busy"):
                pass
    assert not list(tmp_path.iterdir())


def test_a_file_of_the_users_with_a_locks_name_stays(tmp_path):
    (tmp_path / ".lock").write_text(MINE)
    with files.locking(tmp_path / ".lock", "busy"):
        pass
    assert (tmp_path / ".lock").read_text() == MINE


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gives_a_warning(number, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    warnings = []
    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(files.logger, "warning", lambda message, *_: warnings.append(message))
    with files.locking(tmp_path / ".lock", "busy"):
        assert "cannot be locked" in warnings[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["embed", "merge"])
def test_sigterm_leaves_no_partial_file(command, trained, llama, tmp_path, monkeypatch):
    (texts := tmp_path / "texts.txt").write_text("lamp\nwater\n")

    def terminate(*_):
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Engine, "embed", terminate)
    monkeypatch.setattr(merging, "write_model_files", terminate)
    commands = {
        "embed": lambda _: adaptgrit.embed(llama, input=texts, output=tmp_path / "out.npy"),
        "merge": lambda _: adaptgrit.merge(trained, tmp_path / "merged"),
    }
    assert in_ranks(1, commands[command]) == ["Interrupted: "]
    assert list(tmp_path.iterdir()) == [texts]


def test_a_removed_file_takes_no_room_in_a_drives_trash_and_a_backup_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "is_on_google_drive", lambda _: True)
    (folder := tmp_path / "checkpoint-1").mkdir()
    for name in ("weights", "linked"):
        (folder / name).write_text(MINE)
    (tmp_path / "backup").hardlink_to(folder / "linked")
    # An open file outlives its name, as one in the trash does.
    with (folder / "weights").open() as trashed:
        files.remove_folder(folder)
        assert trashed.read() == ""
    assert contents(tmp_path) == {tmp_path / "backup": MINE.encode()}
