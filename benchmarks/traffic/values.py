"""Keeps the values of integer and boolean meta tensors, for code that branches on its token ids, labels or masks."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from adaptgrit.system.meta_device import DEQUANTISE_INTO, META

aten = torch.ops.aten


class IntegerValues:
    """Runs operators on the meta device, and on the CPU too where the inputs are known and the result is no float."""

    def __init__(self) -> None:
        self._values = WeakTensorKeyDictionary()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._values[tensor]

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.name() == DEQUANTISE_INTO:
            return None
        inputs = tensors_in(args, kwargs)
        if all(not tensor.is_meta or tensor in self._values for tensor in inputs) and _gives_integers(inputs, kwargs):
            return self._run_with_values(operator, args, kwargs)
        if operator is aten._local_scalar_dense.default:
            # An unknown float, such as a loss, reads as 1.
            return torch.ones((), dtype=args[0].dtype).item()
        if operator is aten._to_copy.default and kwargs.get("device") == torch.device("cpu") and args[0].numel() < 64:
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            args = (args[0], [index for each in args[1] for index in self._as_indices(each)], *args[2:])
        return operator(*args, **kwargs)

    def _as_indices(self, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        if index is None or index.dtype != torch.bool:
            return [index]
        return [each.to(META) for each in self.of(index).nonzero(as_tuple=True)]

    def _run_with_values(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real_args, real_kwargs = tree_map_only(torch.Tensor, lambda x: self._values.get(x, x), (args, kwargs))
        result = operator(*real_args, **real_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        if not isinstance(result, torch.Tensor | list | tuple) or kwargs.get("device") not in (None, META):
            return result
        if torch.Tag.dynamic_output_shape in operator.tags:
            hollow = tree_map_only(torch.Tensor, lambda x: x.to(META), result)
        else:
            hollow = operator(*args, **kwargs)
        for tensor, values in zip(tensors_in(hollow), tensors_in(result), strict=True):
            if not tensor.is_floating_point():
                self._values[tensor] = values
        return hollow


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _gives_integers(inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    dtypes = [kwargs["dtype"]] if kwargs.get("dtype") else [tensor.dtype for tensor in inputs]
    return bool(dtypes) and not any(dtype.is_floating_point for dtype in dtypes)
