"""Cached pinned memory goes back to the system after a run, and stays cached during one."""

import pytest
import torch

import adaptgrit
from adaptgrit.system.host_memory import release_memory, trim_allocators
from tests.support.simulated_cuda import memory


@pytest.mark.simulated_gpu
def test_pinned_memory_is_released_after_a_run_and_not_between_its_steps(flags):
    counts = []
    adaptgrit.train(**flags, save_steps=1, callback=lambda _: counts.append(memory.host_cache_releases))
    assert counts[0] == counts[1] < memory.host_cache_releases


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("has_public_call", [True, False])
def test_only_releasing_memory_empties_the_host_cache(has_public_call, monkeypatch):
    if not has_public_call:
        monkeypatch.delattr(torch.accelerator, "empty_host_cache", raising=False)
    before = memory.host_cache_releases
    trim_allocators()
    assert memory.host_cache_releases == before
    release_memory()
    assert memory.host_cache_releases == before + 1


@pytest.mark.real_gpu(reason="the simulation has no allocator of pinned memory")
def test_releasing_memory_unpins_it():
    torch.cuda.init()
    torch.empty(2**26, dtype=torch.uint8, pin_memory=True)
    before = torch.cuda.host_memory_stats()["num_host_free"]
    release_memory()
    assert torch.cuda.host_memory_stats()["num_host_free"] > before
