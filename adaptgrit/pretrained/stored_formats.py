"""Checkpoints that are stored quantised: in bitsandbytes' 4 bits, in MXFP4 or in FP8."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from adaptgrit.errors import InputError
from adaptgrit.pretrained.weight_files import WeightFiles

_TITLES = {"bitsandbytes": "4 bits", "mxfp4": "MXFP4", "fp8": "FP8"}
# bitsandbytes stores a 4-bit weight's quantisation state under the weight's key plus one of these suffixes.
QUANT_STATE_KEY = re.compile(r"(.+\.weight)\.((nested_)?(absmax|quant_map)|quant_state\.\w+)")
_FP8_SCALES, _MXFP4_CODES, _MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"
_MXFP4_BLOCKS_PER_CHUNK = 2**20


@dataclass(frozen=True)
class StoredFormat:
    """How a checkpoint is quantised, by the `quantization_config` of its config."""

    method: str
    # transformers' patterns for the modules that are stored unquantised.
    skipped: tuple[str, ...] = ()
    # The rows and columns that share an FP8 scale. None if a whole matrix does.
    block_size: tuple[int, ...] | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], model_name: str) -> "StoredFormat":
        """Return the format that a `quantization_config` describes, or refuse one that cannot be read."""
        if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):
            return cls("bitsandbytes", tuple(settings.get("llm_int8_skip_modules") or ()))
        if (method := settings.get("quant_method")) not in ("mxfp4", "fp8"):
            raise InputError(
                f"{model_name} is stored quantised ({method or 'by an unknown method'}), and not in MXFP4, FP8 or the "
                "4 bits of bitsandbytes.\nGive its 16-bit original; --bits 4 quantises while loading."
            )
        block_size = tuple(settings.get("weight_block_size") or ()) or None
        return cls(method, tuple(settings.get("modules_to_not_convert") or ()), block_size)

    @property
    def title(self) -> str:
        return _TITLES[self.method]


def quantised_keys(keys: Iterable[str]) -> list[str]:
    """Return the keys, as an unquantised checkpoint would have them, of the weights that are stored quantised."""
    found = []
    for key in keys:
        if match := QUANT_STATE_KEY.fullmatch(key):
            found.append(match[1])
        elif suffix := next(filter(key.endswith, (_FP8_SCALES, _MXFP4_CODES)), None):
            found.append(key.removesuffix(suffix))
    return list(dict.fromkeys(found))


class DequantisedFiles(WeightFiles):
    """Presents an MXFP4 or FP8 checkpoint as an unquantised one. Each weight is dequantised as it is read."""

    def __init__(self, paths: Sequence[Path], stored_format: StoredFormat) -> None:
        super().__init__(paths)
        self._format, self._quantised = stored_format, set(quantised_keys(super().keys))

    @property
    def keys(self) -> list[str]:
        """The keys without those of scales. Activations are never quantised here, so their scales go too."""
        scales = {key + suffix for key in self._quantised for suffix in (_FP8_SCALES, _MXFP4_SCALES)}
        kept = (key for key in super().keys if key not in scales and not key.endswith("activation_scale"))
        return [key.removesuffix(_MXFP4_CODES) for key in kept]

    def is_dequantised(self, key: str) -> bool:
        return key in self._quantised

    def read(self, key: str) -> torch.Tensor:
        """Return a tensor. Dequantising does not round: bf16 holds any MXFP4 value, and FP8's come in fp32."""
        if key not in self._quantised:
            return super().read(key)
        if self._format.method == "mxfp4":
            codes, scales = super().read(key + _MXFP4_CODES), super().read(key + _MXFP4_SCALES)
            return convert_moe_packed_tensors(codes, scales, rows_per_chunk=_MXFP4_BLOCKS_PER_CHUNK)
        return self._dequantise_fp8(key, super().read(key), super().read(key + _FP8_SCALES))

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self._quantised or self._format.method != "mxfp4":
            return super().shape(key)
        num_experts, out_features, num_blocks, bytes_per_block = super().shape(key + _MXFP4_CODES)
        return num_experts, 2 * num_blocks * bytes_per_block, out_features

    def _dequantise_fp8(self, key: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        if not codes.is_floating_point():
            raise InputError(f"{key} is stored as {codes.dtype}, which is not FP8.\nGive the model's 16-bit original.")
        # Scales that are stored as bytes are exponents, with fp32's bias.
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        weight = codes.float()
        matrices = weight.view(-1, *weight.shape[-2:])
        grids = scales.view(len(matrices), *(scales.shape[-2:] if scales.ndim == weight.ndim else (1, 1)))
        for matrix, grid in zip(matrices, grids, strict=True):
            if grid.numel() > 1:
                sizes = self._format.block_size or [n // m for n, m in zip(matrix.shape, grid.shape, strict=True)]
                grid = grid.repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)
            matrix *= grid[: len(matrix), : matrix.shape[1]]
        return weight
