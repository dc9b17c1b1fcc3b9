"""Changes how a stock model runs, on our own instance only: a module's `forward`, a config value, a hybrid's mixers.

transformers takes the direction and the kind of its attention masks from `model.config`, and has no argument for them.

Their plain PyTorch code takes no sequence boundaries, so it gets the sequences as rows of a batch. The rows are padded
on the right, which a causal layer never sees.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from adaptgrit.model.attention import Packing

Forward = Callable[..., Any]
# Takes the forward function that it wraps, and then that function's arguments.
Wrapper = Callable[..., Any]


def replace_forwards(forwards: Mapping[nn.Module, Forward | None]) -> dict[nn.Module, Forward | None]:
    """Give each module a new forward function or, for None, that of its class again. Return what would undo it."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        if forward is None:
            vars(module).pop("forward", None)
        else:
            module.forward = forward
    return before


@contextmanager
def wrapping_forwards(wrappers: Mapping[nn.Module, Wrapper]) -> Iterator[None]:
    """Within the block, run each module's present forward function, fused or stock, through its wrapper."""
    before = replace_forwards({module: partial(wrapper, module.forward) for module, wrapper in wrappers.items()})
    try:
        yield
    finally:
        replace_forwards(before)


@contextmanager
def hooking(hooks: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Within the block, give each module a forward hook, which runs after any that it has."""
    with ExitStack() as stack:
        for module, hook in hooks.items():
            stack.enter_context(module.register_forward_hook(hook))
        yield


def with_config(lm: PreTrainedModel, **changes: Any) -> PreTrainedModel:
    """Return a view of `lm` whose text config has these `changes`.

    Only the outer models, which build the masks, are copied. Blocks, weights and hooks are shared with `lm`.
    """
    copies: dict[int, Any] = {}
    text_config = copy.deepcopy(lm.config, copies).get_text_config()
    for name, value in changes.items():
        setattr(text_config, name, value)

    def view_of(module: nn.Module | None) -> Any:
        if not isinstance(module, PreTrainedModel):
            return module
        view = object.__new__(type(module))
        children = {name: view_of(child) for name, child in module._modules.items()}
        vars(view).update(vars(module), _modules=children, config=copies.get(id(module.config), module.config))
        return view

    return view_of(lm)


# A recurrent layer works in chunks, of this many tokens unless it says. A shorter sequence costs it a whole one.
_RECURRENT_CHUNK = 64
_CONVOLUTION_CHUNK = 8


def chunk_size_of(mixers: Iterable[nn.Module]) -> int:
    """Return the multiple to which these layers may pad each sequence, which is 1 if there are none."""
    usual = {mixer: _RECURRENT_CHUNK if hasattr(mixer, "A_log") else _CONVOLUTION_CHUNK for mixer in mixers}
    return max((getattr(mixer, "chunk_size", size) for mixer, size in usual.items()), default=1)


def run_sequences_apart(
    mixer: nn.Module, forward: Forward, *args: Any, packing: Packing | None = None, **options: Any
) -> torch.Tensor:
    """Call a layer's stock `forward` once for each run of sequences that have the same number of chunks."""
    if packing is None:
        return forward(*args, **options)
    packing.mixers_seen.add(mixer)
    hidden, size = args[0] if args else options.pop("hidden_states"), chunk_size_of([mixer])
    sequences, outputs = hidden.squeeze(0).split(packing.sees.lengths), []
    for _, run in itertools.groupby(sequences, key=lambda sequence: -(-len(sequence) // size)):
        rows = list(run)
        padded = forward(pad_sequence(rows, batch_first=True), *args[1:], **options)
        outputs += [output[: len(row)] for output, row in zip(padded.unbind(), rows, strict=True)]
    return torch.cat(outputs).unsqueeze(0)
