import pytest
import torch
import torch.nn.functional as F

from adaptgrit.kernels.lora_linear import lora_linear
from adaptgrit.model import adapters
from adaptgrit.training.step import compute_gradients
from tests.support.reference import distance, disturb_adapters, gradients_of, start_run


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_values_and_gradients_equal_autograd(dropout):
    torch.manual_seed(0)
    x, a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 5, 6), (3, 6), (7, 3)))
    weight, bias = torch.randn(7, 6, dtype=torch.float64), torch.randn(7, dtype=torch.float64)
    results = []
    for compute in (
        lambda: lora_linear(x, a, b, lambda: weight, bias, 1.5, dropout),
        lambda: F.linear(x, weight, bias) + 1.5 * F.dropout(x, dropout) @ a.T @ b.T,
    ):
        torch.manual_seed(1)
        y = compute()
        results.append([y, *torch.autograd.grad(y.sin().sum(), [x, a, b])])
    torch.testing.assert_close(*results)


def test_a_wrong_kernel_gives_way_to_peft(flags, tmp_path, monkeypatch, caplog):
    gradients = []
    for fused in (True, False):
        run = start_run(**flags | {"output_dir": tmp_path / str(fused), "bits": 4})
        assert run.adapters.fused == fused
        disturb_adapters(run)
        compute_gradients(run, run.job.schedule.plan(1))
        gradients.append(gradients_of(run))
        # Right where B is 0, as it is at the start of LoRA.
        monkeypatch.setattr(adapters, "lora_linear", lambda x, a, b, *rest: lora_linear(x, a, 2 * b, *rest))
    assert "PEFT's own adapter layers" in caplog.text
    assert distance(*gradients) < 1e-5
