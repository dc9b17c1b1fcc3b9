import zipfile
from pathlib import Path

import pytest

from adaptgrit import InputError
from adaptgrit.config.files import PRESETS, dump_config, preset_names, resolve_train_config

REQUIRED = {"model": "base", "train_data": "rows.jsonl", "output_dir": "run"}
CLEAN = "learning_rate: 2e-5\nquery_instruction: für 1.50\nmax_steps: null\nresume: no\nlora_r: 8\n"


def read(tmp_path, content, **flags):
    (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_train_config(tmp_path / "run.yaml", REQUIRED | flags)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace("rate: ", "rate:\xa0 "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n"),
        CLEAN.replace("lora_r: 8", "lora-r: '8'  # rank").replace("null", "None"),
        CLEAN.replace("learning_rate", "Learning_Rate").replace(" null", ""),
    ],
)
def test_the_same_settings_however_they_were_saved(content, tmp_path):
    config = read(tmp_path, content)
    assert (config.optimizer.learning_rate, config.optimizer.max_steps, config.run.resume) == (2e-5, None, False)
    assert (config.objective.query_instruction, config.adapter.lora_alpha) == ("für 1.50", 8)


def test_text_stays_text_and_lists_may_be_indented_with_tabs(tmp_path):
    config = read(tmp_path, 'revision: 007\nquery_instruction: "a\tb"\ntarget_modules:\n\t- q_proj\n\t- no\n')
    assert (config.base.revision, config.objective.query_instruction) == ("007", "a\tb")
    assert config.adapter.target_modules == ("q_proj", "no")


def test_a_block_of_text_keeps_its_tabs(tmp_path):
    assert read(tmp_path, "query_instruction: |\n  a\t\n  \tb\n").objective.query_instruction == "a\t\n\tb\n"


def test_flags_beat_the_file(tmp_path):
    config = read(
        tmp_path, CLEAN + "micro_batch_tokens: 64\nmodel_name_or_path: other\n", lora_r=2, micro_batch_tokens="auto"
    )
    assert (config.adapter.lora_r, config.memory.micro_batch_tokens, config.base.model) == (2, None, "base")
    assert config.optimizer.learning_rate == 2e-5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("seed: 1\nlearning_rte: 1\n", "line 2: unknown setting 'learning_rte'. Did you mean learning_rate?"),
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("lora_r: 1.5\n", "line 1: --lora_r cannot be '1.5'"),
        ("learning_rate: .nan\n", "a number of 0 or more"),
        ("temperature: 0,02\n", "a number above 0"),
        ("adapter:\n  lora_r: 8\n", "cannot be nested"),
        ("query_instruction: Find: this\n", "line 1: not valid YAML"),
        ('train_data: "C:\\Users\\rows.csv"\n', "single quotes around text that holds a backslash"),
        pytest.param("seed: " + "[" * 5000, "cannot be nested", id="deep"),
        ("seed:1\n", "a space after the colon"),
        ("- lora_r\n", "does not hold settings"),
        ("query_instruction: für".encode("cp1252"), "not UTF-8"),
    ],
)
def test_faults_name_their_line(content, cause, tmp_path):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, content)
    assert cause in str(refusal.value)


@pytest.mark.parametrize("name", preset_names())
def test_presets_load_and_survive_being_saved(name, tmp_path):
    config = resolve_train_config(name, {}, output_dir="run", model="base")
    assert (PRESETS / f"{name}.yaml").read_text().startswith("# ")
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert resolve_train_config(tmp_path / "saved.yaml", {}) == config


def test_the_quickstart_trains_and_its_held_out_rows_are_held_out(cli, llama, tmp_path):
    status, output, errors = cli("train", config="quickstart", model=llama, max_steps=1, output_dir=tmp_path / "run")
    assert status == 0
    assert "ndcg@10" in output
    assert "loss_gen" in output
    assert "warning" not in errors


def test_the_wheel_ships_presets_data_and_templates(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(Path(__file__).parents[2])).build(directory=str(tmp_path), versions=["standard"])
    shipped = {
        "presets/quickstart.yaml",
        "presets/quickstart/pairs.jsonl",
        "dataset/tokenization/chat_templates/plain.jinja",
        "runs/folder.py",
    }
    assert {f"adaptgrit/{name}" for name in shipped} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize(("model", "revision"), [("team/first", "abc"), ("team/mirror", None)])
def test_a_resume_keeps_the_commit_only_for_the_same_repository(model, revision, tmp_path):
    (tmp_path / "config.yaml").write_text("model: team/first\nrevision: abc\n")
    flags = {"model": model, "output_dir": tmp_path, "resume": True}
    assert resolve_train_config(None, flags).base.revision == revision


@pytest.mark.parametrize(("flags", "expected"), [({}, 5e-5), ({"learning_rate": 0.5}, 0.5)])
def test_a_run_resumes_with_the_rate_that_its_preset_once_gave(flags, expected, tmp_path):
    (tmp_path / "config.yaml").write_text("learning_rate: 5.0e-05\n")
    config = resolve_train_config("gte-qwen2-7b-embedding", flags | {"output_dir": tmp_path, "resume": True})
    assert (config.optimizer.learning_rate, config.retention.retention_weight) == (expected, 0)
