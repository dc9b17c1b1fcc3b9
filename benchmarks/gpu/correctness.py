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
from adaptgrit.backends.devices import compute_capability, pick_device
from adaptgrit.kernels import liger
from adaptgrit.kernels.attention import kernels_for, per_sequence
from adaptgrit.kernels.cross_entropy import softmax_loss
from adaptgrit.model.fastpaths.fusion import find_fusions
from adaptgrit.training.trainer import Trainer
from benchmarks.gpu.scale import Rows, Scale
from benchmarks.speed.ours import training

# Blocks are alike, so two at full width show what thirty-two would.
_SHALLOW = {"num_hidden_layers": 2}
_CUDA_PATHS = {"batches", "loss", "adapters", "gated MLP", "RMSNorm", "RoPE", "QKV", "attention"}
_CUDA_PATHS |= {"residual norm", "softmax"} if liger.is_installed() else set()


def parity(scale: Scale) -> Rows:
    """A fast path passes if its gradient is at most twice as far from fp32's as the plain path's is."""
    capability = compute_capability(pick_device())
    dtypes = ["fp16"] if capability and capability < (8, 0) else ["bf16", "fp16"]
    for number, name in enumerate(scale.models):
        # Mistral's window is narrowed, so that the rows reach past it.
        window = {"sliding_window": scale.median_tokens // 2} if "mistral" in name else {}
        flags = scale.unified(4) | {"model": scale.model(number, **_SHALLOW, **window), "temperature": 0.5}
        for bits in (4, 16) if capability else (4,):
            with _started(flags | {"bits": bits, "dtype": "fp32"}) as run:
                _strip(run)
                exact = _gradient(run)
            for dtype in dtypes:
                case = {"model": name, "bits": bits, "dtype": dtype}
                with _started(flags | {"bits": bits, "dtype": dtype}) as run:
                    taken = run.module.model.fast_paths
                    yield case | {"taken": taken, "passed": not capability or taken.keys() == _CUDA_PATHS}
                    errors = {path: _distance(_gradient(run), exact) for path in _each_path(run)}
                yield case | {"errors": errors, "passed": max(errors.values()) <= 2 * errors["plain"] < 1}


def optimizers(scale: Scale) -> Rows:
    """Each against torch's own AdamW, then resumed from half way. Attention's gradient is not bit-exact on a GPU."""
    model = scale.model(**_SHALLOW, **scale.pageable)
    flags = scale.unified(4) | {"model": model, "bits": 4, "max_steps": 4, "save_steps": 2}
    with tempfile.TemporaryDirectory() as name:
        for optim in ("adamw_torch", "paged_adamw_32bit", "paged_adamw_8bit"):
            whole = adaptgrit.train(**flags, optim=optim, output_dir=Path(name) / optim).output_dir
            stopped = shutil.copytree(whole, f"{whole}-resumed", ignore=shutil.ignore_patterns("checkpoint-4"))
            resuming = flags | {"optim": optim, "output_dir": stopped, "resume": True}
            is_paged = _is_paged(resuming)
            resumed = _distance(_learned(adaptgrit.train(**resuming).output_dir), _learned(whole))
            from_torch = _distance(_learned(whole), _learned(Path(name) / "adamw_torch"))
            should_page = optim.startswith("paged") and torch.cuda.is_available()
            passed = is_paged == should_page and resumed < 0.05 and from_torch < (0.3 if "8bit" in optim else 0.05)
            yield {"optim": optim, "paged": is_paged, "resumed": resumed, "from_torch": from_torch, "passed": passed}


def merge_on_the_cpu(scale: Scale) -> Rows:
    """The CPU quantises the base anew, so this also shows whether both devices give the same NF4 codes."""
    flags = scale.unified(8) | {"model": scale.model(**_SHALLOW), "bits": 4, "init": "pissa", "max_steps": 4}
    with tempfile.TemporaryDirectory() as name:
        run = scale.run(adaptgrit.train, **flags, output_dir=Path(name) / "run")
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            merged = scale.run(adaptgrit.merge, run.output_dir, Path(name) / "merged")
    yield {"deviation": merged.deviation, "training_change": merged.training_change, "passed": merged.verified}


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


def _learned(folder: Path) -> torch.Tensor:
    tensors = load_file(folder / "adapter" / "adapter_model.safetensors")
    return torch.cat([tensor.flatten() for key, tensor in sorted(tensors.items()) if "lora_B" in key])


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return (torch.dist(found, expected) / expected.norm()).nan_to_num(1e9).item()
