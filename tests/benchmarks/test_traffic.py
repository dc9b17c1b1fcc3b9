"""The counter against hand calculations, and a step's counts against those of the first release."""

import functools

import pytest
import torch

from adaptgrit.kernels import liger
from adaptgrit.kernels.attention import Visibility, flash
from benchmarks.traffic.compiling import TARGETS, compile_step
from benchmarks.traffic.counter import counting
from benchmarks.traffic.ours import count_adaptgrit, launches_per_block
from benchmarks.traffic.peers import count_trl
from benchmarks.traffic.work import Work

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
# The launches and traffic of c6d380c with Liger, by this counter, for all 32 blocks of a Mistral-7B.
FIRST_RELEASE = 6127, 218_970_799_744
empty = functools.partial(torch.empty, device="meta", dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("action", "num_elements", "flops"),
    [
        (lambda x: x + x[0], [800 + 8 + 800], 0),
        (lambda x: x.mul_(2), [2 * 800], 0),
        (lambda x: x[:, :2].copy_(x[:, 2:4]), [2 * 200], 0),
        (lambda x: x.T.contiguous().view(-1)[:5], [2 * 800], 0),
        (lambda x: x @ empty(8, 3), [800 + 24 + 300], 2 * 800 * 3),
        (lambda x: empty(100, 3).addmm_(x, empty(8, 3)), [800 + 24 + 2 * 300], 2 * 800 * 3),
        (lambda x: x.index_select(0, empty(5, dtype=torch.int32)), [2 * 40 + 5 * 2], 0),
        # Triton: one kernel reads 800 and writes 400. The other reads those 800 and 400 more, and overwrites the 800.
        (lambda x: liger.SiluGating().recompute(x)[1](empty(100, 4)), [1200, 2000], 0),
    ],
)
def test_traffic_equals_a_hand_calculation(action, num_elements, flops):
    with counting() as counts:
        action(empty(100, 8))
    assert [launch.num_bytes / 2 for launch in counts.launches] == num_elements
    assert (counts.flops, counts.syncs) == (flops, [])


@pytest.mark.parametrize("causal", [True, False])
def test_attention_counts_the_pairs_within_each_sequence(causal):
    states = [empty(30, 4, 8).requires_grad_() for _ in range(3)]
    with counting() as counts:
        boundaries = torch.tensor([0, 10, 30], dtype=torch.int32).to("meta", non_blocking=True)
        flash(*states, Visibility((10, 20), boundaries, causal), 1.0).sum().backward()
    assert counts.flops == 7 * 2 * (100 + 400) * 32 / (2 if causal else 1)


def test_every_wait_of_the_host_is_counted():
    with counting() as counts:
        is_even = torch.arange(10, dtype=torch.long, device="meta") % 2 == 0
        assert empty(10, 3)[is_even].shape == (5, 3)
        assert is_even.sum().item() == 5
        empty(100).cpu()
        empty(100).to("cpu", non_blocking=True)
    assert len(counts.syncs) == 3


def test_a_step_launches_a_third_less_and_moves_a_fifth_less_than_in_the_first_release():
    """The counts are linear in the number of blocks."""
    two, three = (count_adaptgrit(Work(num_blocks=count)) for count in (2, 3))
    launches, traffic = FIRST_RELEASE
    assert 30 * len(three.launches) - 29 * len(two.launches) <= 2 / 3 * launches
    assert 30 * three.overhead_bytes - 29 * two.overhead_bytes <= 4 / 5 * traffic
    assert len(three.syncs) == 1


def test_a_block_of_128_experts_launches_at_most_three_times_what_a_dense_block_does():
    assert launches_per_block("qwen3-30b-a3b") <= 3 * launches_per_block("mistral-7b")


@pytest.mark.parametrize("tile_tokens", [1024, 4096])
def test_tiling_moves_at_most_half_as_much_again_as_checkpointing(tile_tokens):
    work = Work(num_blocks=2)
    tiled = count_adaptgrit(work, checkpointing="offload", tile_tokens=tile_tokens)
    checkpointed = count_adaptgrit(work, checkpointing="blocks")
    assert tiled.overhead_bytes < 1.5 * checkpointed.overhead_bytes
    assert tiled.num_bytes < 1.5 * checkpointed.num_bytes
    assert len(tiled.syncs) == len(checkpointed.syncs) == 1


@pytest.mark.slow
def test_trl_is_counted_with_its_kernels_and_the_same_arithmetic():
    work = Work(num_blocks=2)
    ours, with_liger, plain = count_adaptgrit(work), count_trl(work, with_liger=True), count_trl(work, with_liger=False)
    for counts, expected in ((with_liger, True), (plain, False)):
        names = " ".join(launch.name for launch in counts.launches)
        assert [kernel in names for kernel in ("_swiglu", "_rms_norm", "_triton_rope")] == [expected] * 3
    # TRL computes the logits again in its backward pass.
    assert plain.flops == pytest.approx(ours.flops + 2 * work.num_tokens * 4096 * 32000, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("capability", TARGETS)
def test_the_triton_kernels_compile_for(capability):
    shared = compile_step(Work("qwen3-8b", num_blocks=2), capability)
    assert len(shared) >= 8
    assert max(shared.values()) <= TARGETS[capability][1]
