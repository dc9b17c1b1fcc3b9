"""What makes a comparison fair: equal length limits, and knowing which rows a model was trained on."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from adaptgrit.config.flags import with_values
from adaptgrit.config.inference import EvalConfig
from adaptgrit.evaluation.eval_set import EvalSet
from adaptgrit.inference.opening import OpenModel

logger = logging.getLogger(__name__)


def with_equal_limits(config: EvalConfig, models: Sequence[OpenModel], retrieves: bool) -> EvalConfig:
    """Return the flags with one value of each length limit, where these models would otherwise differ in it.

    That is the longest that any of them was trained with, within the shortest context.
    """
    context = min((each.base.max_positions or 2**62 for each in models), default=2**62)
    trained = [each for each in models if each.is_trained] or models
    limits = {"generative_max_len": min(config.generative_max_len, context)}
    for name in ("query_max_len", "passage_max_len") if retrieves else ():
        if len({getattr(each.spec.embedding, name) for each in models}) > 1:
            limits[name] = min(context, max(getattr(each.spec.embedding, name) for each in trained))
            logger.info("The models differ in --%s, so all are scored at %s.", name, limits[name])
    return with_values(config, **limits)


def with_limits_of(config: EvalConfig, opened: OpenModel) -> OpenModel:
    limits = {name: getattr(config.load, name) for name in ("query_max_len", "passage_max_len")}
    within: dict[str, Any] = {
        name: min(limit, opened.base.max_positions or limit) for name, limit in limits.items() if limit
    }
    embedding = dataclasses.replace(opened.spec.embedding, **within)
    return dataclasses.replace(opened, spec=dataclasses.replace(opened.spec, embedding=embedding))


def count_trained_rows(name: str, opened: OpenModel, data: EvalSet) -> int | None:
    """Return how many rows have a query or prompt that the model or an ancestor trained on. None if unknown."""
    known = opened.known_rows
    if opened.is_trained and not (known and known.is_complete):
        logger.warning(
            "There is no record here of the rows that %s or an ancestor trained on, so any of these may be among them.",
            name,
        )
    count = sum(map(known.has_trained_on, data.questions)) if known else None
    return count if known and (count or known.is_complete) else None
