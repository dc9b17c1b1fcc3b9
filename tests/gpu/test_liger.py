"""The Liger kernels that adaptgrit launches itself."""

import contextlib

import pytest
import torch

from adaptgrit.kernels import liger
from tests.support.reference import distance
from tests.support.simulated_cuda.triton_kernels import interpreting_liger


def test_the_residual_norms_backward_kernel_has_the_same_constants_at_every_size(is_simulated, monkeypatch):
    """Triton compiles a kernel again for each new value of a constexpr argument."""
    ops = pytest.importorskip("liger_kernel.ops.fused_add_rms_norm")
    kernel, seen = ops._fused_add_rms_norm_backward_kernel, set()

    class Spy:
        def __getitem__(self, grid):
            def launch(*arguments, **keywords):
                seen.add((dict(zip(kernel.arg_names, arguments, strict=False)) | keywords)["rows_per_program"])
                kernel[grid](*arguments, **keywords)

            return launch

    monkeypatch.setattr(ops, "_fused_add_rms_norm_backward_kernel", Spy())
    for num_rows in (1, 61, 150):
        residual, update, grad_normed, grad_total = torch.randn(4, 1, num_rows, 24, device="cuda")
        inputs, scale = (residual.requires_grad_(), update.requires_grad_()), torch.rand(24, device="cuda")
        with interpreting_liger() if is_simulated else contextlib.nullcontext():
            found = torch.autograd.grad(liger.residual_norm(*inputs, scale, 1e-6), inputs, (grad_normed, grad_total))
        total = residual + update
        normed = total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * scale
        expected = torch.autograd.grad((normed, total), inputs, (grad_normed, grad_total))
        assert distance(torch.cat(found), torch.cat(expected)) < 1e-5
    assert len(seen) == 1
