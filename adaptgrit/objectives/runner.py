"""Runs an objective's sequences through the model in micro-batches, on any number of ranks.

An objective says what its loss is. The runners here keep that within the memory plan, with the same result.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from adaptgrit.backends.devices import backend_of, seeded
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.world import World
from adaptgrit.kernels.divergence import top_tokens
from adaptgrit.model.grit import GritModel, ScoreRows
from adaptgrit.objectives.evaluator import Window
from adaptgrit.objectives.gradient_cache import backward_cached
from adaptgrit.objectives.microbatches import Microbatch, Microbatches, MicrobatchPlan
from adaptgrit.progress import Track

# Given the lengths of a micro-batch's sequences, returns a context for its forward pass.
AroundForward = Callable[[Sequence[int]], AbstractContextManager[object]]


@dataclass(frozen=True)
class TrainRunner:
    """Accumulates the gradient of one objective in one step, into the `.grad` of `parameters`."""

    model: GritModel
    world: World
    plan: MicrobatchPlan
    parameters: Sequence[torch.Tensor]
    # Multiplies the gradient: the objective's weight times the fp16 loss scale.
    scale: float
    # Identifies the run, the step and the objective, for seeding dropout and NEFTune. None if the run has neither.
    noise_seed: tuple[object, ...] | None

    def backward_lm_loss(
        self,
        sequences: Sequence[Tokens],
        divisor: float,
        around_forward: AroundForward = nullcontext,
        targets: Sequence[torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Backpropagate the supervised tokens' summed cross-entropy over `divisor`. Return this rank's share of it.

        With `targets`, which are another model's `top_tokens` for each sequence, the loss is the KL divergence instead.
        """
        batch = Microbatches(self.model, self.world, sequences)

        def forward(microbatch: Microbatch) -> torch.Tensor:
            top = None if targets is None else batch.pack_targets(targets, microbatch)
            with self._seeded(microbatch), around_forward([len(sequences[index]) for index in microbatch]):
                return self.model(batch.pack(microbatch), "lm_loss", top)

        microbatches, concurrency = batch.split_for(self.plan)
        forwards = [partial(forward, microbatch) for microbatch in batch.pad_across_ranks(microbatches)[0]]
        executor = backend_of(self.model.device).executor(concurrency, self.parameters)
        sums = executor.backward(forwards, [self.scale / divisor] * len(forwards))
        return torch.stack(sums).double().sum() / divisor

    def backward_embedding_loss(
        self, sequences: Sequence[Tokens], loss_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Backpropagate a loss of all the sequences' vectors, with gradient caching. Return this rank's share of it.

        Every rank computes the whole loss, which costs little beside the model and spares exchanging its gradient.
        """
        batch = Microbatches(self.model, self.world, sequences)

        def forward(microbatch: Microbatch) -> torch.Tensor:
            with self._seeded(microbatch):
                return batch.embed(microbatch)

        microbatches, concurrency = batch.split_for(self.plan)
        # The last micro-batches keep their activations. There is always room for those that run at one time.
        tokens_from_end = np.cumsum([batch.size(microbatch) for microbatch in reversed(microbatches)])
        num_kept = max(concurrency, int(np.sum(tokens_from_end <= self.plan.kept_tokens)))
        rerun, kept = batch.pad_across_ranks(microbatches[:-num_kept], microbatches[-num_kept:])
        loss = backward_cached(
            [partial(forward, microbatch) for microbatch in rerun],
            [partial(forward, microbatch) for microbatch in kept],
            lambda local_vectors: loss_of(batch.gather_rows(local_vectors, rerun + kept)),
            self.scale,
            backend_of(self.model.device).executor(concurrency, self.parameters),
            self.world.before_microbatch,
        )
        return loss if self.world.is_main else torch.zeros_like(loss)

    def _seeded(self, microbatch: Microbatch) -> AbstractContextManager[None]:
        """Seed the noise by the micro-batch alone, so that its second forward pass and a resumed run draw the same."""
        return seeded(self.model.device, *self.noise_seed, *microbatch[:1]) if self.noise_seed else nullcontext()


@dataclass(frozen=True)
class ValidationRunner:
    """The `EvalRunner` of a model in training. Each rank runs its share of a window, and all get every result."""

    model: GritModel
    world: World
    max_tokens: int
    # Returns the context in which the model runs, which applies the objective's memory strategy.
    running: Callable[[], AbstractContextManager[None]]
    track: Track

    def embed_window(self, window: Window) -> torch.Tensor:
        batch = Microbatches(self.model, self.world, window.sequences)
        return self._run(batch, batch.embed, window)

    def window_losses(self, window: Window) -> torch.Tensor:
        batch = Microbatches(self.model, self.world, window.sequences)

        def losses_of(microbatch: Microbatch) -> torch.Tensor:
            return self.model.sequence_losses(batch.pack(microbatch))[: len(microbatch), None]

        return self._run(batch, losses_of, window).squeeze(1)

    def predict(self, sequences: Sequence[Tokens]) -> list[torch.Tensor]:
        """Return the model's `top_tokens` for each sequence's supervised tokens."""
        no_targets = [torch.empty(tokens.num_predicted, 0) for tokens in sequences]
        return self.score_replies(sequences, lambda logits, _: top_tokens(logits), no_targets)

    def score_replies(
        self, sequences: Sequence[Tokens], score: ScoreRows, targets: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Return each sequence's `score(logits, targets)`. Both have a row for each of its supervised tokens."""
        batch, counts = Microbatches(self.model, self.world, sequences), [len(rows) for rows in targets]
        (microbatches,) = batch.pad_across_ranks(batch.split_local(self.max_tokens))
        with self.running():
            rows = [
                self.model.score_replies(batch.pack(each), score, batch.pack_targets(targets, each)).cpu()
                for each in microbatches
            ]
        places = torch.arange(sum(counts)).split(counts)
        own = torch.cat([places[0][:0], *(places[index] for microbatch in microbatches for index in microbatch)])
        return list(self.world.join_rows(torch.cat(rows), own, sum(counts)).split(counts))

    @torch.no_grad()
    def _run(self, batch: Microbatches, rows_of: Callable[[Microbatch], torch.Tensor], window: Window) -> torch.Tensor:
        (microbatches,) = batch.pad_across_ranks(batch.split_local(self.max_tokens))
        tracked = self.track(microbatches, window.bar_label, len(microbatches)) if window.description else microbatches
        with self.running():
            rows = [rows_of(microbatch).cpu() for microbatch in tracked]
        return batch.gather_rows(torch.cat(rows), microbatches)
