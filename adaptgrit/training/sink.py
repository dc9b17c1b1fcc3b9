"""Settles --attention_sink. Texts are tokenised with the usual sink token, and again if the model needs another."""

import dataclasses
import logging
from collections.abc import Iterator
from functools import cached_property

import torch

from adaptgrit.config.flags import with_values
from adaptgrit.dataset.samplers import PairSampler
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.sink_token import other_sink_tokens
from adaptgrit.model.adapters.sink_change import RIDGES
from adaptgrit.model.base.architecture import short_name
from adaptgrit.model.build import AdaptedModel
from adaptgrit.model.defaults import sink_obstacle, sink_token_of_base
from adaptgrit.model.sink.fitting import MAX_DRIFT, SinkFit, SinkFitter, SinkNotKept, add_fixed_changes
from adaptgrit.model.sink.search import NUM_TRIAL_PAIRS, RetrievalTrial
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.system.distributed import World
from adaptgrit.training.job import Job, with_sink
from adaptgrit.training.warm_start import WarmStart
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.progress import Track

logger = logging.getLogger(__name__)

# How many other tokens are scored, and then fitted in turn, if the usual one fails.
_NUM_OTHER_TOKENS = 5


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


@torch.no_grad()
def keep_sink(job: Job, built: AdaptedModel, has_head: bool, attn_is_auto: bool, world: World, track: Track) -> Job:
    """Keep the loaded model's sink if the job asks for that. Return the job with --attention_sink keep or off.

    If no change passes its check, the run embeds in whichever remaining way retrieves best. That may be causally if
    both --attn and --attention_sink were left at auto.
    """
    asked = job.config.objective.attention_sink
    if asked == "off" or built.adapters.fixed_changes:
        return job
    search = _SinkSearch(job, built, has_head, world, track)
    if asked == "auto" and (reason := search.why_needless()):
        logger.info("Attention sink: nothing to do, since %s.", reason)
        return search.go_without()
    failed: list[SinkFit] = []
    reasons: list[str] = []
    try:
        for fit in search.fits():
            if not fit.fault:
                return search.adopt(fit)
            failed.append(fit)
            reasons.append(fit.fault)
    except SinkNotKept as obstacle:
        reasons.append(str(obstacle))
    return search.fall_back(reasons[0], failed, may_be_causal=attn_is_auto and asked == "auto")


class _SinkSearch:
    """Tries tokens as the sink of a loaded model, and turns the outcome into the job that trains."""

    def __init__(self, job: Job, built: AdaptedModel, has_head: bool, world: World, track: Track) -> None:
        self._job, self._built, self._world, self._track = job, built, world, track
        self._tokenizer, self._encoder = job.base.tokenizer, job.data.preparer.encoder
        self._token_of_base = sink_token_of_base(job.base)
        self._plain_encoder = Encoder.for_objective(
            self._tokenizer, self._encoder.template, job.config.objective, self._token_of_base
        )
        self._fitter = SinkFitter(built.model, built.adapters, job.base.projections, self._encoder, has_head, world)
        # Without a sink token, a word shows whether the base has a sink.
        self._usual_token = int(self._encoder.encode_prefixed("", "The", max_length=8).tokens.ids[0])
        self._sites = self._fitter.locate([self._usual_token, *self._other_tokens()])

    def why_needless(self) -> str | None:
        if not any(site.is_sink for site in self._sites.values()):
            return "the base has none"
        return "the base keeps it unaided" if self._drift_unaided <= MAX_DRIFT else None

    def fits(self) -> Iterator[SinkFit]:
        """Yield checked changes: for the usual token, then for others, and then for the usual one at other ridges."""
        if not self._job.sink_token:
            raise SinkNotKept("the tokenizer has no special token that is free to begin each text")
        usual, usual_site = self._usual_token, self._sites[self._usual_token]
        others = {token: site for token, site in self._sites.items() if site.is_sink and token != usual}
        tries_usual = usual_site.is_sink or not others
        if tries_usual:
            yield self._fit(usual, RIDGES[0])
        distinct = self._fitter.most_distinct(others, _NUM_OTHER_TOKENS)
        if len(distinct) > 1:
            # A token also sets the scene for the text after it, so some retrieve better than others.
            shown = self._track(distinct, "Choosing the sink token", len(distinct))
            scores = {token: self._trial.with_exact_sink(token) for token in shown}
            distinct.sort(key=lambda token: -scores[token])
        for token in distinct:
            yield self._fit(token, RIDGES[0])
        for ridge in RIDGES[1:]:
            yield self._fit(usual if tries_usual or not distinct else distinct[0], ridge)

    def adopt(self, fit: SinkFit) -> Job:
        token, drift_unaided = self._tokenizer.convert_ids_to_tokens(fit.token), self._drift_unaided
        add_fixed_changes(self._built.model, self._built.adapters, fit.changes, are_stored=False)
        logger.info(
            "Attention sink: kept on %s, by a rank-one change to %s in %s. "
            "That keeps bidirectional attention from upsetting the model: "
            "it cuts the drift of the first token's state from %.0f%% to %.0f%%%s.",
            token,
            short_name(next(iter(fit.changes))),
            "1 block" if len(fit.changes) == 1 else f"{len(fit.changes)} blocks",
            100 * drift_unaided,
            100 * fit.drift,
            "" if fit.chat_divergence is None else f", and moves chats by a KL of {fit.chat_divergence:.3f}",
        )
        with self._world.one_per_node_first():
            return with_sink(self._job, "keep", token, self._track)

    def go_without(self, causal: bool = False) -> Job:
        job = self._job
        if causal:
            self._built.model.embeds_causally = True
            config, requested = (with_values(each, attn="cccc") for each in (job.config, job.requested))
            job = dataclasses.replace(job, config=config, requested=requested)
        with self._world.one_per_node_first():
            return with_sink(job, "off", self._token_of_base, self._track)

    def fall_back(self, failure: str, failed: list[SinkFit], may_be_causal: bool) -> Job:
        """Choose by retrieval among a change that leaves chats alone, plain bidirectional attention, and causal."""
        harmless = [fit for fit in failed if not fit.harms_chats and fit.text_error < torch.inf]
        nearest = min(harmless, key=lambda fit: fit.text_error, default=None)
        imperfect, plain, causal = "with the imperfect sink", "bidirectionally without a sink", "causally"
        scores = {plain: self._trial.without_sink(causal=False)}
        if nearest:
            with self._fitter.applying(nearest.changes):
                scores[imperfect] = self._trial.with_token(nearest.token)
        if may_be_causal:
            scores[causal] = self._trial.without_sink(causal=True)
        best = max(scores, key=scores.__getitem__)
        logger.warning(
            "The attention sink %s, because %s. On %d training pairs, the untrained model's nDCG is %s. "
            "So it embeds %s.",
            "is imperfect" if best == imperfect else "is not kept",
            nearest.fault if nearest and best == imperfect else failure,
            len(self._trial.batch.queries),
            ", ".join(f"{score:.2f} {way}" for way, score in scores.items()),
            f"{best}, as under --attn cccc" if best == causal else best,
        )
        if nearest and best == imperfect:
            return self.adopt(nearest)
        return dataclasses.replace(self.go_without(causal=best == causal), sink_failure=failure)

    def _fit(self, token: int, ridge: float) -> SinkFit:
        fit = self._fitter.fit(token, self._sites[token].depth, ridge)
        logger.debug("Sink token %s at ridge %g: %s.", self._tokenizer.convert_ids_to_tokens(token), ridge, fit.fault)
        return fit

    def _other_tokens(self) -> list[int]:
        if self._token_of_base or not self._job.sink_token:
            return []
        parts = self._job.data.train.parts
        in_replies = {token for part in parts for token in part.store.supervised_ids(part.conversations)}
        return other_sink_tokens(self._tokenizer, self._encoder, {*in_replies, *self._job.base.added_ids})

    @cached_property
    def _drift_unaided(self) -> float:
        sites = list(self._sites.values())
        site = next((site for site in sites if site.is_sink), sites[0])
        return self._fitter.drift_unaided(self._plain_encoder, site.depth)

    @cached_property
    def _trial(self) -> RetrievalTrial:
        config = with_values(self._job.config, batch_size=NUM_TRIAL_PAIRS, train_group_size=1, distill_weight=0.0)
        sampler = PairSampler(self._job.data.train, config)
        # A batch may be a source's last, short one.
        batch = max(map(sampler.batch, range(1, 5)), key=lambda batch: len(batch.queries))
        has_added_token = self._encoder.text_leading != self._plain_encoder.text_leading
        return RetrievalTrial(self._built.model, batch, has_added_token, self._world)
