"""Offloaded activations come back whole, and each copy is ordered against the computation."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from adaptgrit.kernels import activations

CHECKPOINT = partial(checkpoint, use_reentrant=False)


def run_blocks(offloader, x, note=lambda _: None, run_block=CHECKPOINT):
    def block(number, states):
        note(f"block {number}")
        return states.sin().sin()

    for number in range(3):
        with offloader.saving():
            x = run_block(partial(block, number), x)
    x.sum().backward()
    offloader.finish()


@pytest.mark.parametrize(("overlaps", "pins"), [(True, True), (False, True), (True, False)])
def test_the_gradient_is_that_of_plain_autograd(overlaps, pins, monkeypatch):
    monkeypatch.setattr(activations, "PIECE_BYTES", 2**16)
    x = torch.randn(999, 257, device="cuda", requires_grad=True)
    run_blocks(activations.Offloader(overlaps, pins), x)
    (expected,) = torch.autograd.grad(x.sin().sin().sin().sin().sin().sin().sum(), x)
    torch.testing.assert_close(x.grad, expected)


class SaveWithEmptyTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, states):
        ctx.block = block
        ctx.save_for_backward(torch.empty(0), states)
        return states.clone()

    @staticmethod
    def backward(ctx, gradient):
        _, states = ctx.saved_tensors
        ctx.block(states)
        return None, gradient


def checkpoint_with_empty_tensor(block, states):
    """Save and run in the order of torch 2.11's checkpoint, which saves an empty tensor too. The values are wrong."""
    output = SaveWithEmptyTensor.apply(block, states)
    block(states.detach())
    return output


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("run_block", [CHECKPOINT, checkpoint_with_empty_tensor], ids=["checkpoint", "empty tensor"])
def test_each_copy_runs_beside_one_block_and_ends_before_its_tensor_is_used_or_freed(run_block, monkeypatch):
    events = []

    class Stream:
        def __init__(self, name):
            self.name = name

        def wait_stream(self, other):
            events.append(f"{self.name} waits")

    @contextmanager
    def on_stream(stream):
        yield
        events.append("copy")

    monkeypatch.setattr(activations, "_copy_stream", lambda _: Stream("copier"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream("compute"))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    x = torch.randn(4, 4, device="cuda", requires_grad=True)
    run_blocks(activations.Offloader(True, True), x, events.append, run_block)
    beside = ["copier waits", "copy", "block {}", "compute waits"]
    forward = [event.format(number) for number in range(3) for event in beside]
    backward = [event.format(number) for number in (2, 1) for event in beside]
    assert events == [*forward, "copier waits", "copy", "compute waits", *backward, "block 0"]
