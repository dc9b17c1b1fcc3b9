"""Multimodal wrappers, such as `Qwen3VLForConditionalGeneration`, of which only the text model is loaded.

The wrapper itself stays, so that module names, and so an adapter's keys, are those of the publisher's class.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING


class AbsentTower(nn.Module):
    """Stands where the wrapper has a vision or audio tower, or its projector. Text never reaches one."""


def publishers_class(config: Any) -> Any:
    """Return the Auto class that builds the model whole. `AutoModelForCausalLM` knows only some wrappers."""
    is_wrapper = config.get_text_config() is not config and type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    return AutoModelForMultimodalLM if is_wrapper else AutoModelForCausalLM


def find_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """Return the text model without its LM head. Llama 4's `get_decoder` stops short of it."""
    decoder = model.get_decoder()
    if model.get_output_embeddings() not in decoder.children():
        return decoder
    return next((child for child in decoder.children() if isinstance(child, PreTrainedModel)), decoder)


def drop_towers(model: PreTrainedModel) -> None:
    """Replace every module that has weights, and is neither the decoder nor the LM head, with an `AbsentTower`."""
    if model.config.get_text_config() is model.config:
        return
    for name in list(_modules_beside(model, {find_decoder(model), model.get_output_embeddings()})):
        model.set_submodule(name, AbsentTower())
    ties = model.all_tied_weights_keys
    model.all_tied_weights_keys = {name: ties[name] for name in ties if not name.startswith(tower_prefixes(model))}


def tower_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Return what the names of the dropped towers' tensors begin with."""
    return tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, AbsentTower))


def _modules_beside(parent: nn.Module, kept: set[nn.Module], prefix: str = "") -> Iterator[str]:
    if parent in kept:
        return
    for name, child in parent.named_children():
        if not kept.isdisjoint(child.modules()):
            yield from _modules_beside(child, kept, f"{prefix}{name}.")
        elif child.state_dict():
            yield prefix + name
