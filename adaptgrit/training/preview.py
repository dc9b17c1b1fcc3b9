"""`adaptgrit data`: prepares the data as `train` would, and describes it without training."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.loading import locate_data
from adaptgrit.dataset.report import (
    describe_source,
    dump_examples,
    find_contradictions,
    find_overlap,
    sample_rows,
    warn_of_columns,
)
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.training.base import open_base_of
from adaptgrit.training.job import prepare_job, with_trained_terminators
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.ownership import WriteOutput, claiming_file
from adaptgrit.utils.progress import Track, untracked

logger = logging.getLogger(__name__)

_NUM_SAMPLES = 2


def preview_data(config: TrainConfig, dump: Path | None, overwrite: bool, track: Track = untracked) -> dict[str, Any]:
    """Return the report that `adaptgrit data --json` prints. If `dump` is given, also write the examples to it."""
    with claiming_file(dump, "--dump", overwrite) if dump else nullcontext() as writing_dump:
        return _preview(config, writing_dump, track)


def _preview(config: TrainConfig, writing_dump: WriteOutput | None, track: Track) -> dict[str, Any]:
    sources = locate_data(config)
    base = open_base_of(config)
    job = prepare_job(config, sources, base, track)
    if base.files.has_weights:
        job = with_trained_terminators(job, StoredWeights(base, base.skeleton), track)
    elif job.stop_tokens:
        logger.info(
            "The weights are not downloaded, so `train` has yet to check that the base knows %s.", job.stop_tokens[0]
        )
    job.log_choices()
    try:
        job.schedule.check()
    except InputError as error:
        logger.warning("`train` would refuse this: %s", error)
    if writing_dump:
        with writing_dump() as path:
            dump_examples(path, job.data)

    def describe(corpus: Corpus) -> list[dict[str, Any]]:
        described: list[dict[str, Any]] = [
            describe_source(part, config.reading) | {"samples": sample_rows(part, base.tokenizer, _NUM_SAMPLES)}
            for part in corpus.parts
        ]
        for source in described:
            warn_of_columns(source["name"], source["columns"])
        return described

    return {
        "mode": job.config.objective.mode,
        "steps_per_epoch": job.schedule.steps_per_epoch,
        "num_steps": job.schedule.num_steps,
        "stop_tokens": job.stop_tokens,
        "sources": describe(job.data.train),
        "eval_sources": describe(job.data.held_out),
        "eval_overlap": find_overlap(job.data.train, job.data.held_out),
        "contradictions": find_contradictions(job.data.train),
    }
