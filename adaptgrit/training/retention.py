"""Caches what the starting model and the untouched base predict on general chats, before the first step."""

import logging
from collections.abc import Mapping
from functools import partial

import torch

from adaptgrit.dataset import builtin
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.objectives.retention import CachedChats, Retention
from adaptgrit.objectives.runner import ValidationRunner
from adaptgrit.system.host_memory import release_memory
from adaptgrit.training.chat_check import ChatCheck, predict_untouched
from adaptgrit.training.checks import CheckedRun
from adaptgrit.training.defaults import chats_in
from adaptgrit.training.job import Job
from adaptgrit.training.samples import ReportSampler
from adaptgrit.training.step import TrainModule
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.progress import Track

logger = logging.getLogger(__name__)


def predict_with_base(run: CheckedRun) -> CachedChats | None:
    """Return the untouched base's predictions on the check chats, if a new run starts from another model than that.

    Call it before the model loads, while the device is empty.
    """
    job = run.job
    differs = job.is_quantised_here or job.sink_token or job.config.adapter.init_from
    if run.checkpoint or not (differs and run.weights.has_head):
        return None
    chats = _check_chats(job)
    if not chats:
        return None
    max_tokens = run.planner.tokens_for_untouched_base(run.plans, max(map(len, chats)))
    try:
        return CachedChats(chats, predict_untouched(run.spec, run.weights, chats, run.device, max_tokens))
    except InputError:
        raise
    except Exception as error:
        logger.warning("General chat is not compared with the untouched base (%s).", summarise(error))
        return None
    finally:
        release_memory()


def cache_retention_targets(module: TrainModule, num_steps: int, track: Track) -> dict[str, CachedChats]:
    """Give retention the targets that it lacks, and return its chats. The model must be the starting one.

    Chats run in the batches that training will use, so their targets are the same however long the run is.
    """
    retention = module.objectives.get(Retention.name)
    if not isinstance(retention, Retention):
        return {}
    chats, size = retention.chats, retention.batch_size
    firsts = range(len(chats.targets), retention.num_chats_used(num_steps), size)
    for first in track(firsts, "Caching retention targets", len(firsts)):
        chats.targets.extend(_predict(module, chats.sequences[first : first + size]))
    return {Retention.name: chats}


def build_chat_check(run: CheckedRun, module: TrainModule, of_base: CachedChats | None) -> ChatCheck | None:
    """Return the check of general chat, or None if the run can have none. The model must be the starting one."""
    job, config = run.job, run.job.config
    if not run.weights.has_head:
        return None
    general = builtin.general_chats(job.data.preparer.encoder, config.batch.generative_max_len)
    if not general:
        logger.warning(
            "General chat ability is not checked: the chat template refuses the built-in chats, or "
            "--generative_max_len cuts off their replies."
        )
        return None
    stored: Mapping[str, CachedChats] = run.checkpoint.cached_chats if run.checkpoint else {}
    references = {name: stored[name] for name in ("start", "base") if name in stored}
    chats = references["start"].sequences if references else _check_chats(job)
    # A continued run that is resumed has only what its checkpoint holds.
    if chats and not references and not (run.checkpoint and config.adapter.init_from):
        references["start"] = CachedChats(chats, _predict(module, chats))
        # Ranks run the check together, so all must have the same references.
        if all(module.world.gather(bool(of_base and module.model.uses_chunked_loss))) and of_base:
            references["base"] = of_base
    settings = {
        "retention_weight": config.retention.retention_weight,
        "base_chats": chats_in(job.base, job.data.preparer.encoder.template),
        "is_quantised": job.is_quantised_here,
        "has_sink": bool(module.adapters.fixed_changes),
        "is_continued": bool(config.adapter.init_from),
    }
    return ChatCheck(general, chats, references, ReportSampler(job.base, job.data, job.stop_tokens), settings)


def _check_chats(job: Job) -> list[Tokens]:
    return builtin.check_chats(job.data.preparer.encoder, job.config.batch.generative_max_len)


def _predict(module: TrainModule, chats: list[Tokens]) -> list[torch.Tensor]:
    return module.run_chats(partial(ValidationRunner.predict, sequences=chats), chats)
