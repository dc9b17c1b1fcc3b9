"""An absurd number either works, or is refused before the model loads."""

import pytest

import adaptgrit
from adaptgrit.cli.parser import COMMANDS
from adaptgrit.config.flags import flags_of
from adaptgrit.model.grit import GritModel
from adaptgrit.training import set_up
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.sizes import format_size


def test_no_flag_takes_a_number_that_is_not_finite():
    declared = [
        flag for command in COMMANDS.values() if command.settings for flag in flags_of(command.settings).values()
    ]
    numeric = [flag for flag in declared if flag.kind in (int, float, tuple[int, ...], tuple[float, ...])]
    assert len(numeric) > 50
    for flag in numeric:
        # A cross-encoder's scores may be negative.
        for value in ("nan", "inf", "-inf", "1e999", 10**400, *([] if flag.name == "score_threshold" else [-1])):
            with pytest.raises(InputError, match=f"--{flag.name} cannot be"):
                flag.convert(value)


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": 1e-45},
        {"loss_gen_factor": 1e308},
        {"neftune_noise_alpha": 1e308},
        {"learning_rate": 1e39},
        {"loraplus_lr_ratio": 1e308},
        {"weight_decay": 1e308},
        {"adam_epsilon": 1e-50},
        {"lora_alpha": 1e30},
        {"lora_alpha": 1e-45, "init": "pissa"},
        {"pissa_iters": 1e12, "init": "pissa", "bits": 4},
        {"max_memory": "9" * 400 + "GiB"},
    ],
    ids=lambda given: "-".join(given),
)
def test_training_refuses_before_the_model_loads(given, flags, refusal, monkeypatch):
    monkeypatch.delattr(set_up, "build_model")
    assert refusal("train", **flags | given).startswith(f"error: --{next(iter(given))} ")


def test_a_large_rate_and_unused_flags_are_accepted(flags, data_files):
    unused = {"train_data": data_files[1], "temperature": 1e-45, "pissa_iters": 1e12}
    assert adaptgrit.plan(**flags | unused | {"learning_rate": 1e30})["fits"]


def test_the_coldest_sampling_is_greedy(llama):
    model = adaptgrit.load(llama)
    replies = {model.generate("water", max_new_tokens=8, temperature=value) for value in (0, 1e-29, 1e-45, 5e-324)}
    assert len(replies) == 1


@pytest.mark.parametrize(("penalty", "temperature"), [(1e-45, 1), (1e-20, 1e-20), (1e308, 1e308)])
def test_a_penalty_that_overflows_the_logits_is_refused(penalty, temperature, llama, refusal):
    assert "overflow" in refusal("generate", llama, prompt="why", repetition_penalty=penalty, temperature=temperature)


def test_a_plan_for_a_trillion_tokens_traces_far_fewer(model_of, monkeypatch):
    filler = GritModel.dummy_sequences

    def bounded(model, num_tokens, length):
        assert num_tokens < 10**7
        return filler(model, num_tokens, length)

    monkeypatch.setattr(GritModel, "dummy_sequences", bounded)
    forecast = adaptgrit.plan(model=model_of("bloom"), mode="generative", generative_max_len=1e12, lora_r=4)
    # One fp32 state of 32 values for each token.
    assert forecast["peak_bytes"] > 1e12 * 32 * 4
    assert not forecast["fits"]


def test_a_step_of_more_tokens_than_a_float_holds_is_refused(llama, refusal):
    assert "more tokens than can be counted" in refusal("plan", model=llama, batch_size=1e308)


def test_a_size_beyond_floats_is_still_written():
    assert format_size(10**400 * 2**30) == "1.00e+400 GiB"
