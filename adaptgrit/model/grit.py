"""One causal language model that embeds and scores packed batches."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from adaptgrit.config.settings import Pooling
from adaptgrit.dataset.batching.packing import PackedBatch, split_by_budget
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.sharding import ShardedMatrix
from adaptgrit.kernels.attention import FLASH_MOST_SEQUENCES, Kernel, Visibility, flash, per_sequence
from adaptgrit.kernels.cross_entropy import LOGITS_PER_CHUNK, chunked_cross_entropy
from adaptgrit.model.attention import PACKED_ATTENTION, Packing
from adaptgrit.model.fastpaths.fusion import Fusion
from adaptgrit.model.pooling import pool

Task = Literal["embed", "score"]
_HEAD_ROWS_PER_CHUNK = 4096


class GritModel(nn.Module):
    """Starts on the plain paths, stock attention over padded rows and stock logits; `probes` turns on the fast ones."""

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
        self.sharded_head: ShardedMatrix | None = None
        # What is trained in the head, if anything.
        self.head_parameters: list[torch.Tensor] = []
        self.attention_kernel: Kernel = per_sequence
        # The name of the kernel that runs each fused part.
        self.fused: dict[str, str] = {}
        self._stock_attention = self.config._attn_implementation
        self._takes_positions = "position_ids" in inspect.signature(lm.base_model.forward).parameters
        self._direction_lock = threading.Lock()

    @property
    def packs_sequences(self) -> bool:
        return self.config._attn_implementation == PACKED_ATTENTION

    def set_packing(self, packs: bool) -> None:
        self.config._attn_implementation = PACKED_ATTENTION if packs else self._stock_attention

    def fuse(self, fusion: Fusion) -> None:
        fusion.install()
        self.fused[fusion.part] = fusion.name

    def unfuse(self) -> None:
        for module in self.lm.base_model.modules():
            vars(module).pop("forward", None)
        self.fused.clear()

    @property
    def fast_paths(self) -> dict[str, str]:
        """In words, by the part that each runs."""
        batches = {"batches": "packed batches"} if self.packs_sequences else {}
        return batches | ({"loss": "chunked loss"} if self.uses_chunked_loss else {}) | self.fused

    @property
    def shares_no_state(self) -> bool:
        """Between passes. Stock attention's direction is in the config, and some rotations change with the length."""
        return self.packs_sequences and self._rotations.keys().isdisjoint({"dynamic", "longrope"})

    @property
    def _rotations(self) -> dict[str | None, dict[str, Any]]:
        """RoPE's settings by their type. Some families have a set for each kind of layer."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return {each.get("rope_type"): each for each in (rope, *rope.values()) if isinstance(each, dict)}

    def split(self, sequences: Sequence[Tokens], budget: int) -> list[list[int]]:
        """Divide sequences into forward passes of at most `budget` tokens."""
        # LongRoPE switches frequencies for the whole pass once any position is past the original context.
        alone_above = self._rotations.get("longrope", {}).get("original_max_position_embeddings")
        most = FLASH_MOST_SEQUENCES if self.attention_kernel is flash else None
        return split_by_budget(
            [len(tokens) for tokens in sequences], budget, not self.packs_sequences, alone_above, most
        )

    def padded_size(self, sequences: Sequence[Tokens], group: Sequence[int]) -> int:
        """Its tokens, with any padding."""
        lengths = [len(sequences[index]) for index in group]
        return sum(lengths) if self.packs_sequences else max(lengths) * len(lengths)

    def filler(self, num_tokens: int, length: int) -> list[Tokens]:
        """The costliest pass of this size whose sequences are at most `length` long."""
        num_whole, rest = divmod(num_tokens, length)
        lengths = [length] * num_whole + [rest] * (rest > 0 and self.packs_sequences)
        return [Tokens(np.zeros(size, np.int32), np.ones(size, bool)) for size in lengths]

    def forward(self, batch: PackedBatch, task: Task) -> torch.Tensor:
        """Unit vectors [num_sequences, dim], or the cross-entropy summed over supervised tokens. Both are fp32."""
        if task == "embed":
            return pool(self.hidden_states(batch, self.embeds_causally), batch, self.pooling)
        rows, targets = batch.predicting, batch.ids[batch.predicting + 1]
        if not self.uses_chunked_loss:
            return F.cross_entropy(self.stock_logits(batch)[rows].float(), targets, reduction="sum")
        hidden = self.hidden_states(batch, causal=True).index_select(0, rows)
        with self.gathered_head():
            return chunked_cross_entropy(hidden, targets, self.head, self.config.vocab_size, self.head_parameters)

    def token_losses(self, batch: PackedBatch) -> torch.Tensor:
        """The cross-entropy of each supervised token, in order. For scoring, without gradients."""
        rows, targets = batch.predicting, batch.ids[batch.predicting + 1]
        if not self.uses_chunked_loss:
            return F.cross_entropy(self.stock_logits(batch)[rows].float(), targets, reduction="none")
        size = max(1, LOGITS_PER_CHUNK // self.config.vocab_size)
        chunks = zip(self.hidden_states(batch, causal=True)[rows].split(size), targets.split(size), strict=True)
        return torch.cat([F.cross_entropy(self.head(states), ids, reduction="none") for states, ids in chunks])

    def hidden_states(self, batch: PackedBatch, causal: bool) -> torch.Tensor:
        """The last layer's states, [num_tokens, dim]."""
        return self._run(self.lm.base_model, "last_hidden_state", batch, causal)

    def stock_logits(self, batch: PackedBatch) -> torch.Tensor:
        with ExitStack() as stack:
            # Only once the decoder has run, which releases a matrix that the embedding shares.
            hook = self.lm.get_output_embeddings().register_forward_pre_hook(
                lambda *_: stack.enter_context(self.gathered_head())
            )
            stack.enter_context(hook)
            return self._run(self.lm, "logits", batch, causal=True)

    def gathered_head(self) -> AbstractContextManager[None]:
        return self.sharded_head.gathered() if self.sharded_head else nullcontext()

    def head(self, hidden: torch.Tensor) -> torch.Tensor:
        """fp32 logits, scaled and capped in the ways that transformers' configs declare."""
        logits = self.lm.get_output_embeddings()(hidden.to(self.dtype)).float()
        if factor := getattr(self.config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    @contextmanager
    def precise_logits(self) -> Iterator[None]:
        """For comparisons. Logits can share an offset in the hundreds, beside which 16 bits keep little of them."""
        head = self.lm.get_output_embeddings()
        head.forward = partial(_linear_in_fp32, head)
        try:
            yield
        finally:
            del head.forward

    def packing(self, batch: PackedBatch, causal: bool) -> Packing:
        return Packing(Visibility(batch.lengths, batch.boundaries, causal), self.attention_kernel)

    def run_packed(self, module: nn.Module, batch: PackedBatch, packing: Packing) -> Any:
        return module(input_ids=batch.ids[None], position_ids=batch.positions[None], use_cache=False, packing=packing)

    def _run(self, module: nn.Module, output: str, batch: PackedBatch, causal: bool) -> torch.Tensor:
        if self.packs_sequences:
            return self.run_packed(module, batch, self.packing(batch, causal))[output].squeeze(0)
        inputs = {"input_ids": batch.ids, "attention_mask": torch.ones_like(batch.ids)}
        if self._takes_positions:
            inputs["position_ids"] = batch.positions
        inputs = {
            name: pad_sequence(list(flat.split(batch.lengths)), batch_first=True) for name, flat in inputs.items()
        }
        if not causal and len(set(batch.lengths)) == 1 and self._takes_positions:
            # With nothing to mask, transformers may skip the mask, and some attention layers then turn causal.
            inputs = {name: F.pad(rows, (0, 1)) for name, rows in inputs.items()}
        with self._direction(causal):
            padded = module(**inputs, use_cache=False)[output]
        return torch.cat([row[:length] for row, length in zip(padded.unbind(), batch.lengths, strict=True)])

    @contextmanager
    def _direction(self, causal: bool) -> Iterator[None]:
        """Stock attention reads its direction from the config, which all threads share."""
        with self._direction_lock:
            self.config.is_causal = causal
            try:
                yield
            finally:
                self.config.is_causal = True


def _linear_in_fp32(head: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    pieces = [F.linear(hidden.float(), rows.float()) for rows in head.weight.split(_HEAD_ROWS_PER_CHUNK)]
    return torch.cat(pieces, dim=-1) if head.bias is None else torch.cat(pieces, dim=-1) + head.bias
