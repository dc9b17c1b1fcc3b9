"""Start-up probes, run on a few tokens of the real model.

They check that the plain path (the stock model with no fast path enabled) is sound, and that each fast path matches it.
Padding, packing and tiling are matters of logic, so they are also compared in fp32, where rounding hides
nothing. Kernels run in the model's own dtype, and are judged as `model.agreement` describes.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from adaptgrit.dataset.tokens import PackedBatch, Tokens, pack
from adaptgrit.kernels.activations import TILE_TOKENS
from adaptgrit.model.adapters.layers import Adapters
from adaptgrit.model.base.architecture import find_blocks, find_mixers
from adaptgrit.model.checkpointing import Checkpointing, activation_checkpointing
from adaptgrit.model.fastpaths.kernel_tests import turn_on_attention_kernel, turn_on_fusions, turn_on_loss_kernel
from adaptgrit.model.grit import GritModel
from adaptgrit.model.patching import hooking
from adaptgrit.model.precision import (
    Routing,
    centred,
    excess_error,
    failure_of,
    recording_routing,
    relative_error,
    replaying_routing,
)
from adaptgrit.system.devices import is_out_of_memory
from adaptgrit.utils.errors import InputError, summarise

logger = logging.getLogger(__name__)

# The most by which the order of summation moves the same row of an fp32 computation.
_FP32_NOISE = 1e-5


@dataclass(frozen=True)
class _Reference:
    """The plain path's hidden states for a batch in fp32, and the experts that its tokens went to."""

    batch: PackedBatch
    causal: bool
    states: torch.Tensor
    routing: Routing

    @classmethod
    def of(cls, model: GritModel, batch: PackedBatch, causal: bool) -> Self:
        with model.in_fp32(), recording_routing(model.lm, batch.lengths) as routing:
            return cls(batch, causal, model.hidden_states(batch, causal), routing)

    def error(self, model: GritModel, opening: PackedBatch | None = None) -> float:
        """Return the relative error of the model as it runs now, on the batch or on the sequences that open it."""
        batch = opening or self.batch
        with replaying_routing(model.lm, self.routing, batch.lengths):
            states = model.hidden_states(batch, self.causal)
        return relative_error(states, self.states[: len(states)])


@torch.no_grad()
def enable_tested_fast_paths(model: GritModel, adapters: Adapters, texts: list[Tokens], bidirectional: bool) -> None:
    """Refuse a model that cannot be trained exactly, and turn on each fast path that agrees with the plain one."""
    name = type(model.lm).__name__
    with _refusing_on_error(name):
        references = _check_plain_path(model, adapters, texts, bidirectional)
        causal = references[0]
        plain_error = causal.error(model)

    def check_whole() -> str | None:
        # This is causal only, since a bidirectional model that has lost its sink amplifies rounding erratically.
        excess = excess_error(causal.error(model), model.dtype, plain_error)
        return excess and f"the model's outputs are {excess}"

    turn_on_fusions(model, causal.batch, check_whole)
    model.set_packing(True)
    if failure := failure_of(partial(_packing_failure, model, references)) or failure_of(check_whole):
        model.set_packing(False)
        logger.warning("%s runs on padded batches, sorted by length, because %s.", name, failure)
    else:
        turn_on_attention_kernel(model, check_whole)
    failure = failure_of(lambda: _head_mismatch(model, texts[0]))
    model.uses_chunked_loss = failure is None
    if failure:
        logger.warning("%s computes full logits, which takes more memory, because %s.", name, failure)
    else:
        turn_on_loss_kernel(model)
    logger.info("Fast paths: %s.", ", ".join(model.fast_paths.values()) or "none")


@contextmanager
def _refusing_on_error(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{name} fails its start-up probe: {summarise(error)}.\nChoose another base model.") from error


def _check_plain_path(
    model: GritModel, adapters: Adapters, texts: list[Tokens], bidirectional: bool
) -> list[_Reference]:
    """Raise `InputError` if the stock model is unfit for training. Return a reference for each direction, causal first.

    The batch opens with its shortest text, which gets the most padding. It ends with two texts that share a first half.
    """
    *others, longest = sorted(texts, key=len)
    num_shared = len(longest) // 2
    ids = np.concatenate([longest.ids[:num_shared], longest.ids[: len(longest) - num_shared]])
    batch = pack([*others, longest, Tokens(ids, longest.mask)], model.device)
    _check_adapters_run(model, adapters, batch)
    references = [_Reference.of(model, batch, causal) for causal in ([True, False] if bidirectional else [True])]
    _check_directions(model, references, num_shared)
    with model.in_fp32():
        error = max(reference.error(model, pack(others[:1], model.device)) for reference in references)
    if excess := excess_error(error, model.dtype):
        raise InputError(
            f"{type(model.lm).__name__} cannot run texts in a batch: padded, its outputs are {excess}.\n"
            "Choose another base model."
        )
    return references


@torch.no_grad()
def errors_against_fp32(model: GritModel, texts: list[Tokens]) -> tuple[float, float]:
    """Return the relative errors of the model as it runs now, and of its plain path, under causal attention."""
    reference = _Reference.of(model, pack(texts, model.device), causal=True)
    with model.plain_path():
        plain_error = reference.error(model)
    return reference.error(model), plain_error


@torch.no_grad()
def enable_tested_tiling(model: GritModel, texts: list[Tokens]) -> None:
    """Raise `InputError` if sequence tiling changes the model's outputs.

    Tiling is correct only if the MLPs and norms treat each token independently. It is the last memory strategy to be
    tried, so there is nothing to fall back on.
    """
    batch = pack(texts * (1 + TILE_TOKENS // sum(map(len, texts))), model.device)

    with model.in_fp32(packs=model.packs_sequences), recording_routing(model.lm) as routing:
        exact = model.hidden_states(batch, causal=True)

    def error_under(level: Checkpointing) -> float:
        with activation_checkpointing(model, level), replaying_routing(model.lm, routing):
            return relative_error(model.hidden_states(batch, causal=True), exact)

    def mismatch() -> str | None:
        with model.in_fp32(packs=model.packs_sequences):
            excess = excess_error(error_under("offload"), model.dtype)
        excess = excess or excess_error(error_under("offload"), model.dtype, error_under("none"))
        return excess and f"its outputs are {excess}"

    failure = failure_of(mismatch)
    if failure:
        raise InputError(
            f"{type(model.lm).__name__} fits only if it runs in tiles, and then {failure}.\n"
            "Use shorter sequences, or a larger device."
        )


def _check_adapters_run(model: GritModel, adapters: Adapters, batch: PackedBatch) -> None:
    """Raise `InputError` if a forward pass skips an adapted layer, or gives hidden states that are not finite."""
    # MoE experts are exempt, because an expert runs only for the tokens that are routed to it.
    idle = {layer: name for name, layer in adapters.layers.items() if ".experts." not in name}

    def note_call(layer: torch.nn.Module, inputs: object) -> None:
        idle.pop(layer, None)

    hooks = [layer.register_forward_pre_hook(note_call) for layer in idle]
    try:
        hidden = model.hidden_states(batch, causal=True)
    finally:
        for hook in hooks:
            hook.remove()
    if idle:
        raise InputError(
            f"{type(model.lm).__name__} never calls {next(iter(idle.values()))}, so an adapter there would not train.\n"
            "Name the other projections with --target_modules."
        )
    if not hidden.isfinite().all():
        raise InputError(
            f"{type(model.lm).__name__} gives values that are not finite in {model.dtype}.\n"
            "Use --dtype fp32, or bf16 on a device that has it; if that fails too, the weights are damaged."
        )


def _check_directions(model: GritModel, references: list[_Reference], num_shared: int) -> None:
    """Raise `InputError` unless attention is causal and, if there is a second reference, can also see later tokens.

    The last two texts differ only after `num_shared` tokens, so the states of those show the influence of the ending.
    """

    def influence_of_ending(reference: _Reference) -> float:
        *_, first, second = reference.states.split(reference.batch.lengths)
        return relative_error(second[:num_shared], first[:num_shared])

    name, (causal, *bidirectional) = type(model.lm).__name__, map(influence_of_ending, references)
    if excess_error(causal, torch.float32):
        raise InputError(
            f"{name} is not causal: its tokens see the ones after them.\nChoose a decoder-only base model."
        )
    if bidirectional and bidirectional[0] <= max(2 * causal, _FP32_NOISE):
        raise InputError(f"{name} cannot attend in both directions.\nPass --attn cccc to embed causally.")


def packing_obstacle(model: GritModel) -> str | None:
    """Return why the model's class or config rules out sequence packing, or None if neither does."""
    # Some hybrids do not declare their support, although their attention layers have it.
    is_open_hybrid = model.mixers and model.decoder._can_set_attn_implementation()
    if not (model.decoder._supports_attention_backend or is_open_hybrid):
        return "it takes no custom attention function"
    blocks = zip(getattr(model.config, "layer_types", None) or [], find_blocks(model.lm).values(), strict=False)
    other_types = {kind for kind, block in blocks if not find_mixers(block)} - {"full_attention", "sliding_attention"}
    return f"it has layers of type {min(other_types)}" if other_types else None


def _packing_failure(model: GritModel, references: list[_Reference]) -> str | None:
    """Run a packed batch. Return why the model cannot use packing, or None if it matches the references."""
    if obstacle := packing_obstacle(model):
        return obstacle
    layer_types = getattr(model.config, "layer_types", None)
    packing = model.packing(references[0].batch, causal=True)
    model.run_packed(model.decoder, references[0].batch, packing)
    if unaware := [mixer for mixer in model.mixers if mixer not in packing.mixers_seen]:
        return f"it does not pass sequence boundaries to {type(unaware[0]).__name__}"
    has_window = "sliding_attention" in layer_types if layer_types else getattr(model.config, "sliding_window", None)
    if has_window and not packing.windows_seen:
        return "it does not pass its sliding window to a custom attention function"
    with model.in_fp32(packs=True):
        excess = excess_error(max(reference.error(model) for reference in references), model.dtype)
    return excess and f"packed, its outputs are {excess}"


def _head_mismatch(model: GritModel, text: Tokens) -> str | None:
    """Compare the chunked loss's logits with the stock model's, from the same hidden states. Return any mismatch."""
    outputs: list[Any] = []
    with model.precise_logits(), hooking({model.decoder: lambda _, __, output: outputs.append(output)}):
        stock = model.stock_logits(pack([text], model.device))
        with model.gathered_head():
            ours = model.head(outputs[0].last_hidden_state[0])
    excess = excess_error(relative_error(centred(ours), centred(stock)), model.dtype)
    return excess and f"those of its head alone are {excess}"
