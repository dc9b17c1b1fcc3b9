"""One projection of all the experts of a mixture-of-experts block, frozen."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from adaptgrit.pretrained.nf4 import Quantised


class ExpertStack(nn.Module):
    """Holds an [out, in] matrix for each expert, dense or in 4 bits, in one parameter that FSDP2 can shard.

    Each expert is quantised alone, exactly as a `Linear4bit` of its own would be, and so can be dequantised alone.
    """

    def __init__(self, num_experts: int, matrices: Iterable[torch.Tensor | Quantised]) -> None:
        """`matrices` is consumed one at a time, so that no second copy of the stack is held."""
        super().__init__()
        self.num_experts = num_experts
        self._quant_states: list[Any] = []
        # Set by `Adapters`, if this stack has an adapter.
        self.adapter: Any = None
        for expert, matrix in enumerate(matrices):
            values = matrix.codes if isinstance(matrix, Quantised) else matrix
            if expert == 0:
                self.weight = nn.Parameter(values.new_empty(num_experts, *values.shape), requires_grad=False)
            if isinstance(matrix, Quantised):
                self._quant_states += [matrix.state] * (num_experts if values.is_meta else 1)
            if values.is_meta:
                # A memory forecast needs the shape alone.
                break
            self.weight.data[expert] = values

    def dense(self, expert: int) -> torch.Tensor:
        """Return one expert's [out, in] weight, dequantising it if it is in 4 bits."""
        if not self._quant_states:
            return self.weight[expert]
        # Sharding views the codes as floats.
        codes = self.weight.data.view(torch.uint8).view(self.num_experts, -1, 1)
        return Quantised(codes[expert], self._quant_states[expert]).dequantise()
