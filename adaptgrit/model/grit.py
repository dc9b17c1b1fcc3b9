"""One causal language model that computes both embeddings and the language-modelling loss."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from adaptgrit.config.settings import Pooling
from adaptgrit.dataset.prefixes import prefixes_worth_sharing, split_by_prefix
from adaptgrit.dataset.tokens import PackedBatch, Tokens, split_by_budget
from adaptgrit.kernels.attention import FLASH_MOST_SEQUENCES, Kernel, Visibility, flash, per_sequence
from adaptgrit.kernels.cross_entropy import (
    SoftmaxLoss,
    chunked_cross_entropy,
    divergence_loss,
    rows_per_scoring_chunk,
    softmax_loss,
    token_losses,
)
from adaptgrit.kernels.lora_linear import OperandCache
from adaptgrit.kernels.shared_attention import copy_rows
from adaptgrit.model.attention import PACKED_ATTENTION, Packing, chunk_size_of, run_sequences_apart
from adaptgrit.model.base.architecture import find_blocks, find_decoder, find_mixers
from adaptgrit.model.fastpaths.fusion import Fusion
from adaptgrit.model.patching import Forward, replace_forwards, with_config
from adaptgrit.model.precision import computing_in_fp32, linears_in_fp32
from adaptgrit.retrieval.late_interaction import quantise_states
from adaptgrit.system.sharding import ShardedMatrix

# What a forward pass computes: a vector for each sequence, or the next-token loss of the supervised tokens.
Task = Literal["embed", "lm_loss"]
# Takes some rows of logits and as many rows of targets, and returns a row for each.
ScoreRows = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
INT8_MATMULS = "int8 matmuls"
_LOGIT_SETTINGS = ("logit_scale", "output_multiplier", "logits_scaling", "final_logit_softcapping")


class GritModel(nn.Module):
    """Wraps a stock transformers model. What a call computes, and its direction of attention, are arguments.

    It starts on the plain paths: stock attention over padded rows, and full logits. The self-tests in `fastpaths`
    turn on the faster ones, once, after checking each against these.
    """

    def __init__(self, lm: PreTrainedModel, pooling: Pooling, embeds_causally: bool, dtype: torch.dtype) -> None:
        super().__init__()
        # The base stays in evaluation mode, so that its own dropout (GPT-2 has some) never runs.
        self.lm = lm.eval()
        self.pooling = pooling
        self.embeds_causally = embeds_causally
        self.dtype = dtype
        self.device: torch.device = lm.get_input_embeddings().weight.device
        self.config = lm.config.get_text_config()
        self.uses_chunked_loss = False
        self.can_share_prefixes = False
        self.sharded_head: ShardedMatrix | None = None
        # The LM head's trainable parameters, if it has any.
        self.head_parameters: list[torch.Tensor] = []
        self.attention_kernel: Kernel = per_sequence
        self.loss_kernel: SoftmaxLoss = softmax_loss
        self.operands = OperandCache()
        # The name of the kernel that runs each fused part.
        self.fused: dict[str, str] = {}
        self._fusions: list[tuple[str, dict[nn.Module, Forward | None]]] = []
        self.config.stock_attention = self.config._attn_implementation
        self._takes_positions = "position_ids" in inspect.signature(self.decoder.forward).parameters
        # A hybrid's layers that mix tokens without attention.
        self.mixers = [mixer for block in find_blocks(lm).values() for mixer in find_mixers(block)]
        replace_forwards({mixer: partial(run_sequences_apart, mixer, mixer.forward) for mixer in self.mixers})
        self._chunk_size = chunk_size_of(self.mixers)
        # Decoding gives the head a slice of the states, for which a CPU copies the whole head once for each row.
        lm.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].flatten().view_as(inputs[0]))

    @property
    def decoder(self) -> PreTrainedModel:
        """The text model, without the LM head or any multimodal wrapper."""
        return find_decoder(self.lm)

    @property
    def packs_sequences(self) -> bool:
        """Whether a batch runs as one row of sequences laid end to end, rather than as padded rows."""
        return self.config._attn_implementation == PACKED_ATTENTION

    def set_packing(self, packs: bool) -> None:
        """Choose between packed and padded batches. No other thread may use the model meanwhile."""
        self.config._attn_implementation = PACKED_ATTENTION if packs else self.config.stock_attention

    def fuse(self, fusion: Fusion) -> None:
        """Run one part of the model, such as its norms, through a fused kernel."""
        self._fusions.append((fusion.part, replace_forwards(fusion.forwards)))
        self.fused[fusion.part] = fusion.name

    def unfuse(self, num_kept: int = 0) -> None:
        """Undo all the fusions but the first `num_kept`."""
        while len(self._fusions) > num_kept:
            part, before = self._fusions.pop()
            replace_forwards(before)
            del self.fused[part]

    @contextmanager
    def plain_path(self, packs: bool = False) -> Iterator[None]:
        """Within the block, run without fused kernels. No other thread may use the model meanwhile."""
        with ExitStack() as stack:
            for _, before in reversed(self._fusions):
                stack.callback(replace_forwards, replace_forwards(before))
            stack.callback(self.set_packing, self.packs_sequences)
            stack.callback(setattr, self, "attention_kernel", self.attention_kernel)
            self.set_packing(packs)
            self.attention_kernel = per_sequence
            yield

    @contextmanager
    def in_fp32(self, packs: bool = False) -> Iterator[None]:
        """Within the block, run the plain path in fp32 on the same weights."""
        widening = nullcontext() if self.dtype == torch.float32 else computing_in_fp32(self.decoder)
        with self.plain_path(packs), self.precise_logits(), widening:
            yield

    @property
    def uses_int8(self) -> bool:
        return "matmul" in self.fused

    def in_int8(self) -> AbstractContextManager[None]:
        """Within the block, multiply the base in int8 if that is on. Elsewhere the model is the one that is merged."""
        return self.operands.in_int8() if self.uses_int8 else nullcontext()

    def with_embedding(self, pooling: Pooling, embeds_causally: bool) -> Self:
        """Return a model with the same weights that embeds in another way."""
        other = copy.copy(self)
        other.pooling, other.embeds_causally = pooling, embeds_causally
        return other

    def unpacked_lm(self) -> PreTrainedModel:
        """Return the language model for callers that use padding masks and a key-value cache, as decoding does."""
        return with_config(self.lm, _attn_implementation=self.config.stock_attention)

    @property
    def fast_paths(self) -> dict[str, str]:
        """The names of the fast paths that are on, by the part of the model that each runs."""
        batches = {"batches": "packed batches"} if self.packs_sequences else {}
        loss = {"loss": "chunked loss"} if self.uses_chunked_loss else {}
        prefixes = {"prefixes": "shared prefixes"} if self.can_share_prefixes else {}
        return batches | loss | prefixes | self.fused

    @property
    def can_run_concurrently(self) -> bool:
        """Whether packed micro-batches may overlap. Dynamic RoPE and LongRoPE change buffers with the length."""
        return self.packs_sequences and self._rope_settings.keys().isdisjoint({"dynamic", "longrope"})

    @property
    def _rope_settings(self) -> dict[str | None, dict[str, Any]]:
        """RoPE's settings, by `rope_type`. Some families have a set for each kind of layer."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return {each.get("rope_type"): each for each in (rope, *rope.values()) if isinstance(each, dict)}

    def shares_prefixes_in(self, task: Task) -> bool:
        """Whether a prefix's states are the same in every sequence, which they are under causal attention only."""
        return self.can_share_prefixes and (task == "lm_loss" or self.embeds_causally)

    def prefixes_to_share(self, sequences: Sequence[Tokens], task: Task) -> list[int]:
        """Return the lengths of the prefixes that need not be computed again, if that is exact here and worth it."""
        return prefixes_worth_sharing(sequences) if self.shares_prefixes_in(task) else []

    def split(self, sequences: Sequence[Tokens], max_tokens: int, shares_prefixes: bool = False) -> list[list[int]]:
        """Divide sequences into micro-batches of at most `max_tokens`. Return the sequences' indices for each.

        With `shares_prefixes` they are for `pack_sharing`, and a prefix counts once in each.
        """
        if shares_prefixes:
            # Pooling then takes a weight for each sequence and token, so their number is limited under any kernel.
            return split_by_prefix(sequences, max_tokens, FLASH_MOST_SEQUENCES)
        # LongRoPE switches frequencies for the whole micro-batch once any position is past the original context.
        alone_above = self._rope_settings.get("longrope", {}).get("original_max_position_embeddings")
        max_sequences = FLASH_MOST_SEQUENCES if self.attention_kernel is flash else None
        lengths = [self._in_whole_chunks(len(tokens)) for tokens in sequences]
        return split_by_budget(lengths, max_tokens, not self.packs_sequences, alone_above, max_sequences)

    def padded_size(self, sequences: Sequence[Tokens], indices: Sequence[int]) -> int:
        """Count the tokens that the micro-batch of these `indices` runs, padding included."""
        lengths = [self._in_whole_chunks(len(sequences[index])) for index in indices]
        return sum(lengths) if self.packs_sequences else max(lengths) * len(lengths)

    def dummy_sequences(self, num_tokens: int, length: int) -> list[Tokens]:
        """Return the micro-batch of `num_tokens`, in sequences of up to `length`, that takes the most memory."""
        length = self._in_whole_chunks(length)
        num_whole, rest = divmod(max(num_tokens, length), length)
        lengths = [length] * num_whole + ([rest] if rest and self.packs_sequences else [])
        return [Tokens(np.zeros(size, np.int32), np.ones(size, bool)) for size in lengths]

    def _in_whole_chunks(self, length: int) -> int:
        """Return the length that a sequence counts for. A hybrid's mixers pad each one to whole chunks."""
        return -(-length // self._chunk_size) * self._chunk_size

    def forward(self, batch: PackedBatch, task: Task, top_tokens: torch.Tensor | None = None) -> torch.Tensor:
        """Return unit vectors [num_sequences, dim], or the cross-entropy summed over supervised tokens, in fp32.

        Given another model's `top_tokens` for the last so many of `batch.predicting`, return two sums instead: the
        cross-entropy of the other tokens, and the KL divergence from that model on these.
        """
        if task == "embed":
            return pool(self.hidden_states(batch, self.embeds_causally), batch, self.pooling)
        if not self.uses_chunked_loss:
            return self._lm_losses(
                self.stock_logits(batch)[batch.predicting].float(), batch, top_tokens, _loss_of_logits
            )
        hidden = self._predicting_states(batch)
        with self.gathered_head():
            return self._lm_losses(hidden, batch, top_tokens, self.chunked_loss)

    @staticmethod
    def _lm_losses(
        rows: torch.Tensor, batch: PackedBatch, top_tokens: torch.Tensor | None, loss_of: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        targets = batch.ids[batch.predicting + 1]
        if top_tokens is None:
            return loss_of(rows, targets)
        supervised, retained = rows.split([len(rows) - len(top_tokens), len(top_tokens)])
        cross_entropy = loss_of(supervised, targets[: len(supervised)])
        return torch.stack([cross_entropy, loss_of(retained, top_tokens, divergence_loss)])

    def chunked_loss(
        self, hidden: torch.Tensor, targets: torch.Tensor, kernel: SoftmaxLoss | None = None
    ) -> torch.Tensor:
        """Return the summed cross-entropy of hidden states, or the `kernel`'s loss. A sharded head must be gathered."""
        vocab_size, kernel = self.config.vocab_size, kernel or self.loss_kernel
        return chunked_cross_entropy(hidden, targets, self.head, vocab_size, self.head_parameters, kernel)

    @torch.no_grad()
    def score_replies(self, batch: PackedBatch, score: ScoreRows, targets: torch.Tensor) -> torch.Tensor:
        """Return `score(logits, targets)` for the supervised tokens. `targets` and the result have a row for each."""
        size = rows_per_scoring_chunk(self.config.vocab_size, self.device)
        if not self.uses_chunked_loss:
            chunks = zip(self.stock_logits(batch)[batch.predicting].split(size), targets.split(size), strict=True)
            return torch.cat([score(logits, rows) for logits, rows in chunks])
        hidden = self._predicting_states(batch)
        with self.gathered_head():
            chunks = zip(hidden.split(size), targets.split(size), strict=True)
            return torch.cat([score(self.head(states), rows) for states, rows in chunks])

    def sequence_losses(self, batch: PackedBatch) -> torch.Tensor:
        """Return each sequence's cross-entropy, summed over its supervised tokens, in fp64 on the CPU."""
        rows = batch.predicting
        losses = self.score_replies(batch, token_losses, batch.ids[rows + 1])
        by_token = torch.zeros(len(batch.ids), dtype=torch.float64).index_copy_(0, rows.cpu(), losses.cpu().double())
        return torch.stack([sequence.sum() for sequence in by_token.split(batch.lengths)])

    def hidden_states(self, batch: PackedBatch, causal: bool) -> torch.Tensor:
        """Return the last layer's states, [num_tokens, dim]. A shared prefix has its rows once."""
        return self._run(self.decoder, "last_hidden_state", batch, causal)

    def vectors_and_states(self, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each sequence's unit vector, and the int8 state of each token for late interaction, on the CPU."""
        hidden = self.hidden_states(batch, self.embeds_causally)
        states = quantise_states(hidden)
        if batch.shared:
            states = states[batch.shared.rows]
        return pool(hidden, batch, self.pooling).cpu(), states.cpu()

    def _predicting_states(self, batch: PackedBatch) -> torch.Tensor:
        hidden = self.hidden_states(batch, causal=True)
        if batch.shared:
            return copy_rows(hidden, batch.shared.rows[batch.predicting])
        return hidden.index_select(0, batch.predicting)

    def stock_logits(self, batch: PackedBatch) -> torch.Tensor:
        """Return the logits of every token, [num_tokens, vocab_size], from the stock model's own forward pass."""
        head = self.lm.get_output_embeddings()
        # A sharded head is gathered only after the decoder has run, since a tied embedding releases it.
        with ExitStack() as stack, head.register_forward_pre_hook(lambda *_: stack.enter_context(self.gathered_head())):
            return self._run(self.lm, "logits", batch, causal=True)

    def gathered_head(self) -> AbstractContextManager[None]:
        """Hold the whole LM head within the block, if it is sharded."""
        return self.sharded_head.gathered() if self.sharded_head else nullcontext()

    @property
    def adjusts_logits(self) -> bool:
        """Whether the model's config declares a scale or a cap for the logits."""
        return any(getattr(self.config, name, None) for name in _LOGIT_SETTINGS)

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits of hidden states. Those that are scaled or capped are in fp32."""
        logits = self.lm.get_output_embeddings()(hidden.to(self.dtype))
        scale, multiplier, divisor, cap = (getattr(self.config, name, None) for name in _LOGIT_SETTINGS)
        if scale or multiplier:
            logits = logits.float().mul_(scale or multiplier)
        if divisor:
            logits = logits.float().div_(divisor)
        if cap:
            logits = torch.tanh(logits.float() / cap) * cap
        return logits

    def precise_logits(self) -> AbstractContextManager[None]:
        """Compute logits in fp32 within the block, for comparisons.

        Logits can share an offset in the hundreds, beside which 16 bits keep little of their differences.
        """
        return linears_in_fp32([self.lm.get_output_embeddings()])

    def packing(self, batch: PackedBatch, causal: bool) -> Packing:
        return Packing(Visibility(batch.lengths, batch.boundaries, causal), self.attention_kernel, batch.shared)

    def run_packed(self, module: nn.Module, batch: PackedBatch, packing: Packing) -> Any:
        ids, positions = batch.ids, batch.positions
        if batch.shared:
            ids, positions = ids[batch.shared.computed], positions[batch.shared.computed]
        return module(input_ids=ids[None], position_ids=positions[None], use_cache=False, packing=packing)

    def _run(self, module: nn.Module, output: str, batch: PackedBatch, causal: bool) -> torch.Tensor:
        """Run the decoder or the whole model. Return the field named `output`, such as "logits", without padding."""
        assert not batch.shared or (causal and self.packs_sequences)
        if self.packs_sequences:
            return self.run_packed(module, batch, self.packing(batch, causal))[output].squeeze(0)
        flat = {"input_ids": batch.ids, "attention_mask": torch.ones_like(batch.ids)}
        if self._takes_positions:
            flat["position_ids"] = batch.positions
        inputs = {name: pad_sequence(list(flat[name].split(batch.lengths)), batch_first=True) for name in flat}
        if not causal and len(set(batch.lengths)) == 1 and self._takes_positions:
            # With nothing to mask, transformers may skip the mask, and some attention layers then turn causal.
            inputs = {name: F.pad(rows, (0, 1)) for name, rows in inputs.items()}
        # Stock attention takes its direction from the config, which says causal.
        directed = module if causal else with_config(module, is_causal=False)
        padded = directed(**inputs, use_cache=False)[output]
        return torch.cat([row[:length] for row, length in zip(padded.unbind(), batch.lengths, strict=True)])


def _loss_of_logits(logits: torch.Tensor, targets: torch.Tensor, kernel: SoftmaxLoss | None = None) -> torch.Tensor:
    """As `GritModel.chunked_loss`, for a model whose logits are all in memory."""
    if kernel is None:
        return F.cross_entropy(logits, targets, reduction="sum")
    return chunked_cross_entropy(logits, targets, torch.clone, logits.shape[1], kernel=kernel)


def pool(hidden: torch.Tensor, batch: PackedBatch, method: Pooling) -> torch.Tensor:
    """Pool hidden states of [num_tokens, dim] into fp32 unit vectors of [num_sequences, dim].

    The weighted sum is not divided by the total weight, because normalising gives the same vector as for the mean.
    """
    weights = _token_weights(batch, method).float()
    if batch.shared:
        by_sequence = weights.new_zeros(len(batch.lengths), len(hidden))
        by_sequence[(batch.positions == 0).cumsum(0) - 1, batch.shared.rows] = weights
        return F.normalize(by_sequence @ hidden.float(), dim=-1)
    # A sum per sequence is deterministic on CUDA, which index_add is not.
    sums = [states.sum(0) for states in (hidden.float() * weights[:, None]).split(batch.lengths)]
    return F.normalize(torch.stack(sums), dim=-1)


def truncate_vectors(vectors: torch.Tensor, dim: int | None) -> torch.Tensor:
    """Keep the first `dim` dimensions of each vector and normalise it again. None keeps the vectors as they are."""
    return vectors if dim is None else F.normalize(vectors[:, :dim], dim=-1)


def _token_weights(batch: PackedBatch, method: Pooling) -> torch.Tensor:
    """Return each token's weight in its sequence's pooled vector."""
    starts = batch.positions == 0
    if method == "mean":
        return batch.mask
    if method == "weightedmean":
        return batch.mask * (batch.positions + 1)
    if method == "lasttoken":
        return starts.roll(-1)
    # cls is the first token after the instruction.
    return batch.mask & (starts | ~batch.mask.roll(1))
