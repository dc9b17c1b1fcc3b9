"""`adaptgrit generate --input`: replies to a file of prompts, which share decoding steps as a server's requests do."""

import json
import logging
import queue
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from adaptgrit.config.inference import GenerateConfig, SamplingConfig
from adaptgrit.dataset.prompts import Prompt, read_prompts
from adaptgrit.errors import InputError
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.model import prompt_tokens
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.inference.scheduler import Event, Finish, Scheduler
from adaptgrit.ownership import claiming_file
from adaptgrit.progress import Track

logger = logging.getLogger(__name__)

# Replies are written in order, so this many times --max_running are queued, lest a long one leave the batch empty.
_LOOK_AHEAD = 8


def generate_file(config: GenerateConfig, track: Track) -> Path | list[dict[str, Any]]:
    """Write a JSON line for each prompt to --output and return its path or, without that flag, return the rows."""
    assert config.input
    target = Path(config.output).expanduser() if config.output else None
    with claiming_file(target, "--output", config.overwrite) if target else nullcontext() as writing:
        if not (prompts := list(read_prompts(config.input, config.text_field, config.data_encoding))):
            raise InputError(f"{config.input} has no prompt.\nGive a file with one on each line, or in each row.")
        opened = open_model(config.model, config.load, embeds=False)
        encoded = [_encode(opened, prompt, config.sampling) for prompt in prompts]
        rows = track(_rows(Engine(opened, track), prompts, encoded, config), "Generating replies", len(prompts))
        if not (target and writing):
            return list(rows)
        with writing() as staging, staging.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return target


def _encode(opened: OpenModel, prompt: Prompt, sampling: SamplingConfig) -> list[int]:
    try:
        return prompt_tokens(opened, prompt.content, sampling)
    except InputError as error:
        raise InputError(f"{prompt.place}: {error}") from None


def _rows(
    engine: Engine, prompts: list[Prompt], encoded: list[list[int]], config: GenerateConfig
) -> Iterator[dict[str, Any]]:
    num_cut = 0
    with Scheduler(engine, config.batching) as scheduler:
        scheduler.check_fits(max(encoded, key=len))
        replies = _in_order(scheduler, encoded, config.sampling, _LOOK_AHEAD * config.batching.max_running)
        for prompt, (ids, finish) in zip(prompts, replies, strict=True):
            num_cut += finish == "length"
            asked = {"prompt": prompt.content} if isinstance(prompt.content, str) else prompt.content.to_json()
            yield {"id": prompt.name, **asked, "reply": engine.decode(ids), "finish_reason": finish}
    if num_cut:
        logger.info("Replies cut by --max_new_tokens or the context: %s.", f"{num_cut:,}")


def _in_order(
    scheduler: Scheduler, prompts: Iterable[list[int]], sampling: SamplingConfig, num_ahead: int
) -> Iterator[tuple[list[int], Finish]]:
    started: deque[queue.SimpleQueue[Event]] = deque()
    for prompt in prompts:
        started.append(events := queue.SimpleQueue[Event]())
        scheduler.submit(prompt, sampling, events.put)
        if len(started) >= num_ahead:
            yield _collect(started.popleft())
    yield from map(_collect, started)


def _collect(events: "queue.SimpleQueue[Event]") -> tuple[list[int], Finish]:
    ids = []
    while isinstance(event := events.get(), int):
        ids.append(event)
    if isinstance(event, Exception):
        raise event
    return ids, event
