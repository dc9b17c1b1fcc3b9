"""Chooses one reply's tokens, with the logits processors that transformers' `generate` would use."""

from collections.abc import Sequence
from typing import Any

import torch

from adaptgrit.backends.devices import CPU, seed_of
from adaptgrit.model.generation import generation_config
from adaptgrit.model.grit import GritModel


class Sampler:
    """It has a generator of its own, so a seeded reply does not depend on what else is running."""

    def __init__(self, model: GritModel, settings: dict[str, Any], prompt_length: int, seed: int | None) -> None:
        config, _ = model.lm._prepare_generation_config(generation_config(settings))
        config.max_length = prompt_length + config.max_new_tokens
        model.lm._prepare_special_tokens(config, True, CPU)
        self._processors = model.lm._get_logits_processor(config, prompt_length, device=CPU)
        self._generator = torch.Generator() if config.do_sample else None
        if self._generator and seed is None:
            self._generator.seed()
        elif self._generator:
            self._generator.manual_seed(seed_of(seed))

    def choose(self, ids: Sequence[int], logits: torch.Tensor) -> int:
        """Return the token that follows `ids`, given its fp32 logits on the CPU."""
        scores = self._processors(torch.tensor([ids]), logits[None]) if self._processors else logits[None]
        if self._generator is None:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
