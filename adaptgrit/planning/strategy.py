"""Chooses the cheapest way to run an objective's passes within some room. No choice here changes the result."""

from dataclasses import dataclass, replace

from adaptgrit.backends.allocator import HEAP_HOLES
from adaptgrit.model.checkpointing import Checkpointing, MicrobatchPlan
from adaptgrit.model.grit import Task
from adaptgrit.planning.costs import MicrobatchCost, ModelCosts
from adaptgrit.planning.workload import Load

# Passes larger than the first are no faster. Below the second, recomputing in larger passes is the faster way.
# A CPU's language passes come and go, and larger ones leave more holes in the heap.
_MOST_TOKENS = {"cpu": {"embed": 2048, "score": 1024}, "cuda": {"embed": 16384, "score": 16384}}
_FEWEST_TOKENS = {"cpu": 64, "cuda": 512}
# A smaller pass spends its time reading the weights.
_FEWEST_LANE_TOKENS = 256
_LEVELS: tuple[Checkpointing, ...] = ("none", "blocks", "offload")


@dataclass(frozen=True)
class Room:
    device: float
    host: float

    def holds(self, device: float, host: float) -> bool:
        return device <= self.device and host <= self.host


@dataclass(frozen=True)
class Fitter:
    """Fits one objective. `fixed_tokens` is the user's --micro_batch_tokens."""

    costs: ModelCosts
    task: Task
    load: Load
    device_kind: str
    fixed_tokens: int | None
    most_lanes: int

    def choose(self, room: Room) -> MicrobatchPlan:
        """The cheapest fit or, if there is none, the thriftiest."""
        if self.most_lanes > 1:
            return self._largest_fit("none", room, False) or replace(self, most_lanes=1).choose(room)
        # A replay and a recomputed block each cost one more forward pass, so they are combined only as a last resort.
        ways: list[tuple[Checkpointing, bool]] = [
            (level, self.task == "embed" and level != "none") for level in _LEVELS
        ]
        if self.task == "embed":
            # A host usually has more room for block inputs than its GPU has.
            ways += [(level, False) for level in (_LEVELS[:0:-1] if self.device_kind == "cuda" else _LEVELS[1:])]
        for level, keeps_all in ways:
            if fit := self._largest_fit(level, room, keeps_all):
                return fit
        return self.thriftiest()

    def thriftiest(self) -> MicrobatchPlan:
        return MicrobatchPlan(self.fixed_tokens or self.load.longest, "offload")

    def cost(self, fit: MicrobatchPlan) -> MicrobatchCost:
        """Of the fullest pass in each lane. Several lanes each hold their own gradients."""
        num_tokens = max(self.load.longest, self.pass_tokens(fit) // fit.lanes)
        cost = self.costs.of_pass(self.task, fit.recompute, num_tokens, self.load.longest)
        holes = round(HEAP_HOLES[self.task] * cost.kept) if self.reuses_heap(fit) else 0
        passing = self.costs.adapter_bytes * (fit.lanes > 1)
        # Each weight of a block may leave a hole of its own before the heap is next looked at.
        passing += self.costs.dequantised_block_bytes * self.reuses_heap(fit)
        return MicrobatchCost(fit.lanes * (cost.kept + holes), cost.host, fit.lanes * (cost.peak + holes + passing))

    def reuses_heap(self, fit: MicrobatchPlan) -> bool:
        """Recomputing means that memory is short, so there no holes are allowed."""
        return self.device_kind == "cpu" and fit.recompute == "none"

    def pass_tokens(self, fit: MicrobatchPlan) -> int:
        return max(self.load.longest, min(fit.tokens, self.load.step_tokens))

    def held(self, fit: MicrobatchPlan) -> tuple[int, int]:
        """The device and host bytes of the other passes that are kept while the fullest one runs."""
        cost, num_tokens = self.cost(fit), self.pass_tokens(fit)
        share = max(0, min(fit.kept_tokens, self.load.step_tokens) - num_tokens) / num_tokens
        return round(share * cost.kept), round(share * cost.host)

    def device_bytes(self, fit: MicrobatchPlan) -> int:
        return self.cost(fit).peak + self.held(fit)[0]

    def _largest_fit(self, level: Checkpointing, room: Room, keeps_all: bool) -> MicrobatchPlan | None:
        def needs(tokens: int) -> tuple[int, int]:
            fit = self._fit(tokens, level, self.load.step_tokens * keeps_all)
            return self.device_bytes(fit), self.cost(fit).host + self.held(fit)[1]

        fewest = self.fixed_tokens or self.pass_tokens(
            MicrobatchPlan(_FEWEST_TOKENS[self.device_kind] * (level == "none"), level)
        )
        tokens = self.fixed_tokens or self.pass_tokens(MicrobatchPlan(_MOST_TOKENS[self.device_kind][self.task], level))
        if not room.holds(*needs(tokens)):
            if not room.holds(*needs(fewest)):
                return None
            # Memory is all but linear in the number of tokens.
            lines = zip(needs(fewest), needs(tokens), (room.device, room.host), strict=True)
            share = min((limit - low) / (high - low) for low, high, limit in lines if high > limit)
            tokens = max(fewest, int(fewest + share * (tokens - fewest)) // 16 * 16)
            while not room.holds(*needs(tokens)):
                tokens = max(fewest, int(0.9 * tokens))
        # Whoever sets the size of a pass expects it to bound the activations.
        if self.task == "score" or (self.fixed_tokens and level == "none"):
            return self._fit(tokens, level)
        return self._fit(tokens, level, self._tokens_that_stay(self._fit(tokens, level), room))

    def _fit(self, tokens: int, level: Checkpointing, kept_tokens: int = 0) -> MicrobatchPlan:
        each = min(tokens, self.load.step_tokens) // self.most_lanes
        has_lanes = level == "none" and each >= max(self.load.longest, _FEWEST_LANE_TOKENS)
        return MicrobatchPlan(tokens, level, kept_tokens, self.most_lanes if has_lanes else 1)

    def _tokens_that_stay(self, fit: MicrobatchPlan, room: Room) -> int:
        cost = self.cost(fit)
        spare = [(room.device - cost.peak, cost.kept), (room.host - cost.host, cost.host)]
        num_more_passes = min(left / each for left, each in spare if each)
        # A bound of twice the fullest step seen keeps the choice the same from run to run where memory is plentiful.
        return int(min(self.pass_tokens(fit) * (1 + num_more_passes), 2 * self.load.step_tokens))
