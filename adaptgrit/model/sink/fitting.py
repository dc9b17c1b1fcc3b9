"""Finds a loaded model's attention sink, fits the change that keeps it, and checks that change on unseen texts.

Everything is found by running the model, so no family needs code of its own.
"""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from adaptgrit.dataset import builtin
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokens import PackedBatch, Tokens, pack
from adaptgrit.model.adapters.layers import Adapters
from adaptgrit.model.adapters.lora import LoraWeights
from adaptgrit.model.adapters.sink_change import QueryLayout, add_change, detector_noise, fit_change
from adaptgrit.model.attention import AttentionCall, Intercept
from adaptgrit.model.base.architecture import Projection, find_blocks, short_name
from adaptgrit.model.grit import GritModel
from adaptgrit.model.patching import Forward, Wrapper, hooking, wrapping_forwards
from adaptgrit.model.precision import Routing, recording_routing, relative_error, replaying_routing
from adaptgrit.system.distributed import World

# These forward passes keep no activations, and so fit in any budget that a training step fits in.
MICROBATCH_TOKENS = 512

# A first token is a sink if, after some block, its state is this many times as large as the median token's.
_MIN_NORM_RATIO = 4.0
# The sink is there if the first token's state is within this relative distance of what causal attention gives.
MAX_DRIFT = 0.15
# The last hidden states of a text may be this far from those under an exact sink. A second sink moves them further.
_MAX_TEXT_ERROR = 0.2
# The KL divergence of a chat's replies from the unchanged model's, in nats a token, beyond that of rounding. The
# mean loss would not do, since it can stand still while a fifth of the likeliest tokens change.
_MAX_CHAT_DIVERGENCE = 0.05
_ROWS_PER_DIVERGENCE = 16
# The detector is fitted with each chat token counted this many times, since a chat must not notice the change.
_CHAT_WEIGHT = 3.0
# Reserved tokens that were never trained have embeddings with a cosine above this, and make the same sink.
_SAME_EMBEDDING = 0.95
# A token that grows less than this share of what most do is barely a sink, and a few steps of training can end that.
_MIN_SHARE_OF_TYPICAL_NORM = 0.7
# A token is worth a fit if its detector is at most this many times as noisy as the best token's.
_MAX_NOISE_RATIO = 3.0

# Rows of a projection's inputs on the CPU, in one tensor for each micro-batch, by the projection's name.
_Rows = dict[str, list[torch.Tensor]]


class SinkNotKept(Exception):
    """No change can be fitted to this model. The message says why."""


class SinkSite(NamedTuple):
    """The block after which a first token's state has grown, its norm there, and whether that makes it a sink."""

    depth: int
    norm: float
    is_sink: bool


@dataclass(frozen=True)
class SinkFit:
    """The changes that keep `token` a sink, by layer, and what their check measured."""

    token: int
    changes: dict[str, LoraWeights]
    # The relative distance of the first token's state from the one under causal attention, on the worst text.
    drift: float
    # The relative distance of the last hidden states from those under an exact sink, on the worst text.
    text_error: float
    # None for a model that has no LM head.
    chat_divergence: float | None
    harms_chats: bool

    @property
    def fault(self) -> str | None:
        """Why the changes fail their check, or None if they pass."""
        if self.harms_chats:
            return f"the change to the queries would move the replies of chats, by a KL of {self.chat_divergence:.2f}"
        if not self.drift <= MAX_DRIFT:
            return f"with the change to the queries, the first token's state is still {self.drift:.0%} off"
        if not self.text_error <= _MAX_TEXT_ERROR:
            return f"with the change to the queries, the other tokens' states are still {self.text_error:.0%} off"
        return None


@dataclass(frozen=True)
class QuerySource:
    """The projection that gives a block's queries, and the attention module that it belongs to."""

    name: str
    attention: nn.Module
    layout: QueryLayout


class _ChatBaseline(NamedTuple):
    """The unchanged model's `_reply_states`, their routing, and the divergence that rounding causes."""

    states: torch.Tensor
    routing: Routing
    rounding: float


@dataclass(frozen=True)
class SinkFitter:
    """Measures a model's sink, and fits and checks changes for it. Call it without gradients.

    `encoder` puts a sink token before each text, which any other token may replace.
    Every measurement is rank 0's, since sharded ranks have to take the same decisions and run the same forward passes.
    """

    model: GritModel
    adapters: Adapters
    projections: Sequence[Projection]
    encoder: Encoder
    has_head: bool
    world: World
    # The results of `_sources_and_chat_inputs`, by depth.
    _by_depth: dict[int, tuple[list[QuerySource], _Rows]] = field(default_factory=dict, init=False)

    def locate(self, tokens: Sequence[int]) -> dict[int, SinkSite]:
        """Return where each token becomes a sink if it comes first."""
        text = self._encode(self.encoder, builtin.general_texts()[:1])[0]
        sequences = [*(Tokens.masked_from([token], 0) for token in tokens), text]
        norms = _block_outputs(self.model, sequences, True, lambda states: states.norm(dim=1))
        # The last block takes the sink apart again, and may leave any token large.
        norms = norms[: max(1, len(norms) - 1)]
        usual = norms[:, len(tokens) + 1 :].median(dim=1).values
        sites = []
        for own in norms[:, : len(tokens)].T:
            depth = int((own >= own.max() / 2).int().argmax())
            sites.append((depth, float(own[depth]), bool(own[depth] >= _MIN_NORM_RATIO * usual[depth])))
        return {token: SinkSite(*site) for token, site in zip(tokens, self.world.gather(sites)[0], strict=True)}

    def drift_unaided(self, plain_encoder: Encoder, depth: int) -> float:
        """Return the drift of texts that have neither a sink token nor a change."""
        return self._drift(self._encode(plain_encoder, builtin.general_texts()), depth)

    def most_distinct(self, sites: Mapping[int, SinkSite], count: int) -> list[int]:
        """Return up to `count` firm sinks that a linear detector can tell from a chat's tokens, the clearest first."""
        if not sites:
            return []
        typical_norm = statistics.median_low(site.norm for site in sites.values())
        tokens = [token for token, site in sites.items() if site.norm >= _MIN_SHARE_OF_TYPICAL_NORM * typical_norm]
        depth = max(sites[token].depth for token in tokens)
        sources, others = self._sources_and_chat_inputs(depth)
        with _stopping_after(self.model, depth):
            if not self._calibration_chats:
                others = _causal_inputs(self.model, sources, self._calibration_texts(tokens[0]))
            seen = _observe(self.model, sources, _single_tokens(self.model, tokens), True, None)
        inputs = {name: rows for name, (rows, _) in seen.items()}
        noise = torch.stack([detector_noise(inputs[name], torch.cat(others[name])) for name in inputs]).amax(0)
        embeddings = F.normalize(inputs[sources[0].name].float(), dim=1)
        chosen: list[int] = []
        for index in noise.argsort().tolist():
            is_new = all(embeddings[index] @ embeddings[other] < _SAME_EMBEDDING for other in chosen)
            if is_new and noise[index] <= _MAX_NOISE_RATIO * noise.min():
                chosen.append(index)
        return self.world.gather([tokens[index] for index in chosen[:count]])[0]

    def fit(self, token: int, depth: int, ridge: float) -> SinkFit:
        """Fit and check the change for each block up to `depth`. The model is left as it was."""
        sources, chat_inputs = self._sources_and_chat_inputs(depth)
        text_inputs: _Rows = {source.name: [] for source in sources}
        key_gaps: dict[nn.Module, list[torch.Tensor]] = {source.attention: [] for source in sources}
        with _stopping_after(self.model, depth):
            for batch in _microbatches_of(self.model, self._calibration_texts(token)):
                is_first = batch.positions == 0
                seen = _observe(self.model, sources, batch, False, partial(_record_key_gaps, key_gaps, is_first))
                for name, (inputs, _) in seen.items():
                    text_inputs[name].append(inputs[~is_first.cpu()])
        changes = {}
        for source in sources:
            # The first token sees only itself, so any micro-batch has its input and output.
            inputs, own_output = seen.pop(source.name)
            others = torch.cat(chat_inputs[source.name] + text_inputs.pop(source.name)).float()
            others[: sum(map(len, chat_inputs[source.name]))] *= _CHAT_WEIGHT**0.5
            gaps = torch.cat(key_gaps.pop(source.attention))
            change = fit_change(source.layout, inputs[0], own_output, others, gaps, ridge)
            changes[source.name] = self._of_main_rank(change)
        return self._check(token, depth, changes)

    def applying(self, changes: Mapping[str, LoraWeights]) -> AbstractContextManager[None]:
        """Within the block, the model runs with these changes."""
        return hooking({self.adapters.layers[name]: partial(add_change, change) for name, change in changes.items()})

    def _sources_and_chat_inputs(self, depth: int) -> tuple[list[QuerySource], _Rows]:
        """Return the query projections of the blocks up to `depth`, and their inputs on the calibration chats.

        Neither depends on the token or the ridge, so both are found once. Raise `SinkNotKept` if they cannot be.
        """
        if depth in self._by_depth:
            return self._by_depth[depth]
        if not self.model.packs_sequences:
            raise SinkNotKept("the model runs on padded batches, where its queries and keys cannot be observed")
        if self.has_head and not self._general_chats:
            raise SinkNotKept("the chat template refuses the built-in chats, on which the change has to be checked")
        early = tuple(f"{name}." for name in list(find_blocks(self.model.lm))[: depth + 1])
        with _stopping_after(self.model, depth):
            sources = find_query_sources(self.model, [each for each in self.projections if each.name.startswith(early)])
        if not sources:
            raise SinkNotKept("no projection was found whose rows give the queries, head by head")
        unadapted = [source.name for source in sources if source.name not in self.adapters.layers]
        if unadapted:
            raise SinkNotKept(f"it takes a change to {short_name(unadapted[0])}, which --target_modules leaves out")
        with _stopping_after(self.model, depth):
            self._by_depth[depth] = sources, _causal_inputs(self.model, sources, self._calibration_chats)
        return self._by_depth[depth]

    def _check(self, token: int, depth: int, changes: dict[str, LoraWeights]) -> SinkFit:
        texts = [with_first_token(text, token) for text in self._encode(self.encoder, builtin.general_texts())]
        errors: list[float] = []
        for batch in _microbatches_of(self.model, texts):
            with recording_routing(self.model.lm) as routing:
                expected = states_with_exact_sink(self.model, batch)
            with self.applying(changes), replaying_routing(self.model.lm, routing):
                found = self.model.hidden_states(batch, causal=False)
            errors += map(relative_error, found.split(batch.lengths), expected.split(batch.lengths))
        with self.applying(changes):
            drift = self._drift(texts, depth)
        divergence, harms_chats = None, False
        if self.has_head:
            baseline = self._chat_baseline
            with self.applying(changes), replaying_routing(self.model.lm, baseline.routing):
                divergence = self._divergence(baseline.states, self._reply_states())
            # Both sides are rounded.
            harms_chats = not divergence <= _MAX_CHAT_DIVERGENCE + 2 * baseline.rounding
        return SinkFit(token, changes, drift, *self.world.gather((max(errors), divergence, harms_chats))[0])

    def _drift(self, texts: Sequence[Tokens], depth: int) -> float:
        """Return how far bidirectional attention moves the first token's state after a block, on the worst text."""
        drifts = []
        with _stopping_after(self.model, depth):
            for text in texts:
                # The first token also runs as a sequence of its own, in which it can see nothing else.
                sequences = [Tokens(text.ids[:1], text.mask[:1]), text]
                alone, found = _block_outputs(self.model, sequences, False, lambda states: states[:2])[depth]
                drifts.append(relative_error(found, alone))
        return self.world.gather(max(drifts))[0]

    @cached_property
    def _chat_baseline(self) -> _ChatBaseline:
        with recording_routing(self.model.lm) as routing:
            states = self._reply_states()
        if self.model.dtype == torch.float32:
            return _ChatBaseline(states, routing, 0.0)
        with self.model.in_fp32(packs=True), replaying_routing(self.model.lm, routing):
            exact = self._reply_states()
        return _ChatBaseline(states, routing, self._divergence(exact, states))

    def _reply_states(self) -> torch.Tensor:
        """Return the last hidden states that predict the replies of the general chats."""
        batches = _microbatches_of(self.model, self._general_chats)
        return torch.cat([self.model.hidden_states(batch, causal=True)[batch.predicting] for batch in batches])

    def _divergence(self, expected: torch.Tensor, found: torch.Tensor) -> float:
        """Return the mean KL divergence of the next tokens that the states `found` predict from those of `expected`."""
        total = 0.0
        with self.model.gathered_head():
            for pair in torch.stack([expected.float(), found.float()]).split(_ROWS_PER_DIVERGENCE, dim=1):
                before, after = self.model.head(pair).float().log_softmax(-1)
                total += float((before.exp() * (before - after)).sum())
        return total / len(expected)

    @cached_property
    def _general_chats(self) -> list[Tokens]:
        return builtin.general_chats(self.encoder, self._max_length)

    @cached_property
    def _calibration_chats(self) -> list[Tokens]:
        return builtin.calibration_chats(self.encoder, self._max_length) if self.has_head else []

    def _calibration_texts(self, token: int) -> list[Tokens]:
        # Keys turn with their position, so one sample is all the texts in a row.
        texts = builtin.calibration_texts()
        return [with_first_token(text, token) for text in self._encode(self.encoder, [*texts, "\n".join(texts)])]

    def _of_main_rank(self, change: LoraWeights) -> LoraWeights:
        own = (tensor if self.world.is_main else torch.zeros_like(tensor) for tensor in (change.a, change.b))
        return LoraWeights(*(self.world.sum_(tensor.contiguous()) for tensor in own)).to(self.model.device)

    def _encode(self, encoder: Encoder, texts: Sequence[str]) -> list[Tokens]:
        return [encoder.encode_prefixed("", text, self._max_length, takes_any=True).tokens for text in texts]

    @property
    def _max_length(self) -> int:
        return min(MICROBATCH_TOKENS, getattr(self.model.config, "max_position_embeddings", None) or MICROBATCH_TOKENS)


@torch.no_grad()
def add_fixed_changes(
    model: GritModel, adapters: Adapters, changes: Mapping[str, LoraWeights], are_stored: bool
) -> None:
    """Add changes to the adapters from within a forward pass, since DoRA reads weights that may be sharded otherwise.

    Stored ones are added to the initial adapters, before their trained values are loaded.
    """

    def add(name: str, *_: object) -> None:
        adapters.add_fixed_change(name, changes[name], are_stored)

    if changes:
        with hooking({adapters.layers[name]: partial(add, name) for name in changes}):
            model.hidden_states(pack([Tokens.masked_from([0], 0)], model.device), causal=True)


def with_first_token(text: Tokens, token: int) -> Tokens:
    """Return a text that has a sink token with `token` in its place."""
    ids = text.ids.copy()
    ids[0] = token
    return Tokens(ids, text.mask)


def states_with_exact_sink(model: GritModel, batch: PackedBatch) -> torch.Tensor:
    """Return the last hidden states under bidirectional attention, except that each first token sees only itself."""
    return _run(model, batch, False, partial(_isolate_first, batch.positions == 0))


def find_query_sources(model: GritModel, projections: Sequence[Projection]) -> list[QuerySource] | None:
    """Return the source of the queries of each attention module that has some of `projections`, or None if unclear.

    The projections' outputs are replaced by zeros, with one head-sized run of ones. The queries then show which rows
    feed which head, however they are fused, and a run of twos shows whether they are normalised.
    """
    shapes: dict[nn.Module, torch.Size] = {}

    def note_shape(call: AttentionCall) -> torch.Tensor:
        shapes[call.module] = call.query.shape[1:]
        return call.output

    _run(model, _single_tokens(model, [0]), True, note_shape)
    runs: dict[nn.Module, list[tuple[str, int]]] = {}
    for attention, (_, head_dim) in shapes.items():
        inside = set(attention.modules())
        own = [each for each in projections if model.lm.get_submodule(each.name) in inside]
        if own:
            runs[attention] = [(each.name, start) for each in own for start in range(0, each.out_features, head_dim)]
    if not runs:
        return None
    at_one, at_two = (_respond_to_runs(model, runs, shapes, value) for value in (1.0, 2.0))
    sources = []
    for attention, tried in runs.items():
        queries, head_dim = at_one[attention], shapes[attention][1]
        feeds = queries.abs().amax(-1) > 0
        numbers, heads = feeds.int().argmax(0), torch.arange(feeds.shape[1])
        names, starts = zip(*(tried[number] for number in numbers.tolist()), strict=True)
        if len(set(names)) != 1 or not feeds.sum(0).eq(1).all():
            return None
        gains = queries[numbers, heads].double()
        has_fixed_length = bool(at_two[attention][numbers, heads].norm() < 1.5 * gains.norm())
        rows = torch.tensor(starts)[:, None] + torch.arange(head_dim)
        sources.append(QuerySource(names[0], attention, QueryLayout(rows, gains, has_fixed_length)))
    return sources


def _respond_to_runs(
    model: GritModel,
    runs: Mapping[nn.Module, list[tuple[str, int]]],
    shapes: Mapping[nn.Module, torch.Size],
    value: float,
) -> dict[nn.Module, torch.Tensor]:
    """Return each attention's queries, [run, head, dim]. Every run is a sequence of one token, so RoPE turns none."""
    queries = {}

    def replace(name: str, attention: nn.Module, _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        replaced = torch.zeros_like(output)
        for number, (owner, start) in enumerate(runs[attention]):
            if owner == name:
                replaced[0, number, start : start + shapes[attention][1]] = value
        return replaced

    def record(call: AttentionCall) -> torch.Tensor:
        if call.module in runs:
            queries[call.module] = call.query[: len(runs[call.module])].float().cpu()
        return call.output

    owners = {name: attention for attention, tried in runs.items() for name, _ in tried}
    with hooking({model.lm.get_submodule(name): partial(replace, name, each) for name, each in owners.items()}):
        _run(model, _single_tokens(model, [0] * max(map(len, runs.values()))), True, record)
    return queries


def _microbatches_of(model: GritModel, sequences: Sequence[Tokens]) -> list[PackedBatch]:
    groups = model.split(sequences, MICROBATCH_TOKENS)
    return [pack([sequences[index] for index in indices], model.device) for indices in groups]


def _stopping_after(model: GritModel, depth: int) -> AbstractContextManager[None]:
    """Within the block, the blocks after number `depth` compute nothing, and repeat that block's output."""
    last, *later = list(find_blocks(model.lm).values())[depth:]
    latest: list[Any] = [None]

    def remember(forward: Forward, *args: Any, **kwargs: Any) -> Any:
        latest[0] = forward(*args, **kwargs)
        return latest[0]

    wrappers: dict[nn.Module, Wrapper] = dict.fromkeys(later, lambda *_, **__: latest[0])
    return wrapping_forwards(wrappers | {last: remember})


def _block_outputs(
    model: GritModel, sequences: Sequence[Tokens], causal: bool, summarise: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Run the sequences, and stack a summary of each block's output, which is given as [num_tokens, dim] in fp32."""
    summaries, lengths = [], [len(tokens) for tokens in sequences]

    def record(_: Any, __: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple) else output
        if not model.packs_sequences:
            states = torch.cat([row[:length] for row, length in zip(states, lengths, strict=True)])
        summaries.append(summarise(states.flatten(0, -2).float()).cpu())

    with hooking(dict.fromkeys(find_blocks(model.lm).values(), record)):
        model.hidden_states(pack(sequences, model.device), causal)
    return torch.stack(summaries)


def _observe(
    model: GritModel, sources: Sequence[QuerySource], batch: PackedBatch, causal: bool, intercept: Intercept | None
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Run the batch. Return each query projection's inputs, and its output for the first token, on the CPU."""
    seen = {}

    def record(name: str, _: Any, inputs: Any, output: torch.Tensor) -> None:
        seen[name] = inputs[0][0].cpu(), output[0, 0].to("cpu", copy=True)

    with hooking({model.lm.get_submodule(source.name): partial(record, source.name) for source in sources}):
        _run(model, batch, causal, intercept)
    return seen


def _causal_inputs(model: GritModel, sources: Sequence[QuerySource], sequences: Sequence[Tokens]) -> _Rows:
    """Return each query projection's inputs under causal attention, for all tokens but a sequence's first."""
    rows: _Rows = {source.name: [] for source in sources}
    for batch in _microbatches_of(model, sequences):
        for name, (inputs, _) in _observe(model, sources, batch, True, None).items():
            rows[name].append(inputs[batch.positions.cpu() > 0])
    return rows


def _record_key_gaps(
    gaps: Mapping[nn.Module, list[torch.Tensor]], is_first: torch.Tensor, call: AttentionCall
) -> torch.Tensor:
    """Note the first token's key less each later token's, and attend as if the sink were kept."""
    if call.module in gaps:
        keys = call.key.cpu().float()
        gaps[call.module].append((keys[0] - keys[~is_first.cpu()]) * call.scale)
    return _isolate_first(is_first, call)


def _isolate_first(is_first: torch.Tensor, call: AttentionCall) -> torch.Tensor:
    """Return the output that an attention would give if first tokens saw only themselves."""
    own_values = call.value.repeat_interleave(call.query.shape[1] // call.value.shape[1], dim=1)
    return own_values.where(is_first[:, None, None], call.output)


def _single_tokens(model: GritModel, tokens: Sequence[int]) -> PackedBatch:
    return pack([Tokens.masked_from([token], 0) for token in tokens], model.device)


def _run(model: GritModel, batch: PackedBatch, causal: bool, intercept: Intercept | None) -> torch.Tensor:
    packing = dataclasses.replace(model.packing(batch, causal), intercept=intercept)
    return model.run_packed(model.decoder, batch, packing).last_hidden_state.squeeze(0)
