"""From a skeleton to a probed GritModel with adapters."""

import logging
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError
from adaptgrit.model.adapters import Adapters, lora_start
from adaptgrit.model.architecture import Projection, find_projections, matrices_outside, short_names
from adaptgrit.model.base import BaseModel
from adaptgrit.model.devices import DTYPES
from adaptgrit.model.factors import Factors, Freezer
from adaptgrit.model.grit import GritModel
from adaptgrit.model.loading import LoadedBase, load_weights
from adaptgrit.model.outputs import encode_probes
from adaptgrit.model.pissa import Pissa
from adaptgrit.model.probes import probe_model
from adaptgrit.model.stored_weights import StoredWeights
from adaptgrit.progress import Track, untracked

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptedModel:
    model: GritModel
    adapters: Adapters
    loaded: LoadedBase


def assemble_model(
    base: BaseModel,
    skeleton: PreTrainedModel,
    weights: StoredWeights,
    targets: list[Projection],
    config: TrainConfig,
    device: torch.device,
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
    _describe_targets(skeleton, targets, config)
    freezer = Freezer(config.base.bits, DTYPES[config.base.dtype], adapter.scale)
    pissa = Pissa(freezer, adapter.lora_r, adapter.pissa_iters, seed)
    to_split = {target.name for target in targets} if adapter.init == "pissa" else set()

    def find_principal(name: str, weight: torch.Tensor) -> Factors | None:
        if stored_principal is not None:
            return stored_principal.get(name)
        return pissa.split(name, weight) if name in to_split else None

    loaded = load_weights(skeleton, weights, freezer, find_principal, device, track)
    if pissa.error_saved is not None:
        logger.info(
            "PiSSA saves %.1f%% of plain NF4's quantisation error (Frobenius norm, --pissa_iters %d).",
            100 * pissa.error_saved,
            adapter.pissa_iters,
        )
    start = loaded.principal or {target.name: lora_start(target, adapter.lora_r, seed) for target in targets}
    adapters = Adapters(skeleton, start, adapter, config.base.bits)
    model = GritModel(skeleton, objective.pooling_method, objective.embeds_causally, freezer.dtype)
    probe_model(model, adapters, encode_probes(base.tokenizer), objective.embeds and not objective.embeds_causally)
    return AdaptedModel(model, adapters, loaded)


def _describe_targets(skeleton: PreTrainedModel, targets: list[Projection], config: TrainConfig) -> None:
    rank = config.adapter.lora_r
    logger.info(
        "Adapters: %s of rank %d on %s (%d layers, %s values).",
        "PiSSA" if config.adapter.init == "pissa" else "LoRA",
        rank,
        ", ".join(short_names(targets)),
        len(targets),
        f"{sum(rank * (target.in_features + target.out_features) for target in targets):,}",
    )
    if others := matrices_outside(skeleton, find_projections(skeleton)):
        state = "frozen and unquantised" if config.base.bits == 4 else "frozen"
        logger.warning("Left %s: %s (%s values).", state, ", ".join(others), f"{sum(others.values()):,}")
