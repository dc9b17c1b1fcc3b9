"""Supervised fine-tuning (SFT): the next-token loss of the replies in conversations, with optional NEFTune noise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.samplers import ConversationBatch, ConversationSampler
from adaptgrit.kernels.placement import to_device
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.base import Evaluation, Objective, StepSize
from adaptgrit.objectives.evaluator import EvalRunner, HeldOutSequences, evaluate_loss
from adaptgrit.objectives.runner import LmLoss, TrainRunner


def noisy_embeddings(model: GritModel, lengths: Sequence[int], alpha: float) -> AbstractContextManager[object]:
    """Add noise to one micro-batch's embeddings, of up to alpha / sqrt(sequence length * hidden size)."""
    if not alpha or not lengths:
        return nullcontext()

    def add_noise(embedding: object, inputs: object, states: torch.Tensor) -> torch.Tensor:
        bounds = (alpha / np.sqrt(np.array(lengths) * states.shape[-1])).astype(np.float32)
        spread = np.repeat(bounds, lengths)[None, :, None] if model.packs_sequences else bounds[:, None, None]
        noise = torch.empty_like(states, dtype=torch.float32).uniform_(-1, 1).mul_(to_device(spread, states.device))
        return (states + noise).to(states.dtype)

    return model.lm.get_input_embeddings().register_forward_hook(add_noise)


class Sft(Objective):
    name = "sft"
    plan_key = "language"
    seed_word = "score"
    loss_name = "loss_gen"
    title = "SFT loss"
    task = "lm_loss"
    sequence_kinds = ("conversations",)
    length_flags = ("generative_max_len",)
    metric_titles = MappingProxyType({"loss_gen": "Reply loss"})
    ratio_name = "grad_ratio"

    @property
    def is_enabled(self) -> bool:
        return self.config.objective.generates

    @property
    def weight(self) -> float:
        return self.config.objective.gen_weight

    @property
    def is_balanced(self) -> bool:
        return self.config.objective.balances

    def sampler(self, corpus: Corpus) -> ConversationSampler:
        return ConversationSampler(corpus, self.config)

    def backward(self, runner: TrainRunner, batch: ConversationBatch) -> torch.Tensor:
        """Run SFT alone. Where retention shares its micro-batches, the step takes `lm_loss` from both instead."""
        neftune = partial(noisy_embeddings, runner.model, alpha=self.config.objective.neftune_noise_alpha)
        return runner.backward_lm_losses([self.lm_loss(batch)], around_forward=neftune)[0]

    def lm_loss(self, batch: ConversationBatch) -> LmLoss:
        options = self.config.objective
        num_supervised = sum(int(tokens.mask.sum()) for tokens in batch.sequences)
        # As in GritLM, "token" sums the loss over a conversation's tokens, and averages over conversations.
        divisor = batch.num_conversations if options.loss_gen_type == "token" else num_supervised
        return LmLoss(batch.sequences, divisor)

    def assumed_step_size(self) -> StepSize:
        batch_size, length = self.config.batch.conversations_per_step, self.config.batch.generative_max_len
        return StepSize(length, batch_size * length, (batch_size,))

    def evaluate(self, runner: EvalRunner, corpus: Corpus) -> Evaluation:
        if not corpus.count("conversations"):
            return Evaluation()
        loss = evaluate_loss(runner, HeldOutSequences.of(corpus, "conversations").windows())

        def rows() -> Iterator[dict[str, Any]]:
            entries = [(part, entry) for part in corpus.parts for entry in part.conversations]
            grouped = loss.grouped([entry["count"] for _, entry in entries])
            for (part, entry), total, count in zip(entries, grouped.sums, grouped.weights, strict=True):
                yield part.locate(entry) | {"loss": float(total / count), "tokens": int(count)}

        return Evaluation({"loss_gen": loss}, rows=rows)

    @classmethod
    def checkpoint_score(cls, scores: Mapping[str, float], first_scores: Mapping[str, float]) -> float:
        """A fall of 1% of the first held-out loss weighs as much as a point of nDCG@10."""
        return -scores.get("loss_gen", 0.0) / (first_scores.get("loss_gen") or 1.0)
