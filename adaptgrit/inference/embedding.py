"""`adaptgrit embed`: streams texts through the model, and writes their vectors to a .npy file."""

import logging
from pathlib import Path

import numpy as np

from adaptgrit.atomic import check_space
from adaptgrit.config.inference import EmbedConfig
from adaptgrit.dataset.passages import Passages, open_passages
from adaptgrit.errors import InputError, RunError
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import open_model
from adaptgrit.model.pooling import truncate_vectors
from adaptgrit.ownership import WriteOutput, claiming_file
from adaptgrit.progress import Track

logger = logging.getLogger(__name__)


def embed_file(config: EmbedConfig, track: Track) -> Path:
    """Write a vector for each text of the input to --output, and return its path."""
    target = Path(config.output).expanduser()
    with claiming_file(target, "--output", overwrite=True) as writing:
        _embed(config, target, writing, track)
    return target


def _embed(config: EmbedConfig, target: Path, writing: WriteOutput, track: Track) -> None:
    passages = open_passages(config.input, config.role, config.texts)
    num_texts = count_passages(passages, config.input)
    opened = open_model(config.model, config.load)
    opened.check_embeds()
    width = config.truncate_dim or opened.base.vector_width
    opened.base.check_vector_sizes([width], "--truncate_dim")
    check_space(target, 4 * num_texts * width, "the output", "choose another disk")
    engine = Engine(opened, track)

    with writing() as staging, staging.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (num_texts, width)}
        )
        texts, num_written = (passage.text for passage in track(passages, "Embedding", num_texts)), 0
        for vectors in engine.embed(texts, config.role):
            file.write(truncate_vectors(vectors, config.truncate_dim).numpy().tobytes())
            num_written += len(vectors)
        if num_written != num_texts:
            raise RunError(f"{config.input} changed while it was read, so nothing was written.\nRun it again.")
    logger.info("Embedded %s texts, as %d values each.", f"{num_texts:,}", width)


def count_passages(passages: Passages, name: str) -> int:
    """Return the number of passages. Warn about blank ones, and raise `InputError` if all are blank.

    Every row is read, so a bad row is reported before the model loads.
    """
    num_texts = num_blank = 0
    first_blank = ""
    for passage in passages:
        num_texts += 1
        if not passage.text.text.strip():
            num_blank, first_blank = num_blank + 1, first_blank or passage.name
    if num_blank == num_texts:
        raise InputError(f"{name} has no text.\nGive a file with a text on each line, or in each row.")
    if num_blank:
        logger.warning("%s has blank texts (%d, from %s), which keep their places.", name, num_blank, first_blank)
    return num_texts
