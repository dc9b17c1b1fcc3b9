"""Chooses an objective's memory strategy: the fastest `MicrobatchPlan` that fits. No choice changes the result."""

from dataclasses import dataclass, replace

from adaptgrit.model.checkpointing import Checkpointing
from adaptgrit.objectives.base import Objective
from adaptgrit.objectives.microbatches import MicrobatchPlan
from adaptgrit.objectives.workload import Load
from adaptgrit.planning.costs import MicrobatchCost, ModelCosts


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
    load: Load
    fixed_tokens: int | None
    max_concurrency: int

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
        cost = costs.of_microbatch(task, plan.checkpointing, num_tokens, self.load.longest)
        waste, peak_waste = 0, 0
        if plan.checkpointing == "none":
            waste, peak_waste = costs.backend.allocator_overhead(task, cost.activations, costs.dequantised_block_bytes)
        # Concurrent micro-batches each hold a gradient of their own.
        gradients = costs.adapter_bytes if count > 1 else 0
        peak = count * (cost.peak + peak_waste + gradients)
        return MicrobatchCost(count * (cost.activations + waste), cost.offloaded, peak)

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
        """Return the plan with the largest micro-batches that the budget holds at this level, if it holds any."""

        def needs(tokens: int) -> tuple[int, int]:
            plan = self._plan(tokens, level, self.load.step_tokens if keeps_all else 0)
            return self.device_bytes(plan), self.cost(plan).offloaded + self.kept_bytes(plan)[1]

        backend = self.costs.backend
        fewest, tokens = (
            self.fixed_tokens or self.running_tokens(MicrobatchPlan(bound))
            for bound in (
                backend.min_microbatch_tokens if level == "none" else 0,
                backend.max_microbatch_tokens[self.objective.task],
            )
        )
        if not budget.holds(*needs(tokens)):
            if not budget.holds(*needs(fewest)):
                return None
            # Memory is all but linear in the number of tokens.
            lines = zip(needs(fewest), needs(tokens), (budget.device, budget.host), strict=True)
            share = min((limit - low) / (high - low) for low, high, limit in lines if high > limit)
            tokens = max(fewest, int(fewest + share * (tokens - fewest)) // 16 * 16)
            while not budget.holds(*needs(tokens)):
                tokens = max(fewest, int(0.9 * tokens))
        plan = self._plan(tokens, level)
        # Whoever sets the size of a micro-batch expects it to bound the activations.
        if not self.objective.caches_gradients or (self.fixed_tokens and level == "none"):
            return plan
        return replace(plan, kept_tokens=self._tokens_to_keep(plan, budget))

    def _plan(self, tokens: int, level: Checkpointing, kept_tokens: int = 0) -> MicrobatchPlan:
        at_most = self.max_concurrency if level == "none" else 1
        concurrency = self.costs.backend.concurrency_for(min(tokens, self.load.step_tokens), self.load.longest, at_most)
        return MicrobatchPlan(tokens, level, kept_tokens, concurrency)

    def _tokens_to_keep(self, plan: MicrobatchPlan, budget: ActivationBudget) -> int:
        """Return how many tokens' activations the budget can keep, so that they need no second forward pass."""
        cost = self.cost(plan)
        spare = [(budget.device - cost.peak, cost.activations), (budget.host - cost.offloaded, cost.offloaded)]
        num_more = min(left / each for left, each in spare if each)
        # A bound of twice the largest step seen keeps the choice the same from run to run where memory is plentiful.
        return int(min(self.running_tokens(plan) * (1 + num_more), 2 * self.load.step_tokens))
