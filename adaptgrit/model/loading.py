"""The `WeightSource` of a real model: it streams the base's weights from disk, one tensor at a time."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import nn

from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.initialisation import AdapterInit
from adaptgrit.adapters.layers import Adapters
from adaptgrit.errors import InputError
from adaptgrit.model.fastpaths.probes import probe_model
from adaptgrit.model.grit import GritModel
from adaptgrit.model.outputs import encode_probes
from adaptgrit.model.spec import ModelSpec
from adaptgrit.pretrained.architecture import Projection, find_blocks
from adaptgrit.pretrained.filling import assign, finish_loading, replace_projection
from adaptgrit.pretrained.stored_weights import StoredWeights

logger = logging.getLogger(__name__)


class BaseWeightLoader:
    """Each projection is frozen as it is read: PiSSA's part is taken out, and the rest is cast or quantised."""

    def __init__(
        self, spec: ModelSpec, weights: StoredWeights, init: AdapterInit, device: torch.device, is_quiet: bool = False
    ) -> None:
        """`is_quiet` leaves what there is to say about the stored weights to a later load."""
        self._is_quiet = is_quiet
        self.lm, self.device, self.has_head = spec.base.build_skeleton(spec.dtype), device, weights.has_head
        self._spec, self._weights, self._init = spec, weights, init
        self._expected = self.lm.state_dict()
        self._block_prefixes = tuple(f"{name}." for name in find_blocks(self.lm))

    def load_outside_blocks(self) -> None:
        def is_outside(name: str) -> bool:
            return not name.startswith(self._block_prefixes)

        if not self._is_quiet:
            self._spec.log_stored_format()
        self._load(is_outside)
        finish_loading(self.lm, self._weights, self.device)
        self._refuse_absent(name for name, p in self.lm.named_parameters() if p.is_meta and is_outside(name))
        unused = self._weights.unused
        if unused and not self._is_quiet:
            logger.warning("The model does not use %d of the stored tensors, such as %s.", len(unused), unused[0])

    def load_block(self, name: str, block: nn.Module) -> None:
        self._load(lambda tensor_name: tensor_name.startswith(f"{name}."))
        self._refuse_absent(absent for absent, parameter in block.named_parameters(name) if parameter.is_meta)

    def initial_factors(self, name: str) -> Factors:
        return self._init.initial_factors(name, self._spec.adapters[name])

    def enable_fast_paths(self, model: GritModel, adapters: Adapters) -> None:
        is_bidirectional = self._spec.embeds and not self._spec.embedding.is_causal
        probe_model(model, adapters, encode_probes(self._spec.base.tokenizer), is_bidirectional)

    def _load(self, wanted: Callable[[str], bool]) -> None:
        weights = self._weights
        for name, tensor in weights.tensors(self.lm, wanted):
            projection, expected = weights.projections.get(name), self._expected[name]
            if projection and (quantised := weights.as_quantised(name, tensor, self._spec.dtype, self.device)):
                replace_projection(self.lm, projection, [quantised])
            elif tensor.shape != expected.shape:
                raise InputError(
                    f"{name} of {weights.name} is stored as {list(tensor.shape)}, but its config.json describes "
                    f"{list(expected.shape)}.\nCheck that config and weights belong together."
                )
            elif projection:
                self._freeze(projection, tensor)
            else:
                assign(self.lm, name, tensor.to(self.device, expected.dtype))

    def _freeze(self, projection: Projection, stored: torch.Tensor) -> None:
        adapter, freezer = self._spec.adapters.get(projection.name), self._spec.freezer_of(projection.name)
        matrices = partial(projection.matrices, stored, self.device)
        if adapter and (principal := self._init.principal_of(projection.name, adapter, matrices(), freezer.bits)):
            frozen = (freezer.freeze(m, principal.of_matrix(n), adapter.scale) for n, m in enumerate(matrices()))
        else:
            frozen = (freezer.freeze(matrix) for matrix in matrices())
        replace_projection(self.lm, projection, frozen)

    def _refuse_absent(self, absent: Iterable[str]) -> None:
        if names := list(absent):
            raise self._weights.incomplete(names)
