"""Writes replies with a model on this machine, a batch of passages at a time."""

import logging
from collections.abc import Mapping
from typing import Any

from adaptgrit.config.flags import flatten, from_keywords
from adaptgrit.config.inference import LoadConfig, SamplingConfig
from adaptgrit.config.synthesis import SynthesizeConfig
from adaptgrit.dataset.cache import modification_time
from adaptgrit.dataset.examples import Conversation
from adaptgrit.errors import InputError
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import encode_within_context
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.progress import Track
from adaptgrit.synthesis.journal import Journal
from adaptgrit.synthesis.prompting import Reply

logger = logging.getLogger(__name__)


def open_writer(config: SynthesizeConfig) -> OpenModel:
    flags = {name: value for name, value in flatten(config.local).items() if name != "batch_size"}
    opened = open_model(config.model, from_keywords(LoadConfig, **flags), embeds=False)
    if not opened.tokenizer.chat_template:
        raise InputError(
            f"{config.model} has no chat template, so it follows no request.\nGive an instruction-tuned model."
        )
    return opened


def describe_weights(opened: OpenModel) -> list[Any]:
    """Return what changes whenever the writer's weights do, without reading them."""
    files = opened.base.files
    stored = [] if files.revision else sorted(files.folder.glob("*.safetensors")) + sorted(files.folder.glob("*.bin"))
    return [files.revision, opened.checkpoint_digest, opened.spec.bits, [*map(modification_time, stored)]]


def write_locally(
    opened: OpenModel,
    config: SynthesizeConfig,
    requests: Mapping[str, list[dict[str, str]]],
    journal: Journal,
    track: Track,
) -> None:
    """Load the model, and add its reply to each request to the journal."""
    batch_size = config.local.batch_size
    # Reasoning would use up the reply.
    chats = {
        key: Conversation(tuple(turns), template_kwargs={"enable_thinking": False}) for key, turns in requests.items()
    }
    try:
        lengths = {key: len(encode_within_context(opened, chat)) for key, chat in chats.items()}
    except InputError as error:
        raise InputError(f"{str(error).splitlines()[0]}\nLower --passage_tokens, or give another model.") from None
    engine, order = Engine(opened, track), sorted(lengths, key=lengths.__getitem__, reverse=True)
    sampling = SamplingConfig(config.reply_tokens, config.temperature, seed=config.seed)
    batches = [order[first : first + batch_size] for first in range(0, len(order), batch_size)]
    logger.info("Writing questions for %s passages, %d at a time.", f"{len(order):,}", len(batches[0]))
    for keys in track(batches, "Writing batches of questions", len(batches)):
        limit = min(config.reply_tokens, (opened.base.max_positions or 2**62) - lengths[keys[0]])
        replies = engine.generate_ids([opened.encode_prompt(chats[key]) for key in keys], sampling)
        for key, ids in zip(keys, replies, strict=True):
            journal.add(key, Reply(opened.encoder.backend.decode(ids), len(ids) >= limit))
