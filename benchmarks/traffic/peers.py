"""TRL's `SFTTrainer` with PEFT, tuned: packed without padding, on flash attention, and with no checkpointing."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface, AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer
from trl.kernels import chunked_logprob

from adaptgrit.kernels.attention import Visibility, flash
from adaptgrit.model.base import quantization
from adaptgrit.system.meta_device import META
from benchmarks.synthetic import byte_tokenizer
from benchmarks.traffic.counter import Counts, counting
from benchmarks.traffic.work import RANK, Work

_ATTENTION = "counted_flash"


def count_trl(work: Work, with_liger: bool) -> Counts:
    """Count the trainer's loss, its backward pass and the gradient's clipping."""
    model = get_peft_model(_quantised_model(work), LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    with tempfile.TemporaryDirectory() as folder, _as_on_a_gpu(model, with_liger):
        settings = SFTConfig(folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
        trainer = SFTTrainer(
            model, settings, train_dataset=Dataset.from_list([{"input_ids": [1, 2]}]), processing_class=byte_tokenizer()
        )
        model.to(META).train()
        ids, positions = torch.zeros(1, work.num_tokens, dtype=torch.long), torch.arange(work.num_tokens) % work.length
        inputs = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions[None]}
        with counting() as counts:
            _register_attention(work)
            inputs = {name: tensor.to(META) for name, tensor in inputs.items()}
            trainer.compute_loss(model, inputs, num_items_in_batch=work.num_tokens).backward()
            gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
            torch._foreach_norm(gradients)
    return counts


def _quantised_model(work: Work) -> Any:
    with META:
        model = AutoModelForCausalLM.from_config(work.config(), dtype=torch.bfloat16).requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            model.set_submodule(name, quantization.build_layer(quantization.quantise(layer.weight, torch.bfloat16)))
    model.is_loaded_in_4bit, model.config._attn_implementation = True, _ATTENTION
    return model


def _register_attention(work: Work) -> None:
    """Give the model the same attention kernel as adaptgrit's."""
    boundaries = torch.arange(0, work.num_tokens + 1, work.length, dtype=torch.int32).to(META)
    sees = Visibility((work.length,) * work.num_sequences, boundaries, causal=True)

    def attend(module: Any, *inputs: Any, scaling: float, **_: Any) -> tuple[torch.Tensor, None]:
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in inputs[:3])
        return flash(query, key, value, sees, scaling)[None], None

    AttentionInterface.register(_ATTENTION, attend)


def _add_product_as_on_cuda(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


@contextmanager
def _as_on_a_gpu(model: Any, with_liger: bool) -> Iterator[None]:
    """Turn on the Triton kernels that TRL and Liger use on a GPU. Liger patches the model's source module."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    base = model.get_base_model()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(chunked_logprob, "_use_triton", return_value=True))
        stack.enter_context(mock.patch.object(chunked_logprob, "_addmm_fp32", _add_product_as_on_cuda))
        stack.enter_context(mock.patch.object(torch, "is_autocast_enabled", return_value=False))
        stack.enter_context(mock.patch.object(SFTTrainer, "_move_model_to_device"))
        stack.enter_context(mock.patch.dict(vars(sys.modules[type(base).__module__])))
        if with_liger:
            _apply_liger_kernel_to_instance(base, fused_linear_cross_entropy=False)
        yield
