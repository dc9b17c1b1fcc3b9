"""The one place that replaces a module's `forward`. It is set on our own instance, and never on a library's class."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

Forward = Callable[..., Any]
# Takes the forward function that it wraps, and then that function's arguments.
Wrapper = Callable[..., Any]


def replace_forwards(forwards: Mapping[nn.Module, Forward | None]) -> None:
    """Give each module a new forward function or, for None, that of its class again."""
    for module, forward in forwards.items():
        if forward is None:
            vars(module).pop("forward", None)
        else:
            module.forward = forward


@contextmanager
def wrapping_forwards(wrappers: Mapping[nn.Module, Wrapper]) -> Iterator[None]:
    """Within the block, run each module's present forward function, fused or stock, through its wrapper."""
    before = {module: vars(module).get("forward") for module in wrappers}
    replace_forwards({module: partial(wrapper, module.forward) for module, wrapper in wrappers.items()})
    try:
        yield
    finally:
        replace_forwards(before)
