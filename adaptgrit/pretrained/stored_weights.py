"""Reads a base model's checkpoint under the model's state-dict names."""

import re
from collections.abc import Callable, Iterator

import torch
import xxhash
from transformers import PreTrainedModel

from adaptgrit.errors import InputError
from adaptgrit.pretrained import nf4
from adaptgrit.pretrained.architecture import find_projections, find_vocabulary
from adaptgrit.pretrained.base import BaseModel
from adaptgrit.pretrained.key_mapping import KeyMapping, match_keys
from adaptgrit.pretrained.weight_files import WeightFiles

# bitsandbytes stores a 4-bit weight's quantisation state under the weight's key plus one of these suffixes.
_QUANT_STATE_KEY = re.compile(r"(.+\.weight)\.((nested_)?(absmax|quant_map)|quant_state\.\w+)")
# Buffers that older versions of transformers saved, and that current versions compute.
_OBSOLETE_BUFFER = re.compile(r"(inv_freq|masked_bias|position_ids|\.(attn|attention)\.bias)$")


class StoredWeights:
    """A base model's checkpoint, matched to a meta-device `skeleton`. Tensors are fingerprinted as they are read."""

    def __init__(self, base: BaseModel, skeleton: PreTrainedModel) -> None:
        self.name = base.files.name
        self.declared_dtype = base.stored_dtype
        self.files = WeightFiles(base.files.fetch_weights())
        self.key_mapping: KeyMapping = match_keys(skeleton, self.files.keys)
        self.projections = {f"{projection.name}.weight": projection for projection in find_projections(skeleton)}
        self.ties: dict[str, str] = dict(getattr(skeleton, "all_tied_weights_keys", None) or {})
        self._quant_state_keys: dict[str, dict[str, str]] = {}
        for match in filter(None, map(_QUANT_STATE_KEY.fullmatch, self.files.keys)):
            self._quant_state_keys.setdefault(self.key_mapping.names.get(match[1], ""), {})[match[2]] = match[0]
        self.statistic_keys = {key for keys in self._quant_state_keys.values() for key in keys.values()}
        self._used = self.key_mapping.used | self.statistic_keys
        self._digests: set[bytes] = set()

        self.vocabulary = {f"{matrix.name}.weight": matrix for matrix in find_vocabulary(skeleton)}
        self.embedding_weight, self.head_weight = self.vocabulary
        self.added_ids, self._num_tokens = base.added_ids, self.vocabulary[self.embedding_weight].out_features
        key_of = {name: key for key, name in self.key_mapping.names.items()}
        self.head_key = key_of.get(self.head_weight) or key_of.get(self.ties.get(self.head_weight, ""))
        self.has_head = self.head_key is not None
        if quantised := sorted(self._quant_state_keys.keys() - self.projections.keys()):
            raise InputError(
                f"{self.name} stores {quantised[0]} quantised, which is no projection.\nGive its 16-bit original."
            )
        if absent := [name for name in self.projections if name not in key_of]:
            raise self.incomplete(absent)

    def read(self, key: str) -> torch.Tensor:
        """Return the tensor for a checkpoint key, and add it to the fingerprint if the model uses it.

        If tokens were added, the embedding and LM head are grown to hold them.
        """
        tensor = self.files.read(key)
        if key in self._used:
            self._digests.add(xxhash.xxh3_128_digest(tensor.reshape(-1).view(torch.uint8).numpy().data))
        if self.added_ids and self.key_mapping.names.get(key, "").replace(".bias", ".weight") in self.vocabulary:
            # Zero the rows of new tokens, even where they reuse spare rows. The trained rows are added on top.
            tensor = torch.cat([tensor, tensor.new_zeros(max(0, self._num_tokens - len(tensor)), *tensor.shape[1:])])
            tensor[self.added_ids] = 0
        return tensor

    def tensors(
        self, model: PreTrainedModel, wanted: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield (state-dict name, tensor) for each name that `wanted` accepts, converting tensors where needed."""
        for key, name in self.key_mapping.names.items():
            if wanted(name):
                yield name, self.read(key)
        for conversion in self.key_mapping.conversions:
            if wanted(conversion.name):
                yield from conversion.run(self.read, model).items()

    def as_quantised(
        self, name: str, codes: torch.Tensor, dtype: torch.dtype, device: torch.device
    ) -> nf4.Quantised | None:
        """Return `codes` as a 4-bit weight if the checkpoint stores `name` quantised, and otherwise None."""
        statistics = {kind: self.read(key) for kind, key in self._quant_state_keys.get(name, {}).items()}
        return nf4.read_stored(codes, statistics, dtype, device) if statistics else None

    @property
    def fingerprint(self) -> str:
        """A hash of the tensors read so far.

        It ignores names, order and duplicates, so a re-saved copy of the base has the same fingerprint.
        """
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(self._digests)))

    @property
    def unused(self) -> list[str]:
        """The checkpoint keys that the model does not load, apart from obsolete buffers."""
        return [key for key in self.files.keys if key not in self._used and not _OBSOLETE_BUFFER.search(key)]

    def incomplete(self, names: list[str]) -> InputError:
        """Return the error to raise when the checkpoint lacks the tensors `names`."""
        return InputError(
            f"the weights of {self.name} lack {len(names)} of the tensors that its config.json describes, such as "
            f"{names[0]}.\nCheck that config and weights belong together, or download the model again."
        )
