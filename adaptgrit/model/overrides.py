"""The one place that replaces a module's `forward`. It is set on our own instance, and never on a library's class."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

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
