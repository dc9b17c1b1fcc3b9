"""Looks inside a loaded model for its attention sink, and for what a change to its queries has to be fitted on.

Everything is found by running the model, so no family needs code of its own.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from adaptgrit.adapters.sink import QueryLayout
from adaptgrit.dataset.batching.packing import PackedBatch, pack
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.model.attention import AttentionCall, Intercept
from adaptgrit.model.grit import GritModel
from adaptgrit.model.overrides import Forward, Wrapper, hooking, wrapping_forwards
from adaptgrit.pretrained.architecture import Projection, find_blocks

# These forward passes keep no activations, and so fit in any budget that a training step fits in.
MICROBATCH_TOKENS = 512


@dataclass(frozen=True)
class QuerySource:
    """The projection that gives a block's queries, and the attention module that it belongs to."""

    name: str
    attention: nn.Module
    layout: QueryLayout


@dataclass
class Samples:
    """What one query projection and its attention saw, on the CPU. See `adapters.sink.fit_change`."""

    own_input: torch.Tensor = field(init=False)
    own_output: torch.Tensor = field(init=False)
    others: list[torch.Tensor] = field(default_factory=list)
    key_gaps: list[torch.Tensor] = field(default_factory=list)


def with_first_token(text: Tokens, token: int) -> Tokens:
    """Return a text that has a sink token with `token` in its place."""
    ids = text.ids.copy()
    ids[0] = token
    return Tokens(ids, text.mask)


def microbatches_of(model: GritModel, sequences: Sequence[Tokens]) -> list[PackedBatch]:
    groups = model.split(sequences, MICROBATCH_TOKENS)
    return [pack([sequences[index] for index in indices], model.device) for indices in groups]


def stopping_after(model: GritModel, depth: int) -> AbstractContextManager[None]:
    """Within the block, the blocks after number `depth` compute nothing, and repeat that block's output."""
    last, *later = list(find_blocks(model.lm).values())[depth:]
    latest: list[Any] = [None]

    def remember(forward: Forward, *args: Any, **kwargs: Any) -> Any:
        latest[0] = forward(*args, **kwargs)
        return latest[0]

    wrappers: dict[nn.Module, Wrapper] = dict.fromkeys(later, lambda *_, **__: latest[0])
    return wrapping_forwards(wrappers | {last: remember})


def states_with_exact_sink(model: GritModel, batch: PackedBatch) -> torch.Tensor:
    """Return the last hidden states under bidirectional attention, except that each first token sees only itself."""
    return _run(model, batch, False, partial(_isolate_first, batch.positions == 0))


def block_outputs(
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
        if own := [each for each in projections if model.lm.get_submodule(each.name) in inside]:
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


def collect_samples(
    model: GritModel, sources: Sequence[QuerySource], texts: Sequence[Tokens], chats: Sequence[Tokens]
) -> dict[str, Samples]:
    """Run `texts` as if the sink were kept, with each first token seeing only itself, and `chats` causally."""
    samples = {source.name: Samples() for source in sources}
    by_attention = {source.attention: samples[source.name] for source in sources}
    for sequences, causal in ((chats, True), (texts, False)):
        for batch in microbatches_of(model, sequences):
            is_first = batch.positions == 0
            hooks = {
                model.lm.get_submodule(name): partial(_record_layer, each, is_first.cpu())
                for name, each in samples.items()
            }
            with hooking(hooks):
                _run(model, batch, causal, None if causal else partial(_record_keys, by_attention, is_first))
    return samples


def first_token_inputs(
    model: GritModel, sources: Sequence[QuerySource], tokens: Sequence[int]
) -> dict[str, torch.Tensor]:
    """Return each query projection's inputs, [len(tokens), dim] on the CPU, for each token at the start of a text."""
    inputs = {}

    def record(name: str, _: Any, args: Any, __: Any) -> None:
        inputs[name] = args[0][0].cpu()

    with hooking({model.lm.get_submodule(source.name): partial(record, source.name) for source in sources}):
        _run(model, _single_tokens(model, tokens), True, None)
    return inputs


def _record_layer(samples: Samples, is_first: torch.Tensor, _: Any, inputs: Any, output: torch.Tensor) -> None:
    """Keep a projection's inputs. Texts run last, so the first token that is kept in the end is theirs."""
    states = inputs[0][0].cpu()
    samples.own_input, samples.own_output = states[0].clone(), output[0, 0].to("cpu", copy=True)
    samples.others.append(states[~is_first])


def _record_keys(
    by_attention: Mapping[nn.Module, Samples], is_first: torch.Tensor, call: AttentionCall
) -> torch.Tensor:
    if samples := by_attention.get(call.module):
        keys = call.key.cpu().float()
        samples.key_gaps.append((keys[0] - keys[~is_first.cpu()]) * call.scale)
    return _isolate_first(is_first, call)


def _isolate_first(is_first: torch.Tensor, call: AttentionCall) -> torch.Tensor:
    """Return the output that an attention would give if first tokens saw only themselves."""
    own_values = call.value.repeat_interleave(call.query.shape[1] // call.value.shape[1], dim=1)
    return own_values.where(is_first[:, None, None], call.output)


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


def _single_tokens(model: GritModel, tokens: Sequence[int]) -> PackedBatch:
    return pack([Tokens.masked_from([token], 0) for token in tokens], model.device)


def _run(model: GritModel, batch: PackedBatch, causal: bool, intercept: Intercept | None) -> torch.Tensor:
    packing = dataclasses.replace(model.packing(batch, causal), intercept=intercept)
    return model.run_packed(model.decoder, batch, packing).last_hidden_state.squeeze(0)
