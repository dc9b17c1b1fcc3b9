"""An optimizer is paged only where the driver supports that."""

import pytest
import torch

from adaptgrit.training.optimizer import resolve_optimizer
from tests.support import tiny
from tests.support.simulated_cuda import memory
from tests.support.simulated_cuda.driver import library


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("lacks", ["reports_managed_memory", "reports_concurrent_access", "allocates_managed_memory"])
def test_a_gpu_without_managed_memory_gets_an_unpaged_optimizer(lacks, monkeypatch):
    device = torch.device("cuda", 0)
    assert resolve_optimizer("auto", device) == "paged_adamw_32bit"
    assert library.num_allocations == 0
    monkeypatch.setattr(library, lacks, False)
    names = [resolve_optimizer(name, device) for name in ("auto", "paged_adamw_32bit", "paged_adamw_8bit")]
    assert names == ["adamw_torch", "adamw_torch", "adamw_8bit"]


@pytest.mark.simulated_gpu
def test_a_run_on_a_virtual_gpu_asks_for_no_managed_memory(cli, flags, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "reports_managed_memory", False)
    # bitsandbytes pages no state for fewer than 100,000 parameters.
    model = tiny.save_model(tmp_path / "wide", "llama", hidden_size=64, intermediate_size=1024)
    num_before = len(memory.paged_allocations)
    status, _, errors = cli("train", **flags | {"model": model, "lora_r": 16, "max_steps": 1})
    assert (status, len(memory.paged_allocations)) == (0, num_before), errors
    assert "Using adamw_torch" in errors


@pytest.mark.real_gpu(reason="the simulated driver's answers are made up")
def test_the_driver_reports_managed_memory():
    """This fails on a virtual GPU and under WSL2, where the tests of paging cannot pass either."""
    assert resolve_optimizer("auto", torch.device("cuda", 0)) == "paged_adamw_32bit"
