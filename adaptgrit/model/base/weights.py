"""Reads a base model's weights under the model's own state-dict names, and tells which tokens it never learned."""

import re
import statistics
from collections.abc import Callable, Iterator

import torch
import xxhash
from transformers import PreTrainedModel

from adaptgrit.model.base.architecture import find_blocks, find_vocabulary
from adaptgrit.model.base.files import KeyMapping, WeightFiles, match_keys
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.base.quantization import QUANT_STATE_KEY, DequantisedFiles, Quantised, read_stored
from adaptgrit.system.devices import CPU
from adaptgrit.utils.errors import InputError

# Buffers that older versions of transformers saved, and that current versions compute.
_OBSOLETE_BUFFER = re.compile(r"(inv_freq|masked_bias|position_ids|\.(attn|attention)\.bias)$")
_ROWS_MEASURED = 256

_ROWS_PER_CHUNK = 8192
# Two rows count as duplicates within this fraction of the median distance from a row to the mean row. Rows that close
# give nearly equal logits for any input.
_DUPLICATE_DISTANCE = 0.1


class StoredWeights:
    """A base model's checkpoint, matched to a meta-device `skeleton`. Tensors are fingerprinted as they are read."""

    def __init__(self, base: BaseModel, skeleton: PreTrainedModel) -> None:
        self.name = base.files.name
        self.declared_dtype = base.stored_dtype
        paths = base.files.fetch_weights()
        if base.stored_format and not base.is_quantised:
            self.files: WeightFiles = DequantisedFiles(paths, base.stored_format)
        else:
            self.files = WeightFiles(paths)
        self.key_mapping: KeyMapping = match_keys(skeleton, self.files.keys)
        self.projections = {projection.weight_name: projection for projection in base.projections}
        self.ties: dict[str, str] = dict(getattr(skeleton, "all_tied_weights_keys", None) or {})
        # By the key of a weight that bitsandbytes quantised.
        self._quant_state_keys: dict[str, dict[str, str]] = {}
        for match in filter(None, map(QUANT_STATE_KEY.fullmatch, self.files.keys)):
            self._quant_state_keys.setdefault(match[1], {})[match[2]] = match[0]
        self.statistic_keys = {key for keys in self._quant_state_keys.values() for key in keys.values()}
        # The checkpoint keys that the model loads.
        self.used = set(self.key_mapping.name_by_key)
        self.used |= {key for weight in self.used for key in self._quant_state_keys.get(weight, {}).values()}
        self._digests: set[bytes] = set()

        self.vocabulary = {f"{matrix.name}.weight": matrix for matrix in find_vocabulary(skeleton)}
        self.embedding_weight, self.head_weight = self.vocabulary
        self.added_ids, self._num_tokens = base.added_ids, self.vocabulary[self.embedding_weight].out_features
        self.key_of = key_of = {name: key for key, name in self.key_mapping.names.items()}
        self.head_key = key_of.get(self.head_weight) or key_of.get(self.ties.get(self.head_weight, ""))
        self.has_head = self.head_key is not None
        quantised = [name for name in self.vocabulary if key_of.get(name) in self._quant_state_keys]
        if quantised:
            raise InputError(
                f"{self.name} stores {quantised[0]} quantised, which is no projection.\nGive its 16-bit original."
            )
        converted = {each.name for each in self.key_mapping.conversions if len(each.converter.target_patterns) == 1}
        self.refuse_absent([name for name in self.projections if name not in key_of and name not in converted])

    def read(self, key: str) -> torch.Tensor:
        """Return the tensor for a checkpoint key, and add it to the fingerprint if the model uses it.

        If tokens were added, the embedding and LM head are grown to hold them. A layer that bitsandbytes quantised is
        returned as its codes, for `as_quantised`. Any other 4-bit tensor, such as an expert's, is dequantised.
        """
        tensor = self.files.read(key)
        if key in self.used:
            self._digests.add(xxhash.xxh3_128_digest(tensor.reshape(-1).view(torch.uint8).numpy().data))
        if key in self._quant_state_keys and self.key_mapping.names.get(key) not in self.projections:
            return self._read_quantised(key, tensor, self.declared_dtype, CPU).dequantise()
        if self.added_ids and self.has_row_per_token(key):
            # Zero the rows of new tokens, even where they reuse spare rows. The trained rows are added on top.
            tensor = torch.cat([tensor, tensor.new_zeros(max(0, self._num_tokens - len(tensor)), *tensor.shape[1:])])
            tensor[self.added_ids] = 0
        return tensor

    def tensors(self, model: PreTrainedModel, wanted: Callable[[str], bool]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield (state-dict name, tensor) for each name that `wanted` accepts, converting tensors where needed."""
        for key, name in self.key_mapping.names.items():
            if wanted(name):
                yield name, self.read(key)
        for conversion in self.key_mapping.conversions:
            if wanted(conversion.name):
                yield from conversion.run(self.read, model).items()

    def as_quantised(
        self, name: str, codes: torch.Tensor, dtype: torch.dtype, device: torch.device
    ) -> Quantised | None:
        """Return `codes` as a 4-bit weight if the checkpoint stores `name` quantised, and otherwise None."""
        key = self.key_of.get(name, "")
        is_codes = key in self._quant_state_keys and name in self.projections
        return self._read_quantised(key, codes, dtype, device) if is_codes else None

    def _read_quantised(self, key: str, codes: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Quantised:
        state = {kind: self.read(statistic) for kind, statistic in self._quant_state_keys[key].items()}
        return read_stored(codes, state, dtype, device)

    def typical_rms(self, model: PreTrainedModel) -> float:
        """Return the median root mean square of the projections of the middle block, from the first rows of each."""
        blocks = list(find_blocks(model))
        prefix = f"{blocks[len(blocks) // 2]}."
        wanted = {name for name, each in self.projections.items() if name.startswith(prefix) and not each.num_experts}
        sizes = []
        for name, tensor in self.tensors(model, wanted.__contains__):
            quantised = self.as_quantised(name, tensor, self.declared_dtype, CPU)
            rows = (quantised.dequantise() if quantised else tensor)[:_ROWS_MEASURED]
            sizes.append(rows.double().square().mean().sqrt().item())
        return statistics.median(sizes)

    def has_row_per_token(self, key: str) -> bool:
        """Whether the key is that of the embedding, or of the LM head's weight or bias."""
        return self.key_mapping.names.get(key, "").replace(".bias", ".weight") in self.vocabulary

    def is_stored_quantised(self, key: str) -> bool:
        return key in self._quant_state_keys or key in self.files.dequantised

    def dense_shape(self, key: str) -> tuple[int, ...]:
        """Return the shape that a stored tensor has, or would have in an unquantised checkpoint."""
        if key not in self._quant_state_keys:
            return self.files.shape(key)
        shape = tuple(self._read_quantised(key, torch.empty(0, dtype=torch.uint8), self.declared_dtype, CPU).shape)
        projection = self.projections.get(self.key_mapping.names.get(key, ""))
        return shape[::-1] if projection and projection.transposed else shape

    @property
    def fingerprint(self) -> str:
        """A hash of the tensors read so far.

        It ignores names, order and duplicates, so a re-saved copy of the base has the same fingerprint.
        """
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(self._digests)))

    @property
    def unused(self) -> list[str]:
        """The checkpoint keys that the model does not load, apart from dropped encoders and obsolete buffers."""
        expected = self.used | self.key_mapping.dropped_keys | self.statistic_keys
        return [key for key in self.files.keys if key not in expected and not _OBSOLETE_BUFFER.search(key)]

    def refuse_absent(self, names: list[str]) -> None:
        """Raise `InputError` if there are any `names`, which are those of tensors that the checkpoint lacks."""
        if names:
            raise InputError(
                f"the weights of {self.name} lack {len(names)} of the tensors that its config.json describes, such as "
                f"{names[0]}.\nCheck that config and weights belong together, or download the model again."
            )


def is_untrained(head: torch.Tensor, token: int) -> bool:
    """Return whether the token's LM-head row looks untrained: near zero, near the mean row, or a duplicate of another.

    Adapters leave the head frozen, so no training could make such a token likelier than its duplicate, or than the best
    of the rows that it is the mean of.
    """
    if token >= len(head):
        return True
    row = head[token].float()
    sample = head[:: max(1, len(head) // _ROWS_PER_CHUNK)].float()
    mean = sample.mean(0)
    threshold = _DUPLICATE_DISTANCE * (sample - mean).norm(dim=1).median()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_PER_CHUNK)])
    return bool(row.norm() <= threshold or (row - mean).norm() <= threshold or (distances <= threshold).sum() > 1)
