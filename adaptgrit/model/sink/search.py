"""Scores ways of embedding on a few of the run's training pairs, so that the choice between them is a measured one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from adaptgrit.dataset.samplers import RetrievalBatch
from adaptgrit.dataset.tokens import PackedBatch, Tokens, pack
from adaptgrit.model.grit import GritModel, pool
from adaptgrit.model.sink.fitting import MICROBATCH_TOKENS, states_with_exact_sink, with_first_token
from adaptgrit.system.distributed import World

NUM_TRIAL_PAIRS = 48
# Texts are cut after this many pooled tokens, which bounds the trial's time.
_MAX_POOLED_TOKENS = 64


@dataclass(frozen=True)
class RetrievalTrial:
    """Each score is the untrained model's nDCG, without a cutoff, on the batch's queries and passages."""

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


def _shortened(text: Tokens) -> Tokens:
    """Return the text's instruction, its first pooled tokens and its last token, which lasttoken pooling takes."""
    kept = np.cumsum(text.mask) < _MAX_POOLED_TOKENS
    kept[-1] = True
    return Tokens(text.ids[kept], text.mask[kept])
