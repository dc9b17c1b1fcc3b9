"""Changes how a stock model runs, on our own instance only: a module's `forward`, its hooks, or a config value."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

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

    transformers takes the direction and the kind of its attention masks from the config, and has no argument for them.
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
