"""The values that the adapters start from."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.pissa import PissaSplitter
from adaptgrit.adapters.spec import AdapterSpec
from adaptgrit.backends.devices import CPU, seeded
from adaptgrit.distributed.world import World
from adaptgrit.pretrained.stored_weights import StoredWeights
from adaptgrit.progress import Track


@dataclass
class AdapterInit:
    """Plain LoRA starts from a random A and a zero B. PiSSA starts from each weight's principal components.

    `principal` holds those by layer, on the CPU. A run that is resumed or rebuilt passes the ones that it stored, and
    no `splitter`, since a new SVD could give other factors.
    """

    seed: int = 0
    is_gaussian: bool = False
    splitter: PissaSplitter | None = None
    principal: dict[str, Factors] = field(default_factory=dict)

    def principal_of(self, name: str, spec: AdapterSpec, matrices: Iterable[torch.Tensor], bits: int) -> Factors | None:
        """Return the part of a projection's [out, in] matrices that moves into its adapter, if any does."""
        if self.splitter and name not in self.principal:
            self.principal[name] = self.splitter.split(name, matrices, spec, bits).to(CPU)
        return self.principal.get(name)

    def initial_factors(self, name: str, spec: AdapterSpec) -> Factors:
        if spec.is_in_block and name in self.principal:
            return self.principal[name]
        factors = self._random_factors(name, spec)
        if self.splitter:
            # PiSSA leaves the embedding and the LM head whole. A checkpoint records that as zero factors.
            self.principal[name] = Factors(0 * factors.a, 0 * factors.b)
        return factors

    def precompute_pissa_across_ranks(
        self,
        specs: Mapping[str, AdapterSpec],
        quantised: Collection[str],
        lm: PreTrainedModel,
        weights: StoredWeights,
        device: torch.device,
        world: World,
        track: Track,
    ) -> None:
        """Divide PiSSA's SVDs among the ranks, before the model loads.

        Each rank fills in its own layers in a zeroed buffer, and an all-reduce gives every rank all the factors.
        """
        specs = {name: spec for name, spec in specs.items() if spec.is_in_block}
        if not (self.splitter and specs and world.size > 1):
            return
        shapes = [shape for spec in specs.values() for shape in spec.parameter_shapes[:2]]
        flat = torch.zeros(sum(map(math.prod, shapes)))
        views = (piece.view(shape) for piece, shape in zip(flat.split([*map(math.prod, shapes)]), shapes, strict=True))
        self.principal |= {name: Factors(next(views), next(views)) for name in specs}
        names, sizes = list(specs), [math.prod(spec.shape) for spec in specs.values()]
        share = {names[number] for number in world.local_share(sizes)}
        local = {key for key, projection in weights.projections.items() if projection.name in share}
        for key, stored in track(weights.tensors(lm, local.__contains__), "Splitting weights", len(local)):
            name, projection = weights.projections[key].name, weights.projections[key]
            # The loader reports a weight of the wrong shape.
            if (stored.mT if projection.transposed else stored).shape == specs[name].shape:
                matrices, bits = projection.matrices(stored, device), 4 if name in quantised else 16
                found = self.splitter.split(name, matrices, specs[name], bits)
                self.principal[name].a.copy_(found.a)
                self.principal[name].b.copy_(found.b)
        world.sum_(flat)
        errors = torch.tensor([self.splitter.plain_error, self.splitter.split_error], dtype=torch.float64)
        self.splitter.plain_error, self.splitter.split_error = world.sum_(errors).tolist()

    def _random_factors(self, name: str, spec: AdapterSpec) -> Factors:
        """Draw PEFT's initial factors, on the CPU and seeded by the layer's name, so every device gets the same."""
        a_shape, b_shape = spec.parameter_shapes[:2]
        a, bound = torch.empty(a_shape), spec.shape[-1] ** -0.5
        with seeded(CPU, self.seed, "lora", name):
            if spec.kind == "embedding":
                a.normal_(0, 1)
            elif self.is_gaussian:
                a.normal_(0, 1 / spec.rank)
            else:
                a.uniform_(-bound, bound)
        return Factors(a, torch.zeros(b_shape))
