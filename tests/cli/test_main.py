import os
import shutil
import subprocess
import sys

import pytest
import transformers

from adaptgrit.cli.parser import parse
from tests.support import tiny


def test_train_and_merge_print_results_apart_from_progress(cli, flags, tmp_path):
    status, output, errors = cli("train", **flags, eval_data=flags["train_data"])
    assert status == 0
    assert "ndcg@10" in output
    assert "tok/s" not in output
    assert all(part in errors.split("step 2/2")[1] for part in ("loss_emb", "loss_gen", "tok/s", "left"))
    status, output, _ = cli("merge", flags["output_dir"], "--output-dir", tmp_path / "merged", "--chat-only")
    assert status == 0
    assert "Verified" in output


def test_a_terminal_gets_a_bar(cli, flags, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    status, _, errors = cli("train", **flags)
    assert status == 0
    assert "Training " in errors
    assert "━" in errors
    assert "step 1/2" not in errors


def test_spellings_of_flags():
    words = "train --model-name-or-path a-b --lora-r=8 --resume --merge_and_save false --train_data x y --train-data z"
    expected = {"model": "a-b", "lora_r": "8", "resume": True, "merge_and_save": "false", "train_data": ["x", "y", "z"]}
    command, values = parse(words.split())
    assert command == "train"
    assert {name: value for name, value in values.items() if value is not None} == expected


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"train_data": "pairs.jsonl"}, "pairs.jsonl does not exist"),
        ({"learning_rat": 1}, "unknown flag --learning_rat. Did you mean --learning_rate?"),
        ({"data": "rows.jsonl"}, "unknown flag --data. Did you mean --train_data?"),
        ({"config": "quickstrat"}, "Did you mean quickstart?"),
        ({"model": "./absent"}, "./absent does not exist"),
        ({"lora_r": 33}, "--lora_r 33 is larger than every targeted layer"),
        ({"lora_r": "many"}, "a whole number above 0"),
        ({"bits": 2}, "one of 4, 8, 16"),
        ({"target_modules": "qproj"}, "Did you mean q_proj?"),
        ({"target_modules": "norm"}, "no projection, embedding or head"),
        ({"eval_steps": 5}, "Give --eval_data"),
        ({"batch_size": 1, "train_group_size": 1}, "has a negative"),
        ({"seed": []}, "expected one argument"),
    ],
)
def test_a_fault_in_the_input_gives_one_message_and_writes_nothing(wrong, cause, refusal, flags):
    assert cause in refusal("train", **flags | wrong)
    assert not flags["output_dir"].exists()


def test_an_argument_that_is_given_as_a_flag(refusal):
    assert "MODEL goes without a flag" in refusal("generate", model="merged", prompt="hi")
    assert "Did you mean" not in refusal("merge", "run", config="mine.yaml")


@pytest.mark.parametrize("name", ["model", "train_data", "output_dir"])
def test_required_flags(name, refusal, flags):
    del flags[name]
    assert f"--{name} is missing" in refusal("train", **flags)


def test_a_mode_needs_its_data(refusal, flags):
    assert "needs conversations" in refusal("train", **flags | {"train_data": flags["train_data"][0]}, mode="unified")


def test_an_output_folder_in_use_is_left_as_it_is(trained, refusal, flags, tmp_path):
    shutil.copytree(trained, flags["output_dir"])
    tiny.save_model(tmp_path / "model", "gpt2")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    causes = {
        "run": "holds another run",
        "run/checkpoint-2": "is a checkpoint",
        "model": "already holds config.json",
        "model/config.json": "not a folder",
        "model/config.json/run": "is a file",
    }
    for name, cause in causes.items():
        assert cause in refusal("train", **flags | {"output_dir": tmp_path / name})
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("words", "status"), [(["train", "--help"], 0), (["--version"], 0), (["train", "--bits", "3"], 2)]
)
def test_the_module_runs_and_answers_without_torch(words, status):
    command = [sys.executable, "-X", "importtime", "-m", "adaptgrit", *words]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ, check=False)
    assert result.returncode == status
    assert "adaptgrit.cli" in result.stderr
    assert "torch" not in result.stderr


def test_env_shows_versions_and_no_secrets(cli, monkeypatch):
    for name in ("HF_TOKEN", "WANDB_API_KEY", "HF_ENDPOINT", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "hush")
    status, output, _ = cli("env")
    assert status == 0
    assert transformers.__version__ in output
    assert "hush" not in output


def test_importing_loads_no_torch_and_leaves_logging_alone():
    code = "import adaptgrit, logging, sys; print('torch' in sys.modules, logging.root.handlers, logging.root.level)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False [] 30\n"


@pytest.mark.slow
def test_importing_bitsandbytes_prints_nothing():
    command = [sys.executable, "-c", "import adaptgrit, bitsandbytes"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""


WITH_AN_EXIT_HANDLER = """
import atexit, sys
from adaptgrit.cli.main import main
atexit.register(sys.stdout.write, "a tracker's last words")
main()
"""


def test_the_process_ends_with_its_status_after_the_exit_handlers_have_written(tmp_path):
    command = [sys.executable, "-c", WITH_AN_EXIT_HANDLER, "train", "--config", str(tmp_path / "missing.yaml")]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=buffered)
    assert (result.returncode, result.stdout) == (2, "a tracker's last words")
    assert "missing.yaml" in result.stderr
