"""Start-up probes, run on a few tokens of the real model.

They check that the plain path (the stock model with no fast path enabled) is sound, and that each fast path matches it.
"""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from adaptgrit.adapters.layers import Adapters
from adaptgrit.dataset.batching.packing import PackedBatch, pack
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError, summarise
from adaptgrit.kernels.tiling import TILE_TOKENS
from adaptgrit.model.agreement import MAX_NOISE_FACTOR, TOLERANCES, centred, failure_of, relative_error
from adaptgrit.model.checkpointing import activation_checkpointing
from adaptgrit.model.fastpaths.kernel_probes import turn_on_attention_kernel, turn_on_fusions, turn_on_loss_kernel
from adaptgrit.model.grit import GritModel
from adaptgrit.pretrained.architecture import find_blocks, find_mixers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reference:
    """The plain path's hidden states for a batch, keyed by whether attention is causal."""

    batch: PackedBatch
    states: dict[bool, torch.Tensor]
    tolerance: float

    def error(self, model: GritModel) -> float:
        """Return the largest relative error of the model's hidden states against the reference."""
        return max(relative_error(model.hidden_states(self.batch, causal), x) for causal, x in self.states.items())

    def mismatch(self, model: GritModel) -> str | None:
        """Describe the error if it exceeds the tolerance. Otherwise return None."""
        return f"its outputs change by {error:.1e}" if (error := self.error(model)) > self.tolerance else None


@torch.no_grad()
def probe_model(model: GritModel, adapters: Adapters, texts: list[Tokens], bidirectional: bool) -> None:
    """Refuse a model that cannot be trained exactly, and turn on each fast path that agrees with the plain one."""
    name, reference = type(model.lm).__name__, _check_plain_path(model, adapters, texts, bidirectional)
    turn_on_fusions(model, reference.batch, partial(reference.mismatch, model))
    model.set_packing(True)
    if failure := failure_of(lambda: _packing_failure(model, reference)):
        model.set_packing(False)
        logger.warning("%s runs on padded batches, sorted by length, because %s.", name, failure)
    else:
        turn_on_attention_kernel(model, partial(reference.mismatch, model))
    failure = failure_of(lambda: _head_mismatch(model, reference.batch))
    model.uses_chunked_loss = failure is None
    if failure:
        logger.warning("%s computes full logits, which takes more memory, because %s.", name, failure)
    else:
        turn_on_loss_kernel(model)
    logger.info("Fast paths: %s.", ", ".join(model.fast_paths.values()) or "none")


def _check_plain_path(model: GritModel, adapters: Adapters, texts: list[Tokens], bidirectional: bool) -> _Reference:
    """Raise `InputError` if the stock model is unfit for training. Return the reference for the fast paths."""
    name, batch, rounding = type(model.lm).__name__, pack(texts, model.device), TOLERANCES[model.dtype]
    try:
        _check_adapters_run(model, adapters, batch)
        _check_directions(model, texts[0], bidirectional)
        causal_modes = [True, False] if bidirectional else [True]
        alone = {causal: _run_alone(model, texts, causal) for causal in causal_modes}
        noise = _Reference(batch, alone, rounding).error(model)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"{name} fails its start-up probe: {summarise(error)}.\nChoose another base model.") from error
    # A model that amplifies rounding has its fast paths judged by its own noise, unless that is beyond all bounds.
    if noise > MAX_NOISE_FACTOR * rounding:
        remedy = "Choose another base model"
        if model.dtype != torch.float32:
            remedy += ", or --dtype fp32"
        raise InputError(f"{name} cannot run texts in a batch: padded, its outputs change by {noise:.1e}.\n{remedy}.")
    return _Reference(batch, alone, max(rounding, 2 * noise))


@torch.no_grad()
def probe_tiling(model: GritModel, texts: list[Tokens]) -> None:
    """Raise `InputError` if sequence tiling changes the model's outputs.

    Tiling is correct only if the MLPs and norms treat each token independently. It is the last memory strategy to be
    tried, so there is nothing to fall back on.
    """
    batch = pack(texts * (1 + TILE_TOKENS // sum(map(len, texts))), model.device)
    reference = _Reference(batch, {True: model.hidden_states(batch, causal=True)}, TOLERANCES[model.dtype])
    with activation_checkpointing(model, "offload"):
        failure = failure_of(lambda: reference.mismatch(model))
    if failure:
        raise InputError(
            f"{type(model.lm).__name__} fits only if it runs in tiles, and then {failure}.\n"
            "Use shorter sequences, or a larger device."
        )


def _run_alone(model: GritModel, texts: list[Tokens], causal: bool) -> torch.Tensor:
    """Return the texts' hidden states, concatenated. Each text runs separately, so no padding or packing is used."""
    return torch.cat([model.hidden_states(pack([tokens], model.device), causal) for tokens in texts])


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
            "Use --dtype bf16 or fp32; if that fails too, the weights are damaged."
        )


def _check_directions(model: GritModel, text: Tokens, bidirectional: bool) -> None:
    """Raise `InputError` unless attention is causal and, if `bidirectional`, can also see later tokens.

    The test changes the second half of a text, and measures how far the first half's hidden states move.
    """
    name, kept = type(model.lm).__name__, len(text) // 2
    other_ending = Tokens(np.concatenate([text.ids[:kept], text.ids[: len(text) - kept]]), text.mask)

    def influence_of_ending(causal: bool) -> float:
        # The short row forces a padding mask, without which an encoder can pass for causal.
        batches = [pack([tokens, Tokens(text.ids[:1], text.mask[:1])], model.device) for tokens in (other_ending, text)]
        return relative_error(*(model.hidden_states(batch, causal)[:kept] for batch in batches))

    noise = influence_of_ending(causal=True)
    if noise > TOLERANCES[model.dtype]:
        raise InputError(
            f"{name} is not causal: its tokens see the ones after them.\nChoose a decoder-only base model."
        )
    if bidirectional and influence_of_ending(causal=False) <= max(2 * noise, 1e-6):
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


def _packing_failure(model: GritModel, reference: _Reference) -> str | None:
    """Run a packed batch. Return why the model cannot use packing, or None if it matches the reference."""
    if obstacle := packing_obstacle(model):
        return obstacle
    layer_types = getattr(model.config, "layer_types", None)
    packing = model.packing(reference.batch, causal=True)
    model.run_packed(model.decoder, reference.batch, packing)
    if unaware := [mixer for mixer in model.mixers if mixer not in packing.mixers_seen]:
        return f"it does not pass sequence boundaries to {type(unaware[0]).__name__}"
    has_window = "sliding_attention" in layer_types if layer_types else getattr(model.config, "sliding_window", None)
    if has_window and not packing.windows_seen:
        return "it does not pass its sliding window to a custom attention function"
    failure = reference.mismatch(model)
    return f"packed, {failure}" if failure else None


def _head_mismatch(model: GritModel, batch: PackedBatch) -> str | None:
    """Compare the chunked loss's logits with the stock model's. Return the mismatch, or None if they agree."""
    with model.precise_logits():
        hidden = model.hidden_states(batch, causal=True)
        with model.gathered_head():
            ours = model.head(hidden)
        error = relative_error(centred(ours), centred(model.stock_logits(batch)))
    return f"its own differ from its head's by {error:.1e}" if error > TOLERANCES[model.dtype] / 4 else None
