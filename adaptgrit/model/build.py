"""From a skeleton to a probed GritModel with adapters."""

import logging
import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from adaptgrit.adapters.factors import Factors, WeightFreezer
from adaptgrit.adapters.layers import Adapters, count_values, lora_start
from adaptgrit.adapters.pissa import PissaSplitter
from adaptgrit.backends.devices import DTYPES
from adaptgrit.config.settings import TrainConfig
from adaptgrit.distributed.sharding import finish_sharding, shard_block, shard_vocabulary
from adaptgrit.distributed.world import World
from adaptgrit.errors import InputError
from adaptgrit.model.fastpaths.probes import probe_model
from adaptgrit.model.grit import GritModel
from adaptgrit.model.loading import Loader
from adaptgrit.model.outputs import encode_probes
from adaptgrit.pretrained.architecture import Projection, find_blocks, find_projections, matrices_outside, short_names
from adaptgrit.pretrained.base import BaseModel
from adaptgrit.pretrained.stored_weights import StoredWeights
from adaptgrit.progress import Track, untracked

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptedModel:
    model: GritModel
    adapters: Adapters
    principal: dict[str, Factors]


def assemble_model(
    base: BaseModel,
    skeleton: PreTrainedModel,
    weights: StoredWeights,
    targets: list[Projection],
    config: TrainConfig,
    device: torch.device,
    world: World,
    shards: bool,
    stored_principal: dict[str, Factors] | None = None,
    track: Track = untracked,
) -> AdaptedModel:
    """The model at step 0. A resumed run passes its `stored_principal`, since a new SVD could give other factors."""
    adapter, objective, seed = config.adapter, config.objective, config.optimizer.seed
    if objective.generates and not weights.has_head:
        raise InputError(
            f"{base.files.name} is stored without a language-model head, so it cannot learn to answer.\n"
            "Pass --mode embedding, or start from a model that has one."
        )
    if targets:
        _describe_targets(skeleton, targets, config)
    freezer = WeightFreezer(config.base.bits, DTYPES[config.base.dtype], adapter.scale)
    pissa = PissaSplitter(freezer, adapter.lora_r, adapter.pissa_iters, seed)
    split = [target for target in targets if target.kind == "linear" and adapter.init == "pissa"]
    to_split = {target.name for target in split}

    if to_split and stored_principal is None and world.size > 1:
        stored_principal = _split_together(pissa, skeleton, weights, split, device, world, track)

    def find_principal(name: str, weight: torch.Tensor) -> Factors | None:
        if stored_principal is not None:
            return stored_principal.get(name)
        return pissa.split(name, weight) if name in to_split else None

    loader, adapters = Loader(skeleton, weights, freezer, find_principal, device), Adapters(adapter, config.base.bits)
    loader.load_outside_blocks()
    start = {target.name: lora_start(target, adapter, seed) for target in targets if target.name not in to_split}
    adapters.attach_vocabulary(skeleton, base, start, weights.has_head)
    if adapter.init == "pissa":
        # Nothing is taken out of the vocabulary's matrices, which zeros say in the same form as for the others.
        loader.principal |= {name: Factors(0 * pair.a, 0 * pair.b) for name, pair in start.items()}
    ends = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    sharded_head = shard_vocabulary(*ends, weights.has_head, world) if shards else None
    blocks = find_blocks(skeleton)
    for name, block in track(blocks.items(), "Loading blocks", len(blocks)):
        loader.load_block(name, block)
        adapters.attach(name, block, loader.principal | start)
        if shards:
            shard_block(block, device, world)
    if shards:
        finish_sharding(skeleton.get_decoder(), device)
        # NCCL's collectives time out, and the slowest rank may still be loading.
        world.sync_or_abort()
        world.is_sharded = True
    if pissa.error_saved is not None:
        logger.info(
            "PiSSA saves %.1f%% of plain NF4's quantisation error (Frobenius norm, --pissa_iters %d).",
            100 * pissa.error_saved,
            adapter.pissa_iters,
        )
    model = GritModel(skeleton, objective.pooling_method, objective.embeds_causally, freezer.dtype)
    model.sharded_head, model.head_parameters = sharded_head, adapters.head_parameters
    probe_model(model, adapters, encode_probes(base.tokenizer), objective.embeds and not objective.embeds_causally)
    return AdaptedModel(model, adapters, loader.principal)


def _split_together(
    pissa: PissaSplitter,
    skeleton: PreTrainedModel,
    weights: StoredWeights,
    targets: list[Projection],
    device: torch.device,
    world: World,
    track: Track,
) -> dict[str, Factors]:
    """Each rank splits its share of the weights. The others hold zeros in their place, so a sum joins them."""
    own = {f"{targets[n].name}.weight" for n in world.local_share([t.in_features * t.out_features for t in targets])}
    shapes = [shape for t in targets for shape in ((pissa.rank, t.in_features), (t.out_features, pissa.rank))]
    values = torch.zeros(sum(map(math.prod, shapes)))
    views = [piece.view(shape) for piece, shape in zip(values.split([*map(math.prod, shapes)]), shapes, strict=True)]
    principal = {target.name: Factors(*views[2 * n : 2 * n + 2]) for n, target in enumerate(targets)}
    for name, stored in track(weights.tensors(skeleton, own.__contains__), "Splitting weights", len(own)):
        target = weights.projections[name]
        # The loader reports a weight of the wrong shape.
        if (weight := target.as_out_in(stored, device)).shape == (target.out_features, target.in_features):
            found = pissa.split(target.name, weight)
            principal[target.name].a.copy_(found.a)
            principal[target.name].b.copy_(found.b)
    world.sum_(values)
    errors = torch.tensor([pissa.plain_error, pissa.split_error], dtype=torch.float64)
    pissa.plain_error, pissa.split_error = world.sum_(errors).tolist()
    return principal


def _describe_targets(skeleton: PreTrainedModel, targets: list[Projection], config: TrainConfig) -> None:
    rank = config.adapter.lora_r
    logger.info(
        "Adapters: %s of rank %d on %s (%d layers, %s values).",
        config.adapter.title,
        rank,
        ", ".join(short_names(targets)),
        len(targets),
        f"{count_values(skeleton, targets, config.adapter):,}",
    )
    if others := matrices_outside(skeleton, find_projections(skeleton)):
        state = "frozen and unquantised" if config.base.bits == 4 else "frozen"
        logger.warning("Left %s: %s (%s values).", state, ", ".join(others), f"{sum(others.values()):,}")
