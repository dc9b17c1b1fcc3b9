"""Runs a stock model with other config values, without changing the config that other callers see.

transformers takes the direction and the kind of its attention masks from `model.config`, and has no argument for them.
"""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedModel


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
