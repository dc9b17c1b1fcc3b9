import logging
import math

import bitsandbytes as bnb
import pytest
import torch
from transformers import get_scheduler

from adaptgrit.config.settings import OptimizerConfig
from adaptgrit.training import optimizer as flat
from adaptgrit.training.optimizer import learning_rate
from adaptgrit.training.step import GradientBalancer

REFERENCES = {
    "adamw_torch": torch.optim.AdamW,
    "paged_adamw_32bit": torch.optim.AdamW,
    "adamw_8bit": lambda *arguments, **options: bnb.optim.AdamW8bit(*arguments, **options, min_8bit_size=0),
}


def matrices():
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator)) for shape in ((4, 100), (30, 4), (8, 64))]


def add_gradients(parameters, step):
    # Sizes far apart show whether two matrices share a block of 8-bit state.
    sum(100.0**-number * (parameter * (step + 1)).sin().sum() for number, parameter in enumerate(parameters)).backward()


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("name", REFERENCES)
def test_flat_buffers_update_as_separate_tensors_do(name, monkeypatch):
    monkeypatch.setattr(flat, "_BUFFER_SIZE", 512)
    ours, theirs = matrices(), matrices()
    config = OptimizerConfig(weight_decay=0.1, max_grad_norm=2.0, adam_beta1=0.8, adam_beta2=0.95, adam_epsilon=1e-5)
    optimizer = flat.FlatAdamW(ours, config, name)
    reference = REFERENCES[name](theirs, lr=0.01, weight_decay=0.1, betas=(0.8, 0.95), eps=1e-5)
    for step in range(4):
        optimizer.gradients.zero_()
        reference.zero_grad()
        add_gradients(ours, step)
        add_gradients(theirs, step)
        norm = optimizer.gradient_norm().item()
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs, 2.0).item(), rel=1e-5)
        optimizer.update(0.01, norm)
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "device", "kernel", "expected", "reason"),
    [
        ("auto", "cpu", "6.8.0", "adamw_torch", ""),
        ("auto", "cuda", "6.8.0", "paged_adamw_32bit", ""),
        ("paged_adamw_8bit", "cuda", "6.8.0", "paged_adamw_8bit", ""),
        ("paged_adamw_8bit", "cpu", "6.8.0", "adamw_8bit", "CPU"),
        ("auto", "cuda", "5.15.153.1-microsoft-standard-WSL2", "adamw_torch", "WSL2"),
    ],
)
def test_paging_is_used_only_where_it_is_safe(name, device, kernel, expected, reason, monkeypatch, caplog):
    monkeypatch.setattr("adaptgrit.system.cuda.supports_paging", lambda: True)
    monkeypatch.setattr("platform.release", lambda: kernel)
    with caplog.at_level(logging.INFO, "adaptgrit"):
        assert flat.resolve_optimizer(name, torch.device(device)) == expected
    assert reason in caplog.text
    assert bool(reason) == bool(caplog.text)


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant", "constant_with_warmup"])
def test_rates_equal_transformers(schedule):
    config = OptimizerConfig(learning_rate=3e-4, lr_scheduler_type=schedule, warmup_ratio=0.1)
    scheduler = get_scheduler(schedule, torch.optim.SGD(matrices(), lr=1), num_warmup_steps=2, num_training_steps=20)
    rates = [learning_rate(config, step, 20) for step in range(1, 21)]
    assert rates == pytest.approx([3e-4 * scheduler.lr_lambdas[0](step) for step in range(20)])
    assert learning_rate(config, 1, num_steps=1) == 3e-4


@pytest.mark.parametrize(
    ("rest", "part", "scaled", "ratio"),
    [(6, 2, 6, 3), (1, 2, 2, 0.5), (0, 2, 2, 0), (6, 0, 0, math.nan), (6, 6e-6, 0.06, 1e6)],
)
def test_balancing_scales_up_only_the_smaller_part_and_only_so_far(rest, part, scaled, ratio):
    optimizer = flat.FlatAdamW(matrices(), OptimizerConfig(), "adamw_torch")
    balancer = GradientBalancer(optimizer.gradients, ["part"])
    optimizer.gradients[0] = rest
    with balancer.separating("part"):
        optimizer.gradients[1] = part
    assert balancer.balance()["part"].item() == pytest.approx(ratio, nan_ok=True)
    assert optimizer.gradients[:2].tolist() == pytest.approx([rest, scaled])
