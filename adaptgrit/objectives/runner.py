"""Runs an objective's sequences through the model in micro-batches, on any number of ranks.

An objective says what its loss is. The runners here keep that within the memory plan, with the same result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch

from adaptgrit.dataset.prefixes import pack_sharing, prefix_order, sizes_with_sharing
from adaptgrit.dataset.tokens import PackedBatch, Tokens, pack
from adaptgrit.kernels.cross_entropy import top_tokens
from adaptgrit.kernels.placement import to_device
from adaptgrit.model.checkpointing import Checkpointing, activation_checkpointing
from adaptgrit.model.grit import GritModel, ScoreRows, Task
from adaptgrit.objectives.evaluator import Window
from adaptgrit.system.backend import Executor, Forward
from adaptgrit.system.devices import backend_of, seeded
from adaptgrit.system.distributed import World, balance
from adaptgrit.utils.progress import track

# The indices of the sequences in one micro-batch. An empty one is a dummy, which adds nothing to a loss or a gradient.
Microbatch = list[int]
_DUMMY = Tokens(np.zeros(2, np.int32), np.zeros(2, bool))
# Micro-batches run one at a time if the busiest concurrent worker would get more than this times the mean tokens.
# Measured in bf16, where concurrency is a quarter faster.
_MAX_IMBALANCE = 1.2
# A concurrent micro-batch that is smaller than this spends its time reading the weights.
MIN_CONCURRENT_TOKENS = 256
# Given the lengths of a micro-batch's sequences, returns a context for its forward pass.
AroundForward = Callable[[Sequence[int]], AbstractContextManager[object]]


@dataclass(frozen=True)
class LmLoss:
    """The cross-entropy of the sequences' supervised tokens, summed and divided by `divisor`.

    With `targets`, which are another model's `top_tokens` for each sequence, it is the KL divergence instead.
    """

    sequences: Sequence[Tokens]
    divisor: float
    targets: Sequence[torch.Tensor] | None = None
    # Its factor in the gradient, beside the runner's scale.
    weight: float = 1.0

    @property
    def targets_or_none(self) -> Sequence[torch.Tensor | None]:
        return self.targets or [None for _ in self.sequences]


@dataclass(frozen=True)
class TrainRunner:
    """Accumulates one step's gradient of the objectives that share a memory plan, into `parameters`."""

    model: GritModel
    world: World
    plan: "MicrobatchPlan"
    parameters: Sequence[torch.Tensor]
    # Multiplies the gradient: the fp16 loss scale and, for an objective that runs alone, its weight.
    scale: float
    # Identifies the run, the step and the objective, for seeding dropout and NEFTune. None if the run has neither.
    noise_seed: tuple[object, ...] | None

    def backward_lm_losses(self, losses: Sequence[LmLoss], around_forward: AroundForward = nullcontext) -> torch.Tensor:
        """Backpropagate the weighted sum of `losses`, whose sequences share the micro-batches.

        There is at most one cross-entropy and one KL divergence. Return this rank's share of each, unweighted.
        """
        assert len({bool(loss.targets) for loss in losses}) == len(losses)
        sequences = [tokens for loss in losses for tokens in loss.sequences]
        targets = [rows for loss in losses for rows in loss.targets_or_none]
        batch, device = self._microbatches(sequences, "lm_loss"), self.model.device

        def forward(microbatch: Microbatch) -> torch.Tensor:
            with self._seeded(microbatch), around_forward([len(sequences[index]) for index in microbatch]):
                packed, top = batch.pack_with_targets(microbatch, targets)
                sums = self.model(packed, "lm_loss", top).view(-1)
            return torch.stack([sums[1 if loss.targets else 0] for loss in losses])

        microbatches, concurrency = batch.split_for(self.plan)
        forwards = [partial(forward, microbatch) for microbatch in batch.pad_across_ranks(microbatches)[0]]
        gradient = to_device(np.array([self.scale * loss.weight / loss.divisor for loss in losses], np.float32), device)
        sums = backend_of(device).executor(concurrency, self.parameters).backward(forwards, [gradient] * len(forwards))
        return torch.stack(sums).double().sum(0) / to_device(np.array([loss.divisor for loss in losses]), device)

    def backward_embedding_loss(
        self, sequences: Sequence[Tokens], loss_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Backpropagate a loss of all the sequences' vectors, with gradient caching. Return this rank's share of it.

        Every rank computes the whole loss, which costs little beside the model and spares exchanging its gradient.
        """
        batch = self._microbatches(sequences, "embed")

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

    def _microbatches(self, sequences: Sequence[Tokens], task: Task) -> "Microbatches":
        # Under noise, no two sequences have the same states for a prefix. Under offloading, attention is the peak of
        # memory, and has no room for copies of a prefix's keys.
        if self.noise_seed or self.plan.checkpointing == "offload":
            return Microbatches(self.model, self.world, sequences)
        return Microbatches.for_task(self.model, self.world, sequences, task)

    def _seeded(self, microbatch: Microbatch) -> AbstractContextManager[None]:
        """Seed the noise by the micro-batch alone, so that its second forward pass and a resumed run draw the same."""
        return seeded(self.model.device, *self.noise_seed, *microbatch[:1]) if self.noise_seed else nullcontext()


@dataclass(frozen=True)
class MicrobatchPlan:
    """The memory strategy of one objective. It changes the result by rounding only."""

    # The most tokens in a micro-batch, or in all those that run concurrently. A longer sequence runs alone.
    max_tokens: int
    checkpointing: Checkpointing = "none"
    # Under gradient caching, the most tokens whose activations are kept until the loss is known. The rest run twice.
    kept_tokens: int = 0
    # The number of micro-batches that run at a time, where the backend gains from several.
    concurrency: int = 1
    # Under "blocks", so many of the last blocks keep their activations.
    plain_blocks: int = 0
    # Under "offload", the most tokens in a tile. 0 is the setting that takes least memory.
    tile_tokens: int = 0

    @contextmanager
    def applied_to(self, model: GritModel, has_host: bool = True) -> Iterator[None]:
        """Run the model by this plan within the block, in which the adapters must not change."""
        with ExitStack() as stack:
            level = self.checkpointing
            stack.enter_context(activation_checkpointing(model, level, self.plain_blocks, self.tile_tokens, has_host))
            if self.holds_factors:
                stack.enter_context(model.operands.factors.holding())
            if self.concurrency == 1:
                stack.enter_context(model.operands.accumulating())
            yield

    @property
    def holds_factors(self) -> bool:
        """Whether the adapters are cast to the compute dtype once a step, rather than for each use."""
        return self.checkpointing != "offload"


@dataclass(frozen=True)
class Microbatches:
    """The sequences of a global batch, which every rank holds whole, and of which it runs a share."""

    model: GritModel
    world: World
    sequences: Sequence[Tokens]
    shares_prefixes: bool = False

    @classmethod
    def for_task(cls, model: GritModel, world: World, sequences: Sequence[Tokens], task: Task) -> "Microbatches":
        """Return micro-batches that compute shared prefixes once, if the model and the task allow it."""
        return cls(model, world, sequences, shares_prefixes=bool(model.prefixes_to_share(sequences, task)))

    def split_local(self, max_tokens: int) -> list[Microbatch]:
        """Return this rank's micro-batches, the largest last.

        Ranks get similar numbers of tokens. A rank without any sequence gets one dummy micro-batch.
        """
        local = self.world.local_share([len(tokens) for tokens in self.sequences])
        splits = self.model.split([self.sequences[index] for index in local], max_tokens, self.shares_prefixes)
        return sorted(([local[place] for place in split] for split in splits), key=self.size) or [[]]

    def split_for(self, plan: MicrobatchPlan) -> tuple[list[Microbatch], int]:
        """Return this rank's micro-batches and how many to run at a time, which is 1 if they divide unevenly."""
        count, one_at_a_time = plan.concurrency, self.split_local(plan.max_tokens)
        if count > 1:
            # Smaller micro-batches compute shared prefixes more often, which counts against them here.
            num_tokens = sum(map(self.size, one_at_a_time))
            microbatches = sorted(self._split_evenly(num_tokens, plan.max_tokens // count, count), key=self.size)
            loads = [sum(map(self.size, microbatches[first::count])) for first in range(count)]
            if max(loads) <= _MAX_IMBALANCE * num_tokens / count:
                return microbatches, count
        return one_at_a_time, 1

    def _split_evenly(self, num_tokens: int, max_tokens: int, concurrency: int) -> list[Microbatch]:
        """Split all the sequences into micro-batches of similar size, whose number is a multiple of `concurrency`."""
        lengths = [len(tokens) for tokens in self.sequences]
        num_rounds = -(-num_tokens // (concurrency * max_tokens))
        while True:
            microbatches = [each for each in balance(lengths, concurrency * num_rounds) if each]
            if self.shares_prefixes:
                microbatches = [prefix_order(self.sequences, each) for each in microbatches]
            if all(len(each) == 1 or self.size(each) <= max_tokens for each in microbatches):
                return microbatches
            num_rounds += 1 + num_rounds // 16

    def size(self, microbatch: Microbatch) -> int:
        """Count its tokens, padding included and a shared prefix once."""
        if not microbatch:
            return 0
        if self.shares_prefixes:
            return sum(sizes_with_sharing([self.sequences[index] for index in microbatch]))
        return self.model.padded_size(self.sequences, microbatch)

    def pad_across_ranks(self, *lists: list[Microbatch]) -> list[list[Microbatch]]:
        """Put dummies before each list of micro-batches, since all ranks must run a sharded model equally often."""
        counts = self.world.agree_on_counts(*map(len, lists))
        return [[[] for _ in range(count - len(each))] + each for each, count in zip(lists, counts, strict=True)]

    def pack(self, microbatch: Microbatch) -> PackedBatch:
        """Return a micro-batch on the device. Call it just before running it: this is where a stop is noticed."""
        self.world.before_microbatch()
        sequences = [self.sequences[index] for index in microbatch] or [_DUMMY]
        return (pack_sharing if self.shares_prefixes else pack)(sequences, self.model.device)

    def pack_targets(self, targets: Sequence[torch.Tensor], microbatch: Microbatch) -> torch.Tensor:
        """Return a micro-batch's rows of `targets`, which has a tensor for each sequence, on the device."""
        rows = torch.cat([targets[index] for index in microbatch] or [targets[0][:0]])
        return to_device(rows.numpy(), self.model.device)

    def pack_with_targets(
        self, microbatch: Microbatch, targets: Sequence[torch.Tensor | None]
    ) -> tuple[PackedBatch, torch.Tensor | None]:
        """Return a micro-batch in which the tokens that have `targets` are the last to predict, and those targets."""
        packed, given = self.pack(microbatch), {index: rows for index, rows in enumerate(targets) if rows is not None}
        if not given:
            return packed, None
        has_targets = np.array([index in given for index in microbatch], bool)
        order = has_targets.repeat([self.sequences[index].num_predicted for index in microbatch]).argsort(kind="stable")
        packed = replace(packed, predicting=packed.predicting[to_device(order, self.model.device)])
        places = {index: place for place, index in enumerate(given)}
        return packed, self.pack_targets([*given.values()], [places[index] for index in microbatch if index in given])

    def embed(self, microbatch: Microbatch) -> torch.Tensor:
        """Return a vector for each of its sequences. A dummy runs too, and returns no rows."""
        vectors = self.model(self.pack(microbatch), "embed")
        return vectors if microbatch else vectors[:0]

    def gather_rows(self, local_rows: torch.Tensor, microbatches: list[Microbatch]) -> torch.Tensor:
        """Return a row for every sequence, in order, given the rows of this rank's `microbatches`."""
        indices = np.array([index for microbatch in microbatches for index in microbatch], np.int64)
        return self.world.join_rows(local_rows, to_device(indices, local_rows.device), len(self.sequences))


def backward_cached(
    rerun: Sequence[Forward],
    kept: Sequence[Forward],
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    scale: float,
    executor: Executor,
    before_backward: Callable[[], None],
) -> torch.Tensor:
    """Accumulate the gradient of `scale * loss_of(all vectors)`, and return the loss. Those of `rerun` come first.

    Each of `kept` runs once, and its activations stay until the loss is known. Each of `rerun` runs first without
    a graph and later with one, and must give the same vectors both times. `before_backward` precedes the backward
    pass of each kept micro-batch.
    """
    vectors = dict(enumerate(executor.forward([*map(torch.no_grad(), rerun), *kept])))
    leaves = [each.detach().requires_grad_() for each in vectors.values()]
    loss = loss_of(torch.cat(leaves))
    (loss * scale).backward()

    def with_graph(number: int) -> torch.Tensor:
        if number < len(rerun):
            return rerun[number]()
        before_backward()
        return vectors.pop(number)

    # The newest goes first. That frees the kept activations, and is the order in which FSDP2 prefetches blocks.
    order = range(len(leaves))[::-1]
    gradients = [cast(torch.Tensor, leaves[number].grad) for number in order]
    executor.backward([partial(with_graph, number) for number in order], gradients)
    return loss.detach()


@dataclass(frozen=True)
class ValidationRunner:
    """The `EvalRunner` of a model in training. Each rank runs its share of a window, and all get every result."""

    model: GritModel
    world: World
    max_tokens: int
    # Returns the context in which the model runs, which applies the objective's memory strategy.
    running: Callable[[], AbstractContextManager[None]]

    def embed_window(self, window: Window) -> torch.Tensor:
        batch = Microbatches.for_task(self.model, self.world, window.sequences, "embed")
        return self._run(batch, batch.embed, window)

    def window_losses(self, window: Window) -> torch.Tensor:
        batch = Microbatches.for_task(self.model, self.world, window.sequences, "lm_loss")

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
        batch = Microbatches.for_task(self.model, self.world, sequences, "lm_loss")

        def rows_of(microbatch: Microbatch) -> torch.Tensor:
            return self.model.score_replies(batch.pack(microbatch), score, batch.pack_targets(targets, microbatch))

        return self._run_by_token(batch, rows_of, [len(rows) for rows in targets])

    def token_states(self, sequences: Sequence[Tokens]) -> list[torch.Tensor]:
        """Return the states of all of each sequence's tokens, for late interaction."""
        batch = Microbatches.for_task(self.model, self.world, sequences, "embed")

        def rows_of(microbatch: Microbatch) -> torch.Tensor:
            _, states = self.model.vectors_and_states(batch.pack(microbatch))
            return states if microbatch else states[:0]

        return self._run_by_token(batch, rows_of, [len(tokens) for tokens in sequences])

    @torch.no_grad()
    def _run_by_token(
        self, batch: Microbatches, rows_of: Callable[[Microbatch], torch.Tensor], counts: list[int]
    ) -> list[torch.Tensor]:
        """Return a tensor for each sequence, whose number of rows is in `counts`."""
        (microbatches,) = batch.pad_across_ranks(batch.split_local(self.max_tokens))
        with self.running():
            rows = [rows_of(microbatch).cpu() for microbatch in microbatches]
        places = torch.arange(sum(counts)).split(counts)
        own = torch.cat([places[0][:0], *(places[index] for microbatch in microbatches for index in microbatch)])
        return list(self.world.join_rows(torch.cat(rows), own, sum(counts)).split(counts))

    @torch.no_grad()
    def _run(self, batch: Microbatches, rows_of: Callable[[Microbatch], torch.Tensor], window: Window) -> torch.Tensor:
        (microbatches,) = batch.pad_across_ranks(batch.split_local(self.max_tokens))
        with self.running():
            rows = [rows_of(microbatch).cpu() for microbatch in track(microbatches, window.bar_label)]
        return batch.gather_rows(torch.cat(rows), microbatches)
