"""Reads a set of documents into passages, without duplicates, and reports the files that gave none."""

import dataclasses
import itertools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import xxhash

from adaptgrit.atomic import digest_of
from adaptgrit.config.flags import InMemory
from adaptgrit.config.inference import TextReadingConfig
from adaptgrit.dataset.cache import CacheTable
from adaptgrit.dataset.documents.finding import find_files
from adaptgrit.dataset.documents.parsing import PARSERS, Document, Section, UnreadableDocument, parse_document
from adaptgrit.dataset.documents.splitting import Chunk, TokenLimit, split_document
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.passages import Passage, open_passages
from adaptgrit.dataset.sources.locate import missing_error
from adaptgrit.dataset.sources.source import combine_fingerprints
from adaptgrit.dataset.spacing import gist
from adaptgrit.errors import InputError
from adaptgrit.extras import require_extra
from adaptgrit.progress import Track
from adaptgrit.retrieval.words import split_words

logger = logging.getLogger(__name__)

# Raise this with any change that would parse or split a file otherwise.
_READER_VERSION = 1
_LINK_TARGET = re.compile(r"\]\([^()\s]*\)")
_FILES_PER_WRITE = 64
_FILES_NAMED = 20
# A shorter text, such as "Two years.", means something else under another heading.
_FEWEST_WORDS_THAT_STAND_ALONE = 20


@dataclasses.dataclass(frozen=True)
class Library:
    """Parsed documents by name. `skipped` says why each other file gave no text."""

    documents: dict[str, Document]
    skipped: dict[str, str]
    max_tokens: int

    def split(self, track: Track, model_limit: TokenLimit | None = None) -> list[Passage]:
        """Return the distinct passages. Those that `model_limit` would cut short are split further."""
        limits = [TokenLimit(self.max_tokens), *filter(None, [model_limit])]
        passages, seen, seen_documents, num_duplicates = [], set(), set(), 0
        for name, (whole, chunks) in self._split_each(limits, track):
            counts, is_copy = Counter[str](), whole in seen_documents
            seen_documents.add(whole)
            for key, *parts in chunks:
                chunk = Chunk(*parts)
                counts[chunk.anchor] += 1
                if key in seen or is_copy:
                    num_duplicates += 1
                    continue
                seen.add(key)
                place = f"{name}#{chunk.anchor}" if chunk.anchor else name
                place += f" ({counts[chunk.anchor]})" if counts[chunk.anchor] > 1 else ""
                passages.append(Passage(place, Text(chunk.text), name, len(chunk.text) - len(chunk.body)))
        counts_shown = (f"{n:,}" for n in (len(self.documents), len(passages), num_duplicates, len(self.skipped)))
        logger.info("Documents: %s. Passages: %s. Duplicates dropped: %s. Files skipped: %s.", *counts_shown)
        if model_limit and model_limit.max_tokens < self.max_tokens:
            logger.info("Passages are split to fit the model's limit of %d tokens.", model_limit.max_tokens)
        return passages

    def _split_each(self, limits: list[TokenLimit], track: Track) -> Iterator[tuple[str, Any]]:
        """Yield each document's name, its duplicate key, and its chunks with theirs. Only new content is split."""
        recipe = _READER_VERSION, [(limit.max_tokens, limit.tokenizer) for limit in limits]
        remaining = iter(track(self.documents.items(), "Splitting documents", len(self.documents)))
        with closing(CacheTable("documents")) as cache:
            while batch := dict(itertools.islice(remaining, _FILES_PER_WRITE)):
                keys = {name: combine_fingerprints(recipe, name, _to_json(batch[name])) for name in batch}
                stored = cache.get([*keys.values()])
                new = {
                    key: _split_to_bytes(name, batch[name], limits) for name, key in keys.items() if key not in stored
                }
                cache.put(new.items())
                stored |= new
                yield from ((name, json.loads(stored[key])) for name, key in keys.items())


def _split_to_bytes(name: str, document: Document, limits: list[TokenLimit]) -> bytes:
    whole = _duplicate_key(" ".join(" ".join((*each.headings, each.text)) for each in document.sections), name)
    chunks = split_document(document, _title_from_name(name), limits)
    rows = [(_duplicate_key(each.body, each.heading), each.anchor, each.heading, each.body) for each in chunks]
    return json.dumps([whole, rows]).encode()


def _to_json(document: Document) -> list[Any]:
    return [document.title, [(each.headings, each.text, each.page) for each in document.sections]]


def read_library(entries: Sequence[str], config: TextReadingConfig, track: Track) -> Library:
    """Parse the documents that the entries name. Each row of a data file that is named outright is a document too."""
    require_extra(
        "documents", "reading documents", "bs4", "lxml", "mammoth", "markdownify", "pypdfium2", "semantic_text_splitter"
    )
    files: list[Path] = []
    others: list[Path] = []
    documents: dict[str, Document] = {}
    for entry in entries:
        if isinstance(entry, InMemory):
            documents |= _rows_as_documents(entry, config)
            continue
        if not (found := find_files(entry)).named:
            raise missing_error(entry)
        files += found.documents
        others += found.others + [path for path in found.data if path not in found.named]
        for path in (path for path in found.data if path in found.named):
            documents |= _rows_as_documents(str(path), config)
    skipped = {}
    for name, outcome in _parse_files(list(dict.fromkeys(files)), config.data_encoding, track):
        if isinstance(outcome, str):
            skipped[name] = outcome
        else:
            documents[name] = outcome
    _report_gaps(documents, skipped, others)
    if not documents:
        raise InputError(
            f"{', '.join(entries)} holds no document with text.\nGive files whose names end in {', '.join(PARSERS)}; "
            "put a scan through OCR first."
        )
    skipped |= {_name_of(path): "of another type" for path in others}
    return Library(documents, skipped, config.passage_tokens)


def _rows_as_documents(entry: str, config: TextReadingConfig) -> dict[str, Document]:
    documents: dict[str, Document] = {}
    for row in open_passages(entry, "document", config):
        if row.text.text.strip():
            # Rows that share an id are parts of one document.
            document = documents.setdefault(f"{_name_of(Path(entry))}#{row.name}", Document("", []))
            document.sections.append(Section((), row.text.text))
    return documents


def _parse_files(files: list[Path], code_page: str | None, track: Track) -> Iterator[tuple[str, Document | str]]:
    """Yield each file's name, with its document or the reason why it has none. Only new content is parsed."""
    remaining = iter(track(files, "Reading documents", len(files)))
    with closing(CacheTable("documents")) as cache:
        while batch := list(itertools.islice(remaining, _FILES_PER_WRITE)):
            parsed: dict[str, bytes] = {}
            yield from ((_name_of(path), _parse_once(path, code_page, cache, parsed)) for path in batch)
            cache.put(parsed.items())


def _parse_once(path: Path, code_page: str | None, cache: CacheTable, parsed: dict[str, bytes]) -> Document | str:
    """Return the file's document from the cache, or else parse it and add it to `parsed`."""
    if not path.is_file():
        return "a broken link, a pipe or a device"
    try:
        key = combine_fingerprints(_READER_VERSION, digest_of(path), path.suffix.lower(), code_page)
        if stored := cache.get([key]).get(key):
            title, sections = json.loads(stored)
            return Document(title, [Section(tuple(headings), text, page) for headings, text, page in sections])
        document = parse_document(path, code_page)
    except (OSError, UnreadableDocument) as error:
        return getattr(error, "strerror", None) or str(error)
    if not any(re.search(r"\w", section.text) for section in document.sections):
        return "no text, as in a scan" if path.suffix.lower() in (".pdf", ".docx") else "no text"
    # Plain text is read as quickly as the cache is.
    if path.suffix.lower() != ".txt":
        parsed[key] = json.dumps(_to_json(document)).encode()
    return document


def _report_gaps(documents: dict[str, Document], skipped: dict[str, str], others: list[Path]) -> None:
    lines = [f"{name} is skipped ({reason})." for name, reason in skipped.items()]
    for name, document in documents.items():
        if pages := [str(each.page) for each in document.sections if each.page and not each.text.strip()]:
            listed = ", ".join(pages[:10]) + ", …" * (len(pages) > 10)
            lines.append(f"{name} has no text on {len(pages):,} of {len(document.sections):,} pages ({listed}).")
    for line in lines[:_FILES_NAMED]:
        logger.warning("%s", line)
    if rest := lines[_FILES_NAMED:]:
        logger.warning("%s more files lack text in whole or in part.", f"{len(rest):,}")
    if by_suffix := Counter(path.suffix.lower() or "no suffix" for path in others):
        kinds = ", ".join(f"{suffix}: {count:,}" for suffix, count in by_suffix.most_common(10))
        logger.warning("Files of other types are skipped (%s), such as %s.", kinds, _name_of(others[0]))


def _name_of(path: Path) -> str:
    """Return the path as text that can be written as UTF-8, even if the file system's name cannot."""
    return os.fsencode(path).decode(errors="replace")


def _title_from_name(name: str) -> str:
    """Return the words of a file's name, or nothing for a row of a data file or a name that is a mere number."""
    path = Path(name)
    is_telling = path.suffix.lower() in PARSERS and re.search(r"[^\W\d_]{2}", path.stem)
    return " ".join(path.stem.replace("_", " ").split()) if is_telling else ""


def _duplicate_key(text: str, heading: str) -> int:
    """Return a hash that is the same for copies of a text, also in another format. A short one's includes `heading`."""
    words = split_words(_LINK_TARGET.sub("", text).replace("_", " "))
    plain = " ".join(words) if len(words) >= _FEWEST_WORDS_THAT_STAND_ALONE else gist(f"{heading}\n{text}")
    return xxhash.xxh3_64_intdigest(re.sub(r"[*`]", "", plain).encode())
