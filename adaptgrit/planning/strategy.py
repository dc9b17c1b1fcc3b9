"""Chooses an objective's memory strategy: the fastest `MicrobatchPlan` that fits. No choice changes the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from adaptgrit.model.checkpointing import Checkpointing
from adaptgrit.objectives.base import Objective, StepSize
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.planning.costs import MicrobatchCost, ModelCosts

# Each tile reads all of an MLP's weights, so the largest that fits is the fastest.
_TILE_SIZES = (4096, 2048, 1024, 512)


@dataclass(frozen=True)
class ActivationBudget:
    """The bytes that are left for an objective's micro-batches, on the device and on the host."""

    device: float
    host: float

    def holds(self, device: float, host: float) -> bool:
        return device <= self.device and host <= self.host


@dataclass(frozen=True)
class MicrobatchPlanner:
    """Plans one objective, for one device's `load`. `fixed_tokens` is the user's --micro_batch_tokens."""

    costs: ModelCosts
    objective: Objective
    load: StepSize
    fixed_tokens: int | None
    max_concurrency: int
    is_sharded: bool = False

    def choose(self, budget: ActivationBudget) -> MicrobatchPlan:
        """Return the fastest plan within the budget or, if there is none, the one that takes least memory."""
        if self.max_concurrency > 1:
            return self._largest_plan("none", budget, False) or replace(self, max_concurrency=1).choose(budget)
        for level, keeps_all in self._strategies():
            if plan := self._largest_plan(level, budget, keeps_all):
                return plan
        return self.smallest_plan()

    def smallest_plan(self) -> MicrobatchPlan:
        return MicrobatchPlan(self.fixed_tokens or self.load.longest, "offload")

    def cost(self, plan: MicrobatchPlan) -> MicrobatchCost:
        """Return the cost of the largest micro-batches that run at one time."""
        costs, task, count = self.costs, self.objective.task, plan.concurrency
        num_tokens = max(self.load.longest, self.running_tokens(plan) // count)
        cost = costs.of_microbatch(task, plan.checkpointing, num_tokens, self.load.longest, True, plan.tile_tokens)
        waste, peak_waste, plain, running_peak = 0, 0, 0, cost.peak
        if plan.checkpointing == "none":
            waste, peak_waste = costs.backend.allocator_overhead(task, cost.activations, costs.dequantised_block_bytes)
        if plan.plain_blocks:
            unchecked = costs.of_microbatch(task, "none", num_tokens, self.load.longest, True, 0)
            plain = (unchecked.activations - cost.activations) * plan.plain_blocks // len(costs.block_parameters)
            running_peak = cost.peak + plain
            if not costs.backend.is_gpu:
                # The plain blocks' activations are freed before any block is recomputed. A GPU keeps that as room for
                # blocks that are larger than the mean, since it cannot go past its limit by a byte.
                running_peak = max(cost.peak, cost.activations + plain + unchecked.peak - unchecked.activations)
        # Concurrent micro-batches each hold a gradient of their own.
        gradients = costs.adapter_bytes if count > 1 else 0
        peak = count * (running_peak + peak_waste + gradients) + self.held_factor_bytes(plan)
        return MicrobatchCost(count * (cost.activations + plain + waste), cost.offloaded, peak)

    def held_factor_bytes(self, plan: MicrobatchPlan) -> int:
        return self.costs.held_factor_bytes if plan.holds_factors else 0

    def running_tokens(self, plan: MicrobatchPlan) -> int:
        """Return the most tokens that run at one time."""
        return max(self.load.longest, min(plan.max_tokens, self.load.step_tokens))

    def kept_bytes(self, plan: MicrobatchPlan) -> tuple[int, int]:
        """Return the device and host bytes of the other micro-batches that are kept while the largest one runs."""
        cost, num_tokens = self.cost(plan), self.running_tokens(plan)
        share = max(0, min(plan.kept_tokens, self.load.step_tokens) - num_tokens) / num_tokens
        return round(share * cost.activations), round(share * cost.offloaded)

    def device_bytes(self, plan: MicrobatchPlan) -> int:
        return self.cost(plan).peak + self.kept_bytes(plan)[0]

    def cached_share(self, plan: MicrobatchPlan) -> float:
        """Return the share of a step's tokens that gradient caching runs forward twice."""
        kept = max(plan.kept_tokens, self.running_tokens(plan))
        return max(0.0, 1 - kept / self.load.step_tokens) if self.objective.caches_gradients else 0.0

    def _strategies(self) -> list[tuple[Checkpointing, bool]]:
        """List the checkpointing levels, fastest first, each with whether it must keep all of a step's activations."""
        if not self.objective.caches_gradients:
            return [("none", False), ("blocks", False), ("offload", False)]
        # Gradient caching and checkpointing each cost one more forward pass, so using both is the last resort.
        both: list[tuple[Checkpointing, bool]] = [("blocks", False), ("offload", False)]
        if self.costs.backend.is_gpu:
            # A host usually has more room for block inputs than its GPU has.
            both.reverse()
        return [("none", False), ("blocks", True), ("offload", True), *both]

    def _largest_plan(self, level: Checkpointing, budget: ActivationBudget, keeps_all: bool) -> MicrobatchPlan | None:
        """Return the fastest plan that the budget holds at this level, if it holds any."""
        backend, kept = self.costs.backend, self.load.step_tokens if keeps_all else 0
        fewest, efficient, most = (
            self.fixed_tokens or self.running_tokens(MicrobatchPlan(bound))
            for bound in (
                backend.min_microbatch_tokens if level == "none" else 0,
                min(self._efficient_tokens, backend.max_microbatch_tokens[self.objective.task]),
                backend.max_microbatch_tokens[self.objective.task],
            )
        )
        tile_tokens = 0
        if level == "offload":
            options = (MicrobatchPlan(efficient, level, kept, tile_tokens=size) for size in _TILE_SIZES)
            tile_tokens = next((plan.tile_tokens for plan in options if budget.holds(*self._needs(plan))), 0)

        def plan_of(tokens: int) -> MicrobatchPlan:
            at_most = self.max_concurrency if level == "none" else 1
            concurrency = backend.concurrency_for(min(tokens, self.load.step_tokens), self.load.longest, at_most)
            return MicrobatchPlan(tokens, level, kept, concurrency, tile_tokens=tile_tokens)

        # Spare memory is better spent on checkpointing fewer blocks, unless each micro-batch gathers all the weights.
        wanted = efficient if level == "blocks" and not self.is_sharded else most
        if not (plan := self._most_tokens(plan_of, fewest, wanted, budget)):
            return None
        if level == "blocks" and (keeps_all or not self.objective.caches_gradients):
            plan = self._with_plain_blocks(plan, budget)
        # Whoever sets the size of a micro-batch expects it to bound the activations.
        if not self.objective.caches_gradients or (self.fixed_tokens and level == "none"):
            return plan
        return replace(plan, kept_tokens=max(kept, self._tokens_to_keep(plan, budget)))

    @property
    def _efficient_tokens(self) -> int:
        """The micro-batch size that hides the reading of the weights. Each expert sees only a share of the tokens."""
        costs = self.costs
        return costs.backend.efficient_microbatch_tokens * sum(costs.block_parameters) // costs.active_parameters

    def _needs(self, plan: MicrobatchPlan) -> tuple[int, int]:
        """Return a plan's bytes on the device and on the host."""
        return self.device_bytes(plan), self.cost(plan).offloaded + self.kept_bytes(plan)[1]

    def _most_tokens(
        self, plan_of: Callable[[int], MicrobatchPlan], fewest: int, tokens: int, budget: ActivationBudget
    ) -> MicrobatchPlan | None:
        """Return the plan with the largest micro-batches, from `fewest` to `tokens`, that the budget holds."""
        if budget.holds(*(most_needs := self._needs(plan_of(tokens)))):
            return plan_of(tokens)
        if not budget.holds(*(least_needs := self._needs(plan_of(fewest)))):
            return None
        # Memory is all but linear in the number of tokens.
        lines = zip(least_needs, most_needs, (budget.device, budget.host), strict=True)
        share = min((limit - low) / (high - low) for low, high, limit in lines if high > limit)
        tokens = max(fewest, int(fewest + share * (tokens - fewest)) // 16 * 16)
        while not budget.holds(*self._needs(plan_of(tokens))):
            tokens = max(fewest, int(0.9 * tokens))
        return plan_of(tokens)

    def _with_plain_blocks(self, plan: MicrobatchPlan, budget: ActivationBudget) -> MicrobatchPlan:
        """Checkpoint only as many blocks as the budget demands."""
        options = (replace(plan, plain_blocks=count) for count in reversed(range(len(self.costs.block_parameters))))
        return next(option for option in options if budget.holds(*self._needs(option)))

    def _tokens_to_keep(self, plan: MicrobatchPlan, budget: ActivationBudget) -> int:
        """Return how many tokens' activations the budget can keep, so that they need no second forward pass."""
        cost = self.cost(plan)
        spare = [(budget.device - cost.peak, cost.activations), (budget.host - cost.offloaded, cost.offloaded)]
        num_more = min(left / each for left, each in spare if each)
        # A bound of twice the largest step seen keeps the choice the same from run to run where memory is plentiful.
        return int(min(self.running_tokens(plan) * (1 + num_more), 2 * self.load.step_tokens))
