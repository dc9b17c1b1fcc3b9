"""The batch sizes, epochs and learning rate that a run chooses when it is given none."""

import shutil
import statistics
from types import SimpleNamespace

import pytest
import yaml
from safetensors.torch import load_file, save_file

import adaptgrit
from adaptgrit.config.files import resolve_train_config
from adaptgrit.dataset.loading import locate_data
from adaptgrit.model.base.pretrained import open_base
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.training.defaults import _default_retention_batch_size
from adaptgrit.training.optimizer import default_learning_rate
from adaptgrit.training.parent import open_run_base
from adaptgrit.training.prepare import prepare_run
from tests.support import tiny
from tests.support.reference import load_stock, start_run


@pytest.mark.parametrize(
    ("num_pairs", "num_chats", "given", "expected"),
    [
        (0, 320, {}, (8, 8, 40)),
        (0, 1300, {}, (32, 32, 41)),
        (0, 30, {}, (4, 4, 24)),
        (144, 0, {}, (16, 16, 27)),
        (1300, 100, {}, (32, 4, 41)),
        (0, 320, {"source_weights": 4}, (32, 32, 40)),
        (0, 320, {"max_memory": "3GiB", "num_processes": 4}, (8, 8, 40)),
        (144, 100, {"batch_size": 50}, (50, 50, 3)),
        (144, 100, {"generative_batch_size": 50}, (16, 50, 27)),
        (144, 0, {"num_train_epochs": 1}, (16, 16, 9)),
        (144, 0, {"max_steps": 2}, (16, 16, 2)),
    ],
)
def test_small_data_gets_enough_steps_and_what_is_given_stays(num_pairs, num_chats, given, expected, llama):
    rows = [each for each in (tiny.pair_rows(num_pairs), tiny.chat_rows(num_chats)) if each]
    config = resolve_train_config(
        None, {"model": llama, "train_data": rows, "output_dir": "run", "dtype": "fp32"} | given
    )
    job = prepare_run(config, locate_data(config), open_run_base(config))
    assert (
        job.config.batch.pairs_per_step,
        job.config.batch.conversations_per_step,
        job.schedule.num_steps,
    ) == expected


def test_the_choices_are_said_and_stored_and_a_longer_run_keeps_them(flags, cli):
    del flags["learning_rate"]
    errors = cli("train", **flags)[2]
    assert "a step takes 16 pairs and 4 conversations" in errors
    path = flags["output_dir"] / "config.yaml"
    first = yaml.safe_load(path.read_text())
    assert (first["batch_size"], first["generative_batch_size"]) == (16, 4)
    assert f"at a peak rate of {first['learning_rate']:g}." in errors
    adaptgrit.train(**flags | {"max_steps": 30}, learning_rate="auto", batch_size="auto", resume=True)
    assert yaml.safe_load(path.read_text()) == first | {"max_steps": 30}


def test_a_continued_run_inherits_a_given_rate_and_not_a_chosen_one(flags, trained, tmp_path):
    del flags["learning_rate"]
    chose = adaptgrit.train(**flags).output_dir
    rates = [
        resolve_train_config(None, {"init_from": parent, "output_dir": tmp_path / "next"}).optimizer.learning_rate
        for parent in (trained, chose)
    ]
    assert rates == [0.01, None]


@pytest.mark.parametrize(
    ("flags", "width", "num_steps", "lowest", "highest"),
    [
        # yuang-lee/lr-matters-lora: Gemma-3-1B and Qwen3-0.6B are best at 2e-4, and collapse at 2e-3.
        ({"lora_r": 128, "batch_size": 16}, 1152, 6250, 1e-4, 4e-4),
        ({"lora_r": 128, "batch_size": 64}, 1024, 1560, 1e-4, 4e-4),
        # The same Qwen3 under PiSSA is best at 2e-5, and has lost a third at 6.3e-4.
        ({"lora_r": 128, "batch_size": 64, "init": "pissa"}, 1024, 1560, 1e-5, 6e-5),
        # tinker-cookbook: models of 1B to 9B are best from 3e-4 to 1e-3.
        ({"lora_alpha": 32, "batch_size": 128}, 2048, 780, 3e-4, 1e-3),
        ({"lora_alpha": 32, "batch_size": 128}, 4096, 780, 3e-4, 1e-3),
    ],
)
def test_the_default_rate_is_near_the_best_of_published_sweeps(flags, width, num_steps, lowest, highest):
    config = resolve_train_config(None, {"model": "base", "output_dir": "run", "mode": "generative"} | flags)
    # Those bases' weights were not at hand, so they are taken to be as large as Granite's.
    assert lowest <= default_learning_rate(config, width, 0.02, num_steps) <= highest


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_size_of_the_weights_is_that_of_the_stock_models_middle_block(family, model_of):
    base, stock = open_base(str(model_of(family))), load_stock(model_of(family))
    block = [
        weight
        for name, weight in stock.named_parameters()
        if ".1." in name and weight.ndim == 2 and "mlp.gate." not in name
    ]
    expected = statistics.median(weight.square().mean().sqrt().item() for weight in block)
    assert StoredWeights(base, base.skeleton).typical_rms(base.skeleton) == pytest.approx(expected, rel=1e-5)


def test_a_base_with_smaller_weights_gets_a_lower_rate(flags, tmp_path):
    small = shutil.copytree(flags["model"], tmp_path / "small")
    save_file(
        {name: tensor / 4 for name, tensor in load_file(small / "model.safetensors").items()},
        small / "model.safetensors",
    )
    flags |= {"learning_rate": None, "init": "pissa"}
    usual, lower = (
        start_run(
            **flags | {"model": model, "output_dir": tmp_path / model.name[::-1]}
        ).trainer.config.optimizer.peak_rate
        for model in (flags["model"], small)
    )
    assert lower == pytest.approx(usual / 2, rel=0.1)


@pytest.mark.parametrize(
    ("mode", "step_tokens", "expected"),
    [("unified", 100, 1), ("unified", 600, 2), ("unified", 900, 3), ("unified", 8000, 5), ("generative", 900, 1)],
)
def test_retention_takes_a_share_of_the_step(mode, step_tokens, expected):
    schedule = SimpleNamespace(batch=lambda _: SimpleNamespace(num_tokens=step_tokens))
    assert _default_retention_batch_size(mode, schedule, [range(100)] * 20) == expected
