"""Runs micro-batches one after another."""

from collections.abc import Callable, Sequence

import torch

# One micro-batch's forward pass.
Forward = Callable[[], torch.Tensor]
# The gradient of the loss with respect to a forward pass's output. A number stands for a tensor filled with it.
OutputGradient = torch.Tensor | float


class Executor:
    """This is where `.backward()` is called. `Lanes` is the variant that runs several micro-batches at once."""

    def forward(self, microbatches: Sequence[Forward]) -> list[torch.Tensor]:
        return [run() for run in microbatches]

    def backward(
        self, microbatches: Sequence[Forward], output_gradients: Sequence[OutputGradient]
    ) -> list[torch.Tensor]:
        """Run each micro-batch forward and backward, accumulating into `.grad`. Return the detached outputs."""
        outputs = []
        for run, gradient in zip(microbatches, output_gradients, strict=True):
            output = run()
            output.backward(as_tensor(gradient, output))
            outputs.append(output.detach())
            del output
        return outputs


def as_tensor(gradient: OutputGradient, output: torch.Tensor) -> torch.Tensor:
    return gradient if isinstance(gradient, torch.Tensor) else torch.full_like(output, gradient)
