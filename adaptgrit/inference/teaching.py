"""`mine --teacher`: a stronger model scores each row's passages, and vetoes negatives that it takes for matches."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from adaptgrit.config.flags import from_keywords
from adaptgrit.config.inference import LoadConfig, MineConfig
from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.errors import InputError
from adaptgrit.inference.external import ModelKind, model_kind
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.inference.scoring import score_pairs
from adaptgrit.pretrained.conventions import read_conventions
from adaptgrit.progress import Track

logger = logging.getLogger(__name__)

# The teacher scores this many candidates for each negative that is wanted, so that those it drops can be replaced.
CANDIDATES_PER_NEGATIVE = 2


@dataclass(frozen=True)
class Teacher:
    name: str
    kind: ModelKind
    flags: LoadConfig

    @classmethod
    def open(cls, name: str, flags: LoadConfig) -> "Teacher":
        """Check the teacher before any model loads. Of MODEL's `flags`, it takes those that are not about one model."""
        shared = {key: getattr(flags, key) for key in ("dtype", "trust_remote_code", "micro_batch_tokens")}
        own = from_keywords(LoadConfig, **shared)
        if (kind := model_kind(name, own)) == "bm25":
            raise InputError(
                "BM25 cannot tell a false negative.\nGive --teacher a cross-encoder or an embedding model."
            )
        if kind == "decoder" and not _is_trained_to_embed(open_model(name, own)):
            logger.warning(
                "%s has no sentence-transformers files, so it is taken for a plain language model, whose cosines make "
                "a poor teacher. Give a cross-encoder or an embedding model, unless it is one.",
                name,
            )
        return cls(name, kind, own)

    def review(
        self, pairs: Sequence[Pair], candidates: Sequence[Sequence[Text]], config: MineConfig, track: Track
    ) -> list[Pair]:
        """Return the pairs with their scores, and with the first of their `candidates` that are no false negatives.

        A false negative is one that the teacher does not score below the row's weakest positive by --teacher_margin.
        The negatives that a row came with all stay.
        """
        wanted = dict.fromkeys(
            (pair.query, text)
            for pair, found in zip(pairs, candidates, strict=True)
            for text in (*pair.positives, *pair.negatives, *found)
        )
        scores = dict(
            zip(wanted, score_pairs(self.name, self.kind, self.flags, [*wanted], track).tolist(), strict=True)
        )
        reviewed, num_dropped = [], 0
        for pair, found in zip(pairs, candidates, strict=True):
            limit = min(scores[pair.query, text] for text in pair.positives) - config.teacher_margin
            added: list[Text] = []
            for text in found:
                if len(added) == config.num_negatives:
                    break
                if scores[pair.query, text] < limit:
                    added.append(text)
                else:
                    num_dropped += 1
            negatives = (*pair.negatives, *added)
            row_scores = tuple(scores[pair.query, text] for text in pair.positives + negatives)
            reviewed.append(Pair(pair.query, pair.positives, negatives, row_scores))
        logger.info("The teacher dropped %s likely false negatives.", f"{num_dropped:,}")
        return reviewed

    def training_flags(self, num_negatives: int) -> str:
        """Return the flags with which `train` learns from this teacher's scores."""
        flags = f"--distill_weight 1 --train_group_size {num_negatives + 1}"
        return flags if self.kind == "cross-encoder" else f"{flags} --teacher_temperature 0.05"


def _is_trained_to_embed(opened: OpenModel) -> bool:
    return opened.is_trained or bool(read_conventions(opened.base.files.folder))
