"""Measures whether a model can still hold a conversation, on built-in chats that no run trains on."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset import builtin
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokens import Tokens, pack
from adaptgrit.kernels.cross_entropy import token_divergences, top_tokens
from adaptgrit.model.adapters.experts import use_stacked_experts
from adaptgrit.model.adapters.pissa import AdapterInit
from adaptgrit.model.base.architecture import find_blocks
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.build import BaseWeightLoader, ModelSpec
from adaptgrit.model.grit import GritModel
from adaptgrit.model.patching import hooking
from adaptgrit.objectives.evaluator import Window, evaluate_loss
from adaptgrit.objectives.retention import CachedChats
from adaptgrit.objectives.runner import ValidationRunner
from adaptgrit.planning.forecast import Planner, Plans
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.system.devices import pick_device
from adaptgrit.system.host_memory import release_memory, trim_allocators
from adaptgrit.training.defaults import chats_in
from adaptgrit.training.samples import ReportSampler, first_exchange
from adaptgrit.training.step import TrainModule
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.progress import activity

logger = logging.getLogger(__name__)


NUM_REPLIES, MAX_REPLY_TOKENS = 6, 48
# A reply loops if more than this share of its runs of so many tokens have occurred in it before.
_LOOP_SHARE, _LOOP_RUN = 0.4, 4


@dataclass(frozen=True)
class ChatCheck:
    """The loss of `general_chats`, the KL divergence on other chats, and the model's own replies to some of those."""

    general_chats: list[Tokens]
    check_chats: list[Tokens]
    # The predictions on `check_chats` of the "start" model and the untouched "base", as far as they are known.
    references: dict[str, CachedChats]
    sampler: ReportSampler
    # What the verdict needs in order to name the flag that helps.
    settings: dict[str, Any]

    @property
    def sequences(self) -> list[Tokens]:
        return self.general_chats + self.check_chats

    def score(self, runner: ValidationRunner) -> dict[str, float]:
        """Return the "loss", and "kl_from_start" and "kl_from_base" in nats a token. Every rank has to call it."""
        scores = {"loss": evaluate_loss(runner, [Window(self.general_chats)]).value}
        if self.references:
            by_chat = zip(*(chats.targets for chats in self.references.values()), strict=True)
            targets = [torch.stack(each, dim=1) for each in by_chat]
            means = torch.cat(runner.score_replies(self.check_chats, _divergence_from_each, targets)).mean(0)
            scores |= {f"kl_from_{name}": float(mean) for name, mean in zip(self.references, means, strict=True)}
        return scores

    @activity("Generating the replies that check general chat")
    def replies(self, model: GritModel) -> list[dict[str, Any]]:
        """Return greedy replies to a few prompts, each with whether it "ends" in time and whether it "loops"."""
        room = self.sampler.longest_prompt(MAX_REPLY_TOKENS)
        prompts = [prompt for prompt, _ in map(first_exchange, self.check_chats) if len(prompt) <= room][:NUM_REPLIES]
        try:
            replies = self.sampler.continue_greedily(model, prompts, MAX_REPLY_TOKENS) if prompts else []
        except Exception as error:
            logger.warning("The check of general chat gets no replies at this step (%s).", summarise(error))
            return []
        return [
            {
                "prompt": self.sampler.decode(prompt),
                "answer": self.sampler.decode(reply),
                "ends": len(reply) < MAX_REPLY_TOKENS,
                "loops": loops(reply),
            }
            for prompt, reply in zip(prompts, replies, strict=True)
        ]


def build_chat_check(
    config: TrainConfig,
    module: TrainModule,
    sampler: ReportSampler,
    of_base: CachedChats | None,
    resumed: Checkpoint | None,
) -> ChatCheck | None:
    """Return the check of general chat, or None if the template allows none.

    Args:
        config: The run's settings.
        module: Holds the model that the run started from.
        sampler: Generates the replies.
        of_base: From `predict_with_base`.
        resumed: A checkpoint, which has the predictions that the run made when it began.
    """
    base, encoder, max_length = sampler.base, sampler.data.encoder, config.batch.generative_max_len
    general = builtin.general_chats(encoder, max_length)
    if not general:
        logger.warning(
            "General chat ability is not checked: the chat template refuses the built-in chats, or "
            "--generative_max_len cuts off their replies."
        )
        return None
    stored = resumed.cached_chats if resumed else {}
    references: dict[str, CachedChats] = {name: stored[name] for name in ("start", "base") if name in stored}
    chats = references["start"].sequences if references else builtin.check_chats(encoder, max_length)
    # A continued run that is resumed has only what its checkpoint holds.
    if chats and not references and not (resumed and config.adapter.init_from):
        references["start"] = CachedChats(chats, module.predict(chats))
        # Ranks run the check together, so all must have the same references.
        if all(module.world.gather(bool(of_base and module.model.uses_chunked_loss))) and of_base:
            references["base"] = of_base
    settings = {
        "retention_weight": config.retention.retention_weight,
        "base_chats": chats_in(base, encoder.template),
        "is_quantised": config.base.bits < 16 and not base.is_quantised,
        "has_sink": bool(module.adapters.fixed_changes),
        "is_continued": bool(config.adapter.init_from),
        "has_default_system": bool(config.data.default_system),
    }
    return ChatCheck(general, chats, references, sampler, settings)


@activity("Running the untouched base, for the check of general chat")
def predict_with_base(planner: Planner, plans: Plans, weights: StoredWeights, encoder: Encoder) -> CachedChats | None:
    """Return the untouched base's predictions on the check chats, if the run starts from another model than that.

    Call it before the model loads, while the device is empty.
    """
    config, spec = planner.config, planner.costs.spec
    is_quantised_here = spec.bits < 16 and not spec.base.is_quantised
    if not (weights.has_head and (is_quantised_here or encoder.sink_token or config.adapter.init_from)):
        return None
    chats = builtin.check_chats(encoder, config.batch.generative_max_len)
    if not chats:
        return None
    max_tokens = planner.tokens_for_untouched_base(plans, max(map(len, chats)))
    try:
        return CachedChats(chats, predict_untouched(spec, weights, chats, pick_device(), max_tokens))
    except InputError:
        raise
    except Exception as error:
        logger.warning("General chat is not compared with the untouched base (%s).", summarise(error))
        return None
    finally:
        release_memory()


def loops(reply: Sequence[int]) -> bool:
    runs = [tuple(reply[first : first + _LOOP_RUN]) for first in range(len(reply) - _LOOP_RUN + 1)]
    return len(runs) - len(set(runs)) > _LOOP_SHARE * len(runs)


def _divergence_from_each(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.stack([token_divergences(logits, each) for each in targets.unbind(1)], dim=1)


@torch.no_grad()
def predict_untouched(
    spec: ModelSpec, weights: StoredWeights, chats: Sequence[Tokens], device: torch.device, max_tokens: int
) -> list[torch.Tensor]:
    """Return the base's `top_tokens` for each chat's replies. Each micro-batch of `max_tokens` reads all the blocks.

    The logits come from `GritModel.head`, so they are right for a model whose chunked loss passes its self-test.
    """
    plain = dataclasses.replace(spec, bits=16, adapters={})
    loader = BaseWeightLoader(plain, weights, AdapterInit(seed=0), device, is_quiet=True)
    loader.load_outside_blocks()
    model = GritModel(loader.lm, spec.embedding.pooling_method, embeds_causally=True, dtype=spec.dtype)
    model.uses_chunked_loss = True

    def load(name: str, block: nn.Module, *_: object) -> None:
        loader.load_block(name, block)
        use_stacked_experts(block)

    def free(block: nn.Module, *_: object) -> None:
        for parameter in block.parameters():
            parameter.data = parameter.new_empty(0)
        trim_allocators()

    blocks = find_blocks(loader.lm)
    for name, block in blocks.items():
        block.register_forward_pre_hook(partial(load, name))
    by_chat: dict[int, torch.Tensor] = {}
    with hooking(dict.fromkeys(blocks.values(), free)):
        for indices in model.split(chats, max_tokens):
            batch = pack([chats[index] for index in indices], device)
            rows = model.score_replies(batch, lambda logits, _: top_tokens(logits), batch.predicting).cpu()
            by_chat.update(zip(indices, rows.split([chats[index].num_predicted for index in indices]), strict=True))
    return [by_chat[index] for index in range(len(chats))]
