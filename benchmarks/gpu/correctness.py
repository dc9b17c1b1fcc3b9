"""Does the GPU compute what the plain path does, and is what it trained what a CPU merges?"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file

import adaptgrit
from adaptgrit.kernels import liger
from adaptgrit.kernels.attention import kernels_for, per_sequence
from adaptgrit.kernels.cross_entropy import softmax_loss
from adaptgrit.model.base.pretrained import open_base
from adaptgrit.model.fastpaths.fusion import find_fusions
from adaptgrit.system.devices import compute_capability, half_dtype, pick_device
from adaptgrit.training.trainer import Trainer
from adaptgrit.utils.results import MergeResult
from benchmarks.gpu.rows import Row, report_exception
from benchmarks.gpu.scale import Rows, Scale, describe_model
from benchmarks.harness import read_rows
from benchmarks.speed.ours import training

# Blocks are alike, so two at full width show what thirty-two would.
_SHALLOW = {"num_hidden_layers": 2}
# A usual temperature magnifies the rounding of the cosines, which would drown what is being compared.
_TEMPERATURE = 0.5
_RESUMABLE = {"max_steps": 4, "save_steps": 2}
_LAST_CHECKPOINT = "checkpoint-4"
# Attention's gradient is not bit-exact on a GPU.
_MAX_RESUMED_DISTANCE = 0.05
_CUDA_PATHS = {"batches", "loss", "prefixes", "adapters", "gated MLP", "RMSNorm", "RoPE", "QKV", "attention"}
_CUDA_PATHS |= {"residual norm", "softmax"} if liger.is_installed() else set()


def default_parity(scale: Scale) -> Rows:
    """The case of `parity` that a QLoRA run takes on this card."""
    yield from _parity_of(scale, 0, 4, [half_dtype(pick_device())])


def parity(scale: Scale) -> Rows:
    capability = compute_capability(pick_device())
    dtypes = ["fp16"] if capability and capability < (8, 0) else ["bf16", "fp16"]
    for number in range(len(scale.models)):
        for bits in (4, 16) if capability else (4,):
            yield from _parity_of(scale, number, bits, dtypes)


def _parity_of(scale: Scale, number: int, bits: int, dtypes: list[str]) -> Rows:
    """A fast path passes if its gradient is at most twice as far from fp32's as the plain path's is."""
    name = scale.models[number]
    # Mistral's window is narrowed, so that the rows reach past it.
    window = {"sliding_window": scale.median_tokens // 2} if "mistral" in name else {}
    flags = scale.unified(4) | {"model": scale.model(number, **_SHALLOW, **window), "bits": bits}
    # No step is taken, so nothing here needs to depend on paging.
    flags |= {"optim": "adamw_torch", "temperature": _TEMPERATURE, "matmul": "dense"}
    with _started(flags | {"dtype": "fp32"}) as run:
        _strip(run)
        exact = _gradient(run)
    for dtype in dtypes:
        with _started(flags | {"dtype": dtype}) as run:
            case = describe_model(name, run.module.model.config) | {"bits": bits, "dtype": dtype}
            taken = run.module.model.fast_paths
            expected = _CUDA_PATHS if torch.cuda.is_available() else taken.keys()
            missing = sorted(expected - taken.keys())
            yield case | {"taken": taken, "missing": missing, "passed": taken.keys() == expected}
            errors = {path: _distance(_gradient(run), exact) for path in _each_path(run)}
        yield case | {"errors": errors, "passed": max(errors.values()) <= 2 * errors["plain"] < 1}


def train_resume_merge(scale: Scale) -> Rows:
    """4-bit PiSSA on both objectives, with the card's default optimizer. The merge runs on the card too.

    The vocabulary is small, since a merge copies the embedding and the head, and verifies them on the CPU.
    """
    model = scale.model(**_SHALLOW, **scale.pageable, vocab_size=1024)
    config, dtype = open_base(model).config, half_dtype(pick_device())
    flags = scale.unified(8) | _RESUMABLE | {"model": model, "bits": 4, "init": "pissa", "dtype": dtype}
    # Four steps must move the model well clear of 16-bit rounding, or the merge cannot be verified.
    flags |= {"learning_rate": 1 / config.hidden_size, "warmup_ratio": 0, "temperature": _TEMPERATURE}
    with tempfile.TemporaryDirectory() as name:
        whole = adaptgrit.train(**flags, output_dir=Path(name) / "run").output_dir
        losses = [line["loss"] for line in read_rows(whole / "metrics.jsonl") if "loss" in line]
        case = describe_model(scale.models[0], config) | {"bits": 4, "dtype": dtype}
        yield case | {"losses": losses, "passed": losses[-1] < losses[0]}
        try:
            resumed = adaptgrit.train(**_from_half_way(flags, whole)).output_dir
            distance = _distance(_first_moment(resumed), _first_moment(whole))
            yield {"resumed": distance, "passed": distance < _MAX_RESUMED_DISTANCE}
        except Exception:
            yield {"passed": False, "error": report_exception()}
        yield _merge_row(adaptgrit.merge(whole, Path(name) / "merged"))


def optimizers(scale: Scale) -> Rows:
    """Each against torch's own AdamW, then resumed from half way."""
    flags = scale.unified(4) | _RESUMABLE | {"model": scale.model(**_SHALLOW, **scale.pageable), "bits": 4}
    with tempfile.TemporaryDirectory() as name:
        for optim in ("adamw_torch", "paged_adamw_32bit", "paged_adamw_8bit"):
            whole = adaptgrit.train(**flags, optim=optim, output_dir=Path(name) / optim).output_dir
            resuming = _from_half_way(flags | {"optim": optim}, whole)
            is_paged = _is_paged(resuming)
            resumed = _distance(_learned(adaptgrit.train(**resuming).output_dir), _learned(whole))
            from_torch = _distance(_learned(whole), _learned(Path(name) / "adamw_torch"))
            should_page = optim.startswith("paged") and torch.cuda.is_available()
            is_close = resumed < _MAX_RESUMED_DISTANCE and from_torch < (0.3 if "8bit" in optim else 0.05)
            passed = is_paged == should_page and is_close
            yield {"optim": optim, "paged": is_paged, "resumed": resumed, "from_torch": from_torch, "passed": passed}


def merge_on_the_cpu(scale: Scale) -> Rows:
    """The CPU quantises the base anew, so this also shows whether both devices give the same NF4 codes."""
    flags = scale.unified(8) | {"model": scale.model(**_SHALLOW), "bits": 4, "init": "pissa", "max_steps": 4}
    with tempfile.TemporaryDirectory() as name:
        run = scale.run(adaptgrit.train, **flags, output_dir=Path(name) / "run")
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            merged = scale.run(adaptgrit.merge, run.output_dir, Path(name) / "merged")
    yield _merge_row(merged)


def _merge_row(merged: MergeResult) -> Row:
    row = {"merge": merged.verdict, "deviation": merged.deviation, "training_change": merged.training_change}
    return row | {"passed": merged.verified}


def _from_half_way(flags: dict[str, Any], whole: Path) -> dict[str, Any]:
    """Copy a finished run without its last checkpoint, and return the flags that resume the copy."""
    stopped = shutil.copytree(whole, f"{whole}-resumed", ignore=shutil.ignore_patterns(_LAST_CHECKPOINT))
    return flags | {"output_dir": stopped, "resume": True}


def _is_paged(flags: dict[str, Any]) -> bool:
    with training(flags) as run:
        return run.module.optimizer.paged_bytes > 0


@contextmanager
def _started(flags: dict[str, Any]) -> Iterator[Trainer]:
    with training(flags) as run:
        generator = torch.Generator().manual_seed(0)
        for parameter in run.module.adapters.parameters:
            parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
        yield run


def _strip(run: Trainer) -> None:
    run.module.model.unfuse()
    run.module.model.set_packing(False)
    run.module.model.uses_chunked_loss, run.module.model.attention_kernel = False, per_sequence
    run.module.model.loss_kernel = softmax_loss


def _each_path(run: Trainer) -> Iterator[str]:
    """Sets the model up for each path in turn."""
    model, capability = run.module.model, compute_capability(run.module.model.device)
    yield "all"
    _strip(run)
    yield "plain"
    model.uses_chunked_loss = True
    yield "chunked loss"
    for name, kernel in ({"packed batches": per_sequence} | kernels_for(capability, model.dtype)).items():
        _strip(run)
        model.set_packing(True)
        model.attention_kernel = kernel
        yield name
    with_liger = bool(capability) and liger.is_installed()
    _strip(run)
    for fusion in find_fusions(model.decoder, model.operands, with_liger):
        model.fuse(fusion)
        yield fusion.name
        model.unfuse()


def _gradient(run: Trainer) -> torch.Tensor:
    run.module.compute_gradients(run.schedule.batch(1))
    return run.module.optimizer.gradients.to("cpu", copy=True)


def _first_moment(folder: Path) -> torch.Tensor:
    """Unlike PiSSA's adapters, which are mostly their initial values, it holds only what the steps have computed."""
    return load_file(folder / _LAST_CHECKPOINT / "optimizer.safetensors")["first_moment"]


def _learned(folder: Path) -> torch.Tensor:
    tensors = load_file(folder / "adapter" / "adapter_model.safetensors")
    return torch.cat([tensor.flatten() for key, tensor in sorted(tensors.items()) if "lora_B" in key])


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return (torch.dist(found, expected) / expected.norm()).nan_to_num(1e9).item()
