"""A machine whose GPUs torch cannot use is refused, and is not taken for one without GPUs."""

import pytest
import torch

import adaptgrit
from adaptgrit.system import cuda, devices
from adaptgrit.system.devices import CPU, pick_device
from adaptgrit.training import launch
from tests.support.simulated_cuda.driver import Library

STUB_LIBRARY, NO_DEVICE, DRIVER_MISMATCH, UNKNOWN = 34, 100, 803, 999


def fail_to_start():
    raise RuntimeError("Error 803: system has unsupported display driver / cuda driver combination\nA second line")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A function that sets up a driver, and a torch for CUDA 13.0 that cannot start. NVML counts `num_counted` GPUs."""

    def set_up(library, num_counted=0, has_device_file=True):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: num_counted)
        monkeypatch.setattr(torch.cuda, "init", fail_to_start)
        monkeypatch.setattr(cuda, "load_library", lambda: library)
        monkeypatch.setattr(cuda, "DEVICE_FOLDER", tmp_path)
        monkeypatch.setattr(launch, "train_in_processes", lambda *_: pytest.fail("workers were started"))
        if has_device_file:
            (tmp_path / "nvidia0").touch()

    return set_up


@pytest.mark.parametrize("command", ["train", "plan", "merge", "embed", "generate", "ask", "eval", "mine"])
def test_an_old_driver_is_refused(command, trained, machine, refusal, flags, tmp_path):
    pairs = flags["train_data"][0]
    (texts := tmp_path / "texts.txt").write_text("why a leaf\n")
    words, options = {
        "train": ([], flags),
        "plan": ([], flags),
        "merge": ([trained], {"output_dir": tmp_path / "merged"}),
        "embed": ([trained], {"input": texts, "output": tmp_path / "vectors.npy"}),
        "generate": ([trained], {"prompt": "why", "max_new_tokens": 1}),
        "ask": ([trained], {"corpus": texts, "prompt": "why", "max_new_tokens": 1}),
        "eval": ([trained], {"eval_data": pairs}),
        "mine": ([trained], {"train_data": pairs, "output": tmp_path / "mined.jsonl"}),
    }[command]
    machine(Library(version=12080), num_counted=2)
    cause, remedy = refusal(command, *words, **options).splitlines()
    assert "driver supports CUDA 12.8" in cause
    assert "built for CUDA 13.0" in cause
    assert "Update the driver" in remedy
    assert 'CUDA_VISIBLE_DEVICES=""' in remedy
    assert not flags["output_dir"].exists()


@pytest.mark.parametrize(("library", "num_counted"), [(Library(init_status=DRIVER_MISMATCH), 0), (None, 1)])
def test_another_failure_is_refused_in_torchs_words(library, num_counted, machine, llama):
    machine(library, num_counted)
    with pytest.raises(adaptgrit.InputError, match=r"cannot start \(Error 803: .*\)\.\nCheck that `nvidia-smi`.*$"):
        adaptgrit.load(llama)


def test_a_failure_after_torch_has_found_the_gpu_is_refused(machine, monkeypatch):
    """With PYTORCH_NVML_BASED_CUDA_CHECK=1, torch finds a GPU without starting CUDA."""
    machine(Library(version=12080), num_counted=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", fail_to_start)
    with pytest.raises(adaptgrit.InputError, match=r"driver supports CUDA 12\.8"):
        pick_device()


def test_naming_a_gpu_that_does_not_exist_is_refused(machine, monkeypatch):
    machine(Library(init_status=NO_DEVICE))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(adaptgrit.InputError, match="CUDA_VISIBLE_DEVICES=7"):
        pick_device()


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((12, 0), ["sm_75", "sm_90a"], False),
        ((8, 9), ["sm_75", "sm_86"], True),
        ((12, 1), ["sm_90", "compute_90"], True),
        ((10, 3), ["sm_100f"], True),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(capability, built_for, runs, machine, monkeypatch):
    machine(Library(), num_counted=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    if runs:
        assert pick_device() == torch.device("cuda", 0)
    else:
        with pytest.raises(adaptgrit.InputError, match="has no kernels for A card"):
            pick_device()


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_hiding_the_gpus_asks_for_the_cpu(value, machine, monkeypatch):
    machine(Library(init_status=DRIVER_MISMATCH))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert pick_device() == CPU


@pytest.mark.parametrize(
    ("library", "has_device_file"),
    [
        (None, False),
        (Library(init_status=STUB_LIBRARY), True),
        (Library(init_status=NO_DEVICE), True),
        (Library(init_status=UNKNOWN), False),
    ],
)
def test_a_process_that_was_given_no_gpu_uses_the_cpu(library, has_device_file, machine, caplog):
    machine(library, has_device_file=has_device_file)
    assert pick_device() == CPU
    assert not caplog.text


def test_a_torch_without_cuda_uses_the_cpu_and_says_so_once(machine, monkeypatch, caplog):
    machine(Library())
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices, "_warn_once", devices.cache(devices.logger.warning))
    assert [pick_device(), pick_device()] == [CPU, CPU]
    assert caplog.text.count("built without CUDA") == 1
