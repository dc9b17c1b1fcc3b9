"""--dtype auto on a CPU, and the library that multiplies fp32."""

import pytest
import torch

import adaptgrit
from adaptgrit.system import cpu_matmul
from adaptgrit.system.devices import CPU, backend_of, pick_dtype
from tests.support import tiny

ZEN5 = {"cpu_name": "AMD EPYC", "avx512_f": True, "avx512_bf16": True}
ZEN3 = {"cpu_name": "AMD EPYC 7B13", "avx2": True}
SKYLAKE = {"cpu_name": "Intel Xeon Gold 6148", "avx512_f": True}
SAPPHIRE_RAPIDS = SKYLAKE | {"avx512_bf16": True, "amx_bf16": True}


@pytest.fixture
def pretend(monkeypatch):
    def to_be(features):
        level = "AVX512" if features.get("avx512_f") else "AVX2"
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
        cpu_matmul.prefers_onednn.cache_clear()

    yield to_be
    cpu_matmul.prefers_onednn.cache_clear()


@pytest.mark.parametrize(
    ("features", "dtype"), [(ZEN5, "bf16"), (SAPPHIRE_RAPIDS, "bf16"), (ZEN3, "fp32"), (SKYLAKE, "fp32")]
)
def test_auto_is_bf16_only_where_the_cpu_has_the_instructions(features, dtype, pretend):
    pretend(features)
    assert (pick_dtype("auto", CPU), pick_dtype("fp32", CPU)) == (dtype, "fp32")


@pytest.mark.parametrize("features", [ZEN3, SKYLAKE, SAPPHIRE_RAPIDS])
def test_mkl_stays_where_it_is_as_fast(features, pretend):
    pretend(features)
    assert not cpu_matmul.prefers_onednn()


def test_fp32_keeps_its_precision_and_the_callers_setting_returns(pretend):
    """On a real CPU with AMX, this is the check that keeps oneDNN from rounding."""
    pretend(ZEN5)
    left, right = torch.randn(300, 500), torch.randn(500, 200)
    before = torch.backends.mkldnn.matmul.fp32_precision
    with backend_of(CPU).using(CPU):
        assert (torch.backends.mkldnn.matmul.fp32_precision != before) == cpu_matmul.prefers_onednn()
        torch.testing.assert_close((left @ right).double(), left.double() @ right.double(), atol=1e-3, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_a_run_and_a_loaded_model_take_bf16_and_a_resumed_run_keeps_its_dtype(pretend, flags, cli):
    pretend(ZEN3)
    adaptgrit.train(**flags | {"output_dir": flags["output_dir"].with_name("earlier")})
    pretend(ZEN5)
    assert "on cpu in bf16" in cli("train", **flags)[2]
    earlier = flags["output_dir"].with_name("earlier")
    assert "on cpu in fp32" in cli("train", output_dir=earlier, resume=True, max_steps=3)[2]
    rounded, exact = (adaptgrit.load(earlier, dtype=dtype).encode(tiny.WORDS) for dtype in ("auto", "fp32"))
    assert 1e-4 < abs(rounded - exact).max() < 0.05
    pretend(ZEN3)
    assert "much faster with --dtype fp32" in cli("train", **flags | {"max_steps": 3}, resume=True)[2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_memory": "8GiB"}, "on the CPU in bf16"),
        ({"dtype": "bf16"}, "on the CPU in bf16"),
        ({"max_memory": "8GiB", "dtype": "bf16"}, "on a GPU in bf16"),
        ({"max_memory": "8GiB", "dtype": "bf16", "device": "cpu"}, "on the CPU in bf16"),
        ({"max_memory": "8GiB", "dtype": "fp32", "device": "cuda"}, "on a GPU in fp32"),
    ],
    ids=str,
)
def test_plan_tells_a_cpu_job_from_a_gpu_forecast(options, expected, pretend, llama, cli):
    pretend(ZEN5)
    assert expected in cli("plan", model=llama, **options)[1]


def test_plan_refuses_a_device_that_it_cannot_forecast(llama, refusal):
    assert "Give --max_memory" in refusal("plan", model=llama, device="cuda")
    assert "Choose among auto, cpu, cuda" in refusal("plan", model=llama, device="tpu")
