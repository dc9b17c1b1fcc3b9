"""Keeps a loaded model's attention sink under bidirectional attention, and checks the result. See `adapters.sink`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.layers import Adapters
from adaptgrit.adapters.sink import RIDGES, add_change, fit_change
from adaptgrit.dataset import builtin
from adaptgrit.dataset.batching.packing import pack
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.world import World
from adaptgrit.model.grit import GritModel
from adaptgrit.model.overrides import hooking
from adaptgrit.model.sink_probes import MICROBATCH_TOKENS, block_outputs, collect_samples, find_query_sources
from adaptgrit.pretrained.architecture import Projection, find_blocks, short_name

# A first token is a sink if, after some block, its state is this many times as large as the median token's.
_MIN_NORM_RATIO = 4.0
# The sink is there if the first token's state is within this relative distance of what causal attention gives.
_MAX_DRIFT = 0.15
_MAX_CHAT_LOSS_CHANGE = 0.01
# The detector is fitted with each chat token counted this many times, since a chat must not notice the change.
_CHAT_WEIGHT = 10.0


class SinkNotKept(Exception):
    """The message says why the model goes without the change. `is_needless` if it loses nothing by that."""

    def __init__(self, reason: str, is_needless: bool = False) -> None:
        super().__init__(reason)
        self.is_needless = is_needless


@dataclass(frozen=True)
class SinkCheck:
    """What the start-up check measured. The drifts are relative to the first token's state under causal attention."""

    drift_without: float
    drift_with: float
    # Relative. None for a model that has no LM head.
    chat_loss_change: float | None


@dataclass(frozen=True)
class SinkKeeper:
    """`encoder` puts the sink token before each text, and `plain_encoder` does not, unless the tokenizer does so.

    Every decision is taken on rank 0's figures, since sharded ranks have to run the same forward passes.
    """

    model: GritModel
    adapters: Adapters
    projections: Sequence[Projection]
    encoder: Encoder
    plain_encoder: Encoder
    has_head: bool
    world: World

    @torch.no_grad()
    def keep(self, only_if_needed: bool) -> SinkCheck:
        """Add the change to the adapters, or raise `SinkNotKept` and leave them as they were."""
        depth, norm_ratio = self._locate_sink()
        if only_if_needed and norm_ratio < _MIN_NORM_RATIO:
            raise SinkNotKept("the base has none", is_needless=True)
        drift_without = self._drift(self.plain_encoder, depth)
        if only_if_needed and drift_without <= _MAX_DRIFT:
            raise SinkNotKept("the base keeps it unaided", is_needless=True)
        loss_before, faults = self._chat_loss(), []
        if self.has_head and loss_before is None:
            raise SinkNotKept("the chat template refuses the built-in chats, on which the change has to be checked")
        for fitted in self._fit(depth):
            changes = {name: self._of_main_rank(change) for name, change in fitted.items()}
            with hooking({self.adapters.layers[name]: partial(add_change, change) for name, change in changes.items()}):
                drift, loss = self._drift(self.encoder, depth), self._chat_loss()
            loss_change = loss / loss_before - 1 if loss and loss_before else None
            if not drift <= _MAX_DRIFT:
                faults.append(f"with the change to the queries, the first token's state is still {drift:.0%} off")
            elif loss_change and not abs(loss_change) <= _MAX_CHAT_LOSS_CHANGE:
                faults.append(f"the change to the queries would move the loss on chats by {loss_change:+.1%}")
            else:
                add_fixed_changes(self.model, self.adapters, changes, are_stored=False)
                return SinkCheck(drift_without, drift, loss_change)
        raise SinkNotKept(faults[0])

    def _locate_sink(self) -> tuple[int, float]:
        """Return the block after which the sink has formed, and the first token's norm there over the median's."""

        def norms(states: torch.Tensor) -> torch.Tensor:
            return torch.stack([states[0].norm(), states[1:].norm(dim=1).median()])

        text = self._encode(self.encoder, builtin.general_texts()[:1])[0]
        by_block = block_outputs(self.model, text, True, norms)
        # The last block takes the sink apart again, and may leave any token large.
        first, others = by_block[: max(1, len(by_block) - 1)].T
        depth = int((first >= first.max() / 2).int().argmax())
        return self.world.gather((depth, float(first[depth] / others[depth])))[0]

    def _drift(self, encoder: Encoder, depth: int) -> float:
        """Return how far bidirectional attention moves the first token's state after a block, on the worst text."""
        drifts = []
        for text in self._encode(encoder, builtin.general_texts()):
            alone = block_outputs(self.model, Tokens(text.ids[:1], text.mask[:1]), True, lambda states: states[0])
            found = block_outputs(self.model, text, False, lambda states: states[0])
            drifts.append((found - alone)[depth].norm() / alone[depth].norm())
        return self.world.gather(float(torch.stack(drifts).max()))[0]

    def _fit(self, depth: int) -> Iterator[dict[str, Factors]]:
        """Yield the change for each block up to `depth`, once for each of `RIDGES`."""
        if not self.model.packs_sequences:
            raise SinkNotKept("the model runs on padded batches, where its queries and keys cannot be observed")
        early = tuple(f"{name}." for name in list(find_blocks(self.model.lm))[: depth + 1])
        sources = find_query_sources(self.model, [each for each in self.projections if each.name.startswith(early)])
        if not sources:
            raise SinkNotKept("no projection was found whose rows give the queries, head by head")
        if others := [source.name for source in sources if source.name not in self.adapters.layers]:
            raise SinkNotKept(f"it takes a change to {short_name(others[0])}, which --target_modules leaves out")
        # Keys turn with their position, so one sample is all the texts in a row.
        texts = builtin.calibration_texts()
        sequences = self._encode(self.encoder, [*texts, "\n".join(texts)])
        chats = builtin.calibration_chats(self.encoder, self._max_length) if self.has_head else []
        samples = collect_samples(self.model, sources, sequences, chats)
        for ridge in RIDGES:
            changes = {}
            for source in sources:
                seen = samples[source.name]
                others_inputs, key_gaps = torch.cat(seen.others).double(), torch.cat(seen.key_gaps)
                others_inputs[: sum(len(chat) - 1 for chat in chats)] *= _CHAT_WEIGHT**0.5
                changes[source.name] = fit_change(
                    source.layout, seen.own_input, seen.own_output, others_inputs, key_gaps, ridge
                )
            yield changes

    def _chat_loss(self) -> float | None:
        """Return the summed loss of the built-in general chats, which the change was not fitted on."""
        if not (chats := builtin.general_chats(self.encoder, self._max_length) if self.has_head else []):
            return None
        microbatches = ([chats[index] for index in indices] for indices in self.model.split(chats, MICROBATCH_TOKENS))
        losses = [self.model.sequence_losses(pack(microbatch, self.model.device)) for microbatch in microbatches]
        return self.world.gather(float(torch.cat(losses).sum()))[0]

    def _of_main_rank(self, change: Factors) -> Factors:
        own = (tensor if self.world.is_main else torch.zeros_like(tensor) for tensor in (change.a, change.b))
        return Factors(*(self.world.sum_(tensor.contiguous()) for tensor in own)).to(self.model.device)

    def _encode(self, encoder: Encoder, texts: Sequence[str]) -> list[Tokens]:
        return [encoder.encode_prefixed("", text, self._max_length, takes_any=True).tokens for text in texts]

    @property
    def _max_length(self) -> int:
        return min(MICROBATCH_TOKENS, getattr(self.model.config, "max_position_embeddings", None) or MICROBATCH_TOKENS)


@torch.no_grad()
def add_fixed_changes(model: GritModel, adapters: Adapters, changes: Mapping[str, Factors], are_stored: bool) -> None:
    """Add changes to the adapters from within a forward pass, since DoRA reads weights that may be sharded otherwise.

    Stored ones are added to the initial adapters, before their trained values are loaded.
    """

    def add(name: str, *_: object) -> None:
        adapters.add_fixed_change(name, changes[name], are_stored)

    if changes:
        with hooking({adapters.layers[name]: partial(add, name) for name in changes}):
            model.hidden_states(pack([Tokens.masked_from([0], 0)], model.device), causal=True)
