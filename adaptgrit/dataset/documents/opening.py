"""Decides whether an --input or a --corpus is documents to split, or lines and rows to take as they are."""

import logging

from adaptgrit.config.flags import InMemory
from adaptgrit.config.inference import Role, TextReadingConfig
from adaptgrit.dataset.documents.finding import FoundFiles, find_files
from adaptgrit.dataset.documents.library import Library, read_library
from adaptgrit.dataset.passages import Passage, Passages, open_passages
from adaptgrit.errors import InputError
from adaptgrit.progress import Track

logger = logging.getLogger(__name__)


def open_texts(entry: str, role: Role, config: TextReadingConfig, track: Track) -> Library | Passages:
    """Return the entry's documents, or its lines or rows. Whatever can be read as lines or rows is, by default."""
    if config.read_as == "auto" and role == "document" and not isinstance(entry, InMemory):
        are_documents = _are_documents(entry, find_files(entry), config)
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


def _are_documents(entry: str, found: FoundFiles, config: TextReadingConfig) -> bool:
    if not found.documents:
        return False
    named = set(found.named)
    if found.data:
        # A folder of manuals may have a stray table, and a folder of rows a README.
        is_described = all(path.stem.upper() in ("README", "LICENSE") for path in found.documents)
        if not is_described and not _reads_as_rows(entry, config):
            return True
        logger.warning(
            "%s is read as rows, without its %s documents, such as %s. `--read_as documents` reads those instead.",
            entry,
            f"{len(found.documents):,}",
            found.documents[0],
        )
        return False
    if any(path not in named or path.suffix.lower() in (".pdf", ".docx") for path in found.documents):
        return True
    if any(path.suffix.lower() != ".txt" for path in found.documents):
        logger.warning("%s is read as one passage a line. `--read_as documents` splits it at its headings.", entry)
    return False


def _reads_as_rows(entry: str, config: TextReadingConfig) -> bool:
    """Return whether the first row of every data file has a text."""
    try:
        for source in open_passages(entry, "document", config).sources:
            next(iter(Passages([source], "document", config.text_field)), None)
    except InputError:
        return False
    return True
