"""Settles --attention_sink. Texts are tokenised with the sink token, and once more if the loaded model goes without."""

import dataclasses
import logging

from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.distributed.world import World
from adaptgrit.errors import InputError
from adaptgrit.model.build import AdaptedModel
from adaptgrit.model.defaults import sink_obstacle, sink_token_of_base
from adaptgrit.model.sink import SinkKeeper, SinkNotKept
from adaptgrit.pretrained.architecture import short_name
from adaptgrit.progress import Track
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.training.setup.job import Job, with_sink
from adaptgrit.training.setup.warm_start import WarmStart

logger = logging.getLogger(__name__)


def plan_sink(job: Job, stored: Checkpoint | None, warm_start: WarmStart | None, track: Track) -> Job:
    """Resolve what can be known before the weights load. Adapters that are continued keep the sink that they have."""
    asked, start = job.config.objective.attention_sink, stored or warm_start
    earlier = start.sink if start else None
    if earlier and earlier.changes:
        if asked == "off":
            raise InputError(
                "these adapters were trained with the attention sink kept, and are another model without it.\n"
                "Leave --attention_sink out."
            )
        return with_sink(job, "keep", earlier.token, track)
    if stored:
        # The command that began the run must resume it. Any other `keep` is refused later, as a changed setting.
        setting = "off" if asked == "auto" or stored.manifest.sink_failure else asked
        return with_sink(job, setting, stored.manifest.sink_token, track)
    if not (obstacle := sink_obstacle(job.config)):
        if warm_start and asked == "off" and not job.sink_token:
            logger.info(
                "These adapters record no attention sink, so it stays off and their vectors hold. If they have not "
                "learned to retrieve yet, --attention_sink auto trains better."
            )
        return job
    if asked == "keep":
        raise InputError(f"--attention_sink keep has no use here: {obstacle}.\nLeave it out.")
    return with_sink(job, "off", job.sink_token, track)


def keep_sink(job: Job, built: AdaptedModel, has_head: bool, world: World, track: Track) -> Job:
    """Keep the loaded model's sink if the job asks for that. Return the job with --attention_sink keep or off."""
    if (asked := job.config.objective.attention_sink) == "off" or built.adapters.fixed_changes:
        return job
    encoder, token_of_base = job.data.preparer.encoder, sink_token_of_base(job.base)
    plain = Encoder.for_objective(job.base.tokenizer, encoder.template, job.config.objective, token_of_base)
    keeper = SinkKeeper(built.model, built.adapters, job.base.projections, encoder, plain, has_head, world)
    try:
        if not job.sink_token:
            raise SinkNotKept("the tokenizer has no special token that is free to begin each text")
        check = keeper.keep(only_if_needed=asked == "auto")
    except SinkNotKept as outcome:
        if outcome.is_needless:
            logger.info("Attention sink: nothing to do, since %s.", outcome)
        else:
            logger.warning(
                "The attention sink is not kept, because %s. Retrieval may train less steadily, and need a lower "
                "--learning_rate.",
                outcome,
            )
        with world.one_per_node_first():
            job = with_sink(job, "off", token_of_base, track)
        return job if outcome.is_needless else dataclasses.replace(job, sink_failure=str(outcome))
    changes = built.adapters.fixed_changes
    logger.info(
        "Attention sink: kept on %s, by a rank-one change to %s in %s. "
        "That keeps bidirectional attention from upsetting the model: "
        "it cuts the drift of the first token's state from %.0f%% to %.0f%%%s.",
        job.sink_token,
        short_name(next(iter(changes))),
        "1 block" if len(changes) == 1 else f"{len(changes)} blocks",
        100 * check.drift_without,
        100 * check.drift_with,
        "" if check.chat_loss_change is None else f", and moves the chat loss by {check.chat_loss_change:+.2%}",
    )
    return with_sink(job, "keep", job.sink_token, track)
