import pytest
import torch


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
