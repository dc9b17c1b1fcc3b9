"""The self-tests that run at start-up, on a few tokens of the real model.

They check that the plain path (the stock model with no fast path enabled) is sound, and that each fast path matches it.
Padding, packing and tiling are matters of logic, so they are also compared in fp32, where rounding hides nothing.
Kernels run in the model's own dtype, and are judged as `model.precision` describes.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from adaptgrit.dataset.prefixes import pack_sharing
from adaptgrit.dataset.tokens import PackedBatch, Tokens, pack
from adaptgrit.kernels.activations import TILE_TOKENS
from adaptgrit.kernels.attention import flash
from adaptgrit.kernels.matmul_attention import matmul_attention
from adaptgrit.model.adapters.layers import Adapters
from adaptgrit.model.base.architecture import find_blocks, find_mixers
from adaptgrit.model.checkpointing import Checkpointing, activation_checkpointing
from adaptgrit.model.fastpaths.kernel_tests import (
    attention_mismatch,
    turn_on_attention_kernel,
    turn_on_fusions,
    turn_on_int8,
    turn_on_loss_kernel,
)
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
from adaptgrit.utils.progress import activity

logger = logging.getLogger(__name__)

# Later tokens count as seen if they move a state by more than this, which the order of summation in fp32 cannot.
_LEAST_INFLUENCE = 1e-5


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

    def recompute(self, model: GritModel, batch: PackedBatch) -> torch.Tensor:
        """Return the states of the model as it runs now, on the reference's batch or on the sequences that open it."""
        with replaying_routing(model.lm, self.routing, batch.lengths):
            return model.hidden_states(batch, self.causal)

    def error(self, model: GritModel, opening: PackedBatch | None = None) -> float:
        """Return the relative error of those states."""
        states = self.recompute(model, opening or self.batch)
        return relative_error(states, self.states[: len(states)])


@torch.no_grad()
@activity("Testing the fast paths on this model")
def enable_tested_fast_paths(
    model: GritModel, adapters: Adapters, texts: list[Tokens], bidirectional: bool, int8: bool = False
) -> None:
    """Refuse a model that cannot be trained exactly, and turn on each fast path that agrees with the plain one."""
    name = type(model.lm).__name__
    # The batch opens with its shortest text, which gets the most padding, and ends with two that share a first half.
    *others, longest = sorted(texts, key=len)
    num_shared = len(longest) // 2
    ids = np.concatenate([longest.ids[:num_shared], longest.ids[: len(longest) - num_shared]])
    sequences = [*others, longest, Tokens(ids, longest.mask)]
    try:
        references, plain_error = _check_plain_path(model, adapters, sequences, num_shared, bidirectional)
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{name} fails its self-test: {summarise(error)}.\nChoose another base model.") from error
    causal = references[0]

    def check_whole() -> str | None:
        # This is causal only, since a bidirectional model that has lost its sink amplifies rounding erratically.
        excess = excess_error(causal.error(model), model.dtype, plain_error)
        return excess and f"the model's outputs are {excess}"

    turn_on_fusions(model, causal.batch, check_whole)
    model.set_packing(True)
    failure = failure_of(partial(_packing_failure, model, references)) or failure_of(check_whole)
    if failure:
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
    if allows_shared_prefixes(model):
        failure = failure_of(partial(_sharing_mismatch, model, causal, sequences, num_shared))
        model.can_share_prefixes = failure is None
        if failure:
            logger.warning("%s computes a shared prefix again for each sequence, because %s.", name, failure)
    if int8:
        turn_on_int8(model)
    logger.debug("Fast paths: %s.", ", ".join(model.fast_paths.values()) or "none")


@torch.no_grad()
def enable_tested_tiling(model: GritModel, texts: list[Tokens]) -> None:
    """Raise `InputError` if sequence tiling changes the model's outputs.

    Tiling is correct only if the MLPs and norms treat each token independently. It is the last memory strategy to be
    tried, so there is nothing to fall back on.
    """
    batch = pack(texts * (1 + TILE_TOKENS // sum(map(len, texts))), model.device)
    # Unlike a `_Reference`, this records the routing of any padding too, since a tile cannot tell which rows that is.
    with model.in_fp32(packs=model.packs_sequences), recording_routing(model.lm) as routing:
        exact = model.hidden_states(batch, causal=True)

    def error_under(level: Checkpointing) -> float:
        with activation_checkpointing(model, level), replaying_routing(model.lm, routing):
            return relative_error(model.hidden_states(batch, causal=True), exact)

    def mismatch() -> str | None:
        with model.in_fp32(packs=model.packs_sequences):
            excess = excess_error(error_under("offload"), model.dtype)
        if not excess:
            # Tiles have to suit the fused kernels too. In fp32, those leave no rounding to allow for.
            untiled_error = 0.0 if model.dtype == torch.float32 else error_under("none")
            excess = excess_error(error_under("offload"), model.dtype, untiled_error)
        return excess and f"its outputs are {excess}"

    failure = failure_of(mismatch)
    if failure:
        raise InputError(
            f"{type(model.lm).__name__} fits only if it runs in tiles, and then {failure}.\n"
            "Use shorter sequences, or a larger device."
        )


@torch.no_grad()
def errors_against_fp32(model: GritModel, texts: list[Tokens]) -> tuple[float, float]:
    """Return the relative errors of the model as it runs now, and of its plain path, under causal attention."""
    reference = _Reference.of(model, pack(texts, model.device), causal=True)
    with model.plain_path():
        plain_error = reference.error(model)
    return reference.error(model), plain_error


def _check_plain_path(
    model: GritModel, adapters: Adapters, sequences: list[Tokens], num_shared: int, bidirectional: bool
) -> tuple[list[_Reference], float]:
    """Raise `InputError` if the stock model is unfit for training. The last two `sequences` share `num_shared` tokens.

    Returns:
        A reference for each direction, causal first, and the plain path's causal error in the model's own dtype.
    """
    name, batch = type(model.lm).__name__, pack(sequences, model.device)
    with _checking_adapters_run(adapters, name):
        causal = _Reference.of(model, batch, causal=True)
    plain = causal.states if model.dtype == torch.float32 else causal.recompute(model, batch)
    if not plain.isfinite().all():
        raise InputError(
            f"{name} gives values that are not finite in {model.dtype}.\n"
            "Use --dtype fp32, or bf16 on a device that has it; if that fails too, the weights are damaged."
        )
    references = [causal, _Reference.of(model, batch, causal=False)] if bidirectional else [causal]
    _check_directions(name, references, num_shared)
    with model.in_fp32():
        error = max(reference.error(model, pack(sequences[:1], model.device)) for reference in references)
    if excess := excess_error(error, model.dtype):
        raise InputError(
            f"{name} cannot run texts in a batch: padded, its outputs are {excess}.\nChoose another base model."
        )
    return references, relative_error(plain, causal.states)


@contextmanager
def _checking_adapters_run(adapters: Adapters, model_name: str) -> Iterator[None]:
    """Raise `InputError` if the forward pass within the block skips an adapted layer."""
    # MoE experts are exempt, because an expert runs only for the tokens that are routed to it.
    idle: dict[nn.Module, str] = {layer: name for name, layer in adapters.layers.items() if ".experts." not in name}

    def note_call(layer: nn.Module, *_: object) -> None:
        idle.pop(layer, None)

    with hooking(dict.fromkeys(idle, note_call)):
        yield
    if idle:
        raise InputError(
            f"{model_name} never calls {next(iter(idle.values()))}, so an adapter there would not train.\n"
            "Name the other projections with --target_modules."
        )


def _check_directions(name: str, references: list[_Reference], num_shared: int) -> None:
    """Raise `InputError` unless attention is causal and, if there is a second reference, can also see later tokens.

    The last two texts differ only after `num_shared` tokens, so the states of those show the influence of the ending.
    """

    def influence_of_ending(reference: _Reference) -> float:
        *_, first, second = reference.states.split(reference.batch.lengths)
        return relative_error(second[:num_shared], first[:num_shared])

    causal, *bidirectional = map(influence_of_ending, references)
    if excess_error(causal, torch.float32):
        raise InputError(
            f"{name} is not causal: its tokens see the ones after them.\nChoose a decoder-only base model."
        )
    if bidirectional and bidirectional[0] <= max(2 * causal, _LEAST_INFLUENCE):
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


def allows_shared_prefixes(model: GritModel) -> bool:
    """Whether a token's state reaches later ones through attention alone, and does not depend on the batch's length."""
    return model.can_run_concurrently and model.uses_chunked_loss and not model.mixers


def _sharing_mismatch(model: GritModel, reference: _Reference, sequences: list[Tokens], num_shared: int) -> str | None:
    """Run the reference's last two sequences with their prefix shared. Return any mismatch."""
    pair = sequences[-2:]
    batch = pack_sharing(pair, model.device, (0, num_shared))
    assert batch.shared
    num_tokens, num_own = sum(map(len, pair)), len(pair[1]) - num_shared
    routing = [chosen[-num_tokens:][batch.shared.computed.cpu()] for chosen in reference.routing]
    with model.in_fp32(packs=True), replaying_routing(model.lm, routing):
        states = model.hidden_states(batch, causal=True)
    if excess := excess_error(relative_error(states[-num_own:], reference.states[-num_own:]), model.dtype):
        return f"with one, its outputs are {excess}"
    takes_prefixes = model.attention_kernel in (flash, matmul_attention)
    return attention_mismatch(model, model.attention_kernel, shares_prefixes=True) if takes_prefixes else None


def _head_mismatch(model: GritModel, text: Tokens) -> str | None:
    """Compare the chunked loss's logits with the stock model's, from the same hidden states. Return any mismatch."""
    outputs: list[Any] = []
    with model.precise_logits(), hooking({model.decoder: lambda _, __, output: outputs.append(output)}):
        stock = model.stock_logits(pack([text], model.device))
        with model.gathered_head():
            ours = model.head(outputs[0].last_hidden_state[0])
    excess = excess_error(relative_error(centred(ours), centred(stock)), model.dtype)
    return excess and f"those of its head alone are {excess}"
