"""Decides whether an --input or a --corpus is documents to split, or lines and rows to take as they are."""

import logging
from pathlib import Path

from adaptgrit.config.flags import InMemory
from adaptgrit.config.inference import Role, TextReadingConfig
from adaptgrit.dataset.documents.finding import find_files
from adaptgrit.dataset.documents.library import Library, read_library
from adaptgrit.dataset.passages import Passage, Passages, open_passages
from adaptgrit.errors import InputError
from adaptgrit.progress import Track

logger = logging.getLogger(__name__)


def open_texts(entry: str, role: Role, config: TextReadingConfig, track: Track) -> Library | Passages:
    """Return the entry's documents, or its lines or rows."""
    if config.read_as == "auto" and role == "document" and not isinstance(entry, InMemory):
        are_documents = _are_documents(entry)
    else:
        are_documents = config.read_as == "documents"
    return read_library([entry], config, track) if are_documents else open_passages(entry, role, config)


def read_corpus(entry: str, config: TextReadingConfig, track: Track) -> tuple[list[Passage], bool]:
    """Return the entry's passages that have text, and whether they come from documents."""
    if isinstance(texts := open_texts(entry, "document", config, track), Library):
        return texts.split(track), True
    if not (passages := [passage for passage in texts if passage.text.text.strip()]):
        raise InputError(f"{entry} has no text.\nGive a file with a text on each line, or in each row.")
    return passages, False


def _are_documents(entry: str) -> bool:
    """A folder of rows may have a README, and a text file that is named alone is a list of texts."""
    found, named = find_files(entry), Path(entry).expanduser()
    if found.data and all(path.stem.upper() in ("README", "LICENSE", "LICENCE") for path in found.documents):
        for path in found.documents:
            logger.info("%s is left out as a note on the rows beside it. --read_as documents reads it too.", path)
        return False
    return bool(found.documents) and not (found.documents == [named] and named.suffix.lower() == ".txt")
