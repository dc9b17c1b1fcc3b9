"""Settles --attention_sink on the loaded model, by trying tokens and evaluating them on a few training pairs."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.samplers import PairSampler, RetrievalBatch
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.sink_token import other_sink_tokens
from adaptgrit.dataset.tokens import PackedBatch, Tokens, pack
from adaptgrit.model.adapters.sink_change import RIDGES
from adaptgrit.model.base.architecture import short_name
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.build import AdaptedModel
from adaptgrit.model.defaults import sink_token_of_base
from adaptgrit.model.grit import GritModel, pool
from adaptgrit.model.sink.fitting import (
    MAX_DRIFT,
    MICROBATCH_TOKENS,
    SinkFit,
    SinkFitter,
    SinkNotKept,
    add_fixed_changes,
    states_with_exact_sink,
    with_first_token,
)
from adaptgrit.system.distributed import World
from adaptgrit.utils.progress import activity, track

logger = logging.getLogger(__name__)

# How many other tokens are scored, and then fitted in turn, if the usual one fails.
_NUM_OTHER_TOKENS = 5
_NUM_PAIRS = 48
# Texts are cut after this many pooled tokens, which bounds the evaluation's time.
_MAX_POOLED_TOKENS = 64


@dataclass(frozen=True)
class SinkChoice:
    """The token that begins each embedded text, whether a change keeps it a sink and, if none could, the reason."""

    token: str | None
    is_kept: bool = False
    failure: str | None = None


@dataclass(frozen=True)
class _RetrievalEvaluator:
    """Gives the untrained model's nDCG on one batch. It has no cutoff, and a tie or a NaN counts against the query."""

    model: GritModel
    batch: RetrievalBatch
    # Whether the batch's texts begin with a sink token that they would not have without a sink.
    has_added_token: bool
    world: World

    def with_exact_sink(self, token: int) -> float:
        return self._score(partial(with_first_token, token=token), partial(states_with_exact_sink, self.model))

    def with_token(self, token: int) -> float:
        """Score bidirectional attention with the model as it is now, and `token` before each text."""
        return self._score(partial(with_first_token, token=token), partial(self.model.hidden_states, causal=False))

    def without_sink(self, causal: bool) -> float:
        start = int(self.has_added_token)
        return self._score(
            lambda text: Tokens(text.ids[start:], text.mask[start:]), partial(self.model.hidden_states, causal=causal)
        )

    def _score(self, prepare: Callable[[Tokens], Tokens], states_of: Callable[[PackedBatch], torch.Tensor]) -> float:
        texts = [prepare(_shortened(text)) for text in self.batch.sequences]
        vectors: dict[int, torch.Tensor] = {}
        for indices in self.model.split(texts, MICROBATCH_TOKENS):
            packed = pack([texts[index] for index in indices], self.model.device)
            vectors.update(zip(indices, pool(states_of(packed), packed, self.model.pooling).cpu(), strict=True))
        queries, passages = torch.stack([vectors[index] for index in range(len(texts))]).split(self.batch.counts)
        cosines = queries @ passages.T
        is_ahead = ~(cosines < cosines.gather(1, torch.tensor(self.batch.positives)[:, None]))
        is_ahead[torch.arange(len(queries)), self.batch.positives] = False
        for query, known_positives in self.batch.masked:
            is_ahead[query, known_positives.tolist()] = False
        return self.world.gather(float((1 / torch.log2(is_ahead.sum(1) + 2)).mean()))[0]


class SinkSearch:
    """Tries tokens as the attention sink of a loaded model, and adds the change that keeps the best one."""

    @torch.no_grad()
    def __init__(
        self, built: AdaptedModel, base: BaseModel, data: Data, config: TrainConfig, has_head: bool, world: World
    ) -> None:
        self._built, self._base, self._corpus, self._config, self._world = built, base, data.train, config, world
        self._tokenizer, self._encoder = base.tokenizer, data.encoder
        self._token_of_base = sink_token_of_base(base)
        self._plain_encoder = Encoder.for_objective(
            self._tokenizer, self._encoder.template, config.objective, self._token_of_base
        )
        self._fitter = SinkFitter(built.model, built.adapters, base.projections, self._encoder, has_head, world)
        # Without a sink token, a word shows whether the base has a sink.
        self._usual_token = int(self._encoder.encode_prefixed("", "The", max_length=8).tokens.ids[0])
        self._sites = self._fitter.locate([self._usual_token, *self._other_tokens()])

    @torch.no_grad()
    @activity("Fitting the attention sink")
    def run(self, attn_is_auto: bool) -> SinkChoice:
        """Keep the sink or, if no change passes its check, embed in whichever remaining way retrieves best.

        That may be causally if both --attn and --attention_sink were left at auto.
        """
        is_auto = self._config.objective.attention_sink == "auto"
        reason = is_auto and self._why_needless()
        if reason:
            logger.debug("Attention sink: nothing to do, since %s.", reason)
            return SinkChoice(self._token_of_base)
        failed, first_fault = [], ""
        try:
            for fit in self._fits():
                if not fit.fault:
                    return self._adopt(fit)
                failed.append(fit)
                first_fault = first_fault or fit.fault
        except SinkNotKept as obstacle:
            first_fault = first_fault or str(obstacle)
        return self._fall_back(first_fault, failed, may_be_causal=attn_is_auto and is_auto)

    def _why_needless(self) -> str | None:
        if not any(site.is_sink for site in self._sites.values()):
            return "the base has none"
        return "the base keeps it unaided" if self._drift_unaided <= MAX_DRIFT else None

    def _fits(self) -> Iterator[SinkFit]:
        """Yield checked changes: for the usual token, then for others, and then for the usual one at other ridges."""
        if not self._encoder.sink_token:
            raise SinkNotKept("the tokenizer has no special token that is free to begin each text")
        usual, usual_site = self._usual_token, self._sites[self._usual_token]
        others = {token: site for token, site in self._sites.items() if site.is_sink and token != usual}
        tries_usual = usual_site.is_sink or not others
        if tries_usual:
            yield self._fit(usual, RIDGES[0])
        distinct = self._fitter.most_distinct(others, _NUM_OTHER_TOKENS)
        if len(distinct) > 1:
            # A token also sets the scene for the text after it, so some retrieve better than others.
            shown = track(distinct, "Choosing the sink token")
            scores = {token: self._evaluator.with_exact_sink(token) for token in shown}
            distinct.sort(key=lambda token: -scores[token])
        for token in distinct:
            yield self._fit(token, RIDGES[0])
        for ridge in RIDGES[1:]:
            yield self._fit(usual if tries_usual or not distinct else distinct[0], ridge)

    def _adopt(self, fit: SinkFit) -> SinkChoice:
        token, drift_unaided = self._tokenizer.convert_ids_to_tokens(fit.token), self._drift_unaided
        add_fixed_changes(self._built.model, self._built.adapters, fit.changes, are_stored=False)
        logger.debug(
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
        return SinkChoice(token, is_kept=True)

    def _fall_back(self, failure: str, failed: list[SinkFit], may_be_causal: bool) -> SinkChoice:
        """Choose by retrieval among a change that leaves chats alone, plain bidirectional attention, and causal."""
        harmless = [fit for fit in failed if not fit.harms_chats and fit.text_error < torch.inf]
        nearest = min(harmless, key=lambda fit: fit.text_error, default=None)
        imperfect, plain, causal = "with the imperfect sink", "bidirectionally without a sink", "causally"
        scores = {plain: self._evaluator.without_sink(causal=False)}
        if nearest:
            with self._fitter.applying(nearest.changes):
                scores[imperfect] = self._evaluator.with_token(nearest.token)
        if may_be_causal:
            scores[causal] = self._evaluator.without_sink(causal=True)
        best = max(scores, key=scores.__getitem__)
        logger.warning(
            "The attention sink %s, because %s. On %d training pairs, the untrained model's nDCG is %s. "
            "So it embeds %s.",
            "is imperfect" if best == imperfect else "is not kept",
            nearest.fault if nearest and best == imperfect else failure,
            len(self._evaluator.batch.queries),
            ", ".join(f"{score:.2f} {way}" for way, score in scores.items()),
            f"{best}, as under --attn cccc" if best == causal else best,
        )
        if nearest and best == imperfect:
            return self._adopt(nearest)
        self._built.model.embeds_causally = best == causal
        return SinkChoice(self._token_of_base, failure=failure)

    def _fit(self, token: int, ridge: float) -> SinkFit:
        fit = self._fitter.fit(token, self._sites[token].depth, ridge)
        logger.debug("Sink token %s at ridge %g: %s.", self._tokenizer.convert_ids_to_tokens(token), ridge, fit.fault)
        return fit

    def _other_tokens(self) -> list[int]:
        if self._token_of_base or not self._encoder.sink_token:
            return []
        taken = {*self._corpus.supervised_ids(), *self._base.added_ids}
        return other_sink_tokens(self._tokenizer, self._encoder, taken)

    @cached_property
    def _drift_unaided(self) -> float:
        sites = list(self._sites.values())
        site = next((site for site in sites if site.is_sink), sites[0])
        return self._fitter.drift_unaided(self._plain_encoder, site.depth)

    @cached_property
    def _evaluator(self) -> _RetrievalEvaluator:
        plain_pairs = {"train_group_size": 1, "distill_weight": 0.0, "spans_per_passage": 0}
        sampler = PairSampler(self._corpus, with_values(self._config, batch_size=_NUM_PAIRS, **plain_pairs))
        # A batch may be a source's last, short one.
        batch = max(map(sampler.batch, range(1, 5)), key=lambda batch: len(batch.queries))
        has_added_token = self._encoder.text_leading != self._plain_encoder.text_leading
        return _RetrievalEvaluator(self._built.model, batch, has_added_token, self._world)


def _shortened(text: Tokens) -> Tokens:
    """Return the text's instruction, its first pooled tokens and its last token, which lasttoken pooling takes."""
    kept = np.cumsum(text.mask) < _MAX_POOLED_TOKENS
    kept[-1] = True
    return Tokens(text.ids[kept], text.mask[kept])
