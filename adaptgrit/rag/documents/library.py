"""Finds documents, parses each by its suffix and reads them into passages, without duplicates."""

import codecs
import itertools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from adaptgrit.config.commands import Role, TextReadingConfig
from adaptgrit.config.flags import InMemory
from adaptgrit.dataset.cache import CacheTable
from adaptgrit.dataset.examples import Text, normalise_spacing
from adaptgrit.dataset.readers.beir import is_beir
from adaptgrit.dataset.readers.files import NAME_THE_ENCODING, has_undecoded_bytes, open_text
from adaptgrit.dataset.readers.locate import local_paths, missing_error
from adaptgrit.dataset.readers.source import DATA_SUFFIXES, combine_fingerprints, data_suffix, system_refusal
from adaptgrit.dataset.reading import Passage, Passages, open_passages
from adaptgrit.rag.documents.document import (
    MAX_TEXT_BYTES,
    Chunk,
    Document,
    Section,
    TokenLimit,
    UnreadableDocument,
    check_size,
    has_content,
    split_document,
)
from adaptgrit.utils.errors import InputError, require_extra, summarise
from adaptgrit.utils.files import digest_of
from adaptgrit.utils.progress import track

logger = logging.getLogger(__name__)

_PYTHON_NAMES = {"windows-31j": "cp932", "windows-874": "cp874", "iso-8859-8-i": "iso8859-8"}
# Pages that declare one of these encodings are written in its extension, and browsers read them so.
_AS_BROWSERS_READ = {
    **dict.fromkeys(("iso8859-1", "ascii"), "cp1252"),
    **dict.fromkeys(("gb2312", "gbk"), "gb18030"),
    **{"shift_jis": "cp932", "euc_kr": "cp949", "big5": "cp950", "iso8859-9": "cp1254", "tis-620": "cp874"},
}

_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".rst", ".html", ".htm", ".pdf", ".docx")

# Raise this with any change that would parse or split a file otherwise.
_READER_VERSION = 2
_EMPHASIS_OR_LINK = re.compile(r"(?<!\S)(\*\*?|`)([^\s*`][^*`\n]*)\1(?!\w)|\[([^][\n]+)\]\([^()\s]*\)")
_FILES_PER_WRITE = 64
_FILES_NAMED = 20
# What file managers and browsers add to the name of a copy.
_MARK_OF_A_COPY = re.compile(r"^copy of |([ -]+(copy( \d+)?|\(\d+\)))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Library:
    """Parsed documents by name, and the `paths` of those that are in files. `skipped` says why others gave no text."""

    documents: dict[str, Document]
    paths: dict[str, Path]
    skipped: dict[str, str]
    max_tokens: int

    def split(self, model_limit: TokenLimit | None = None) -> list[Passage]:
        """Return the distinct passages. Those that `model_limit` would cut short are split further."""
        limits = [TokenLimit(self.max_tokens), *filter(None, [model_limit])]
        passages, copies, seen, num_duplicates = [], [], set(), 0
        originals: dict[int, str] = {}
        for name, (document_key, chunks) in self._split_each(limits):
            counts = Counter[str]()
            original = originals.setdefault(document_key, name)
            if original != name:
                copies.append(f"{name} of {original}")
            for key, *parts in chunks:
                chunk = Chunk(*parts)
                counts[chunk.anchor] += 1
                if key in seen or original != name:
                    num_duplicates += 1
                    continue
                seen.add(key)
                place = f"{name}#{chunk.anchor}" if chunk.anchor else name
                place += f" ({counts[chunk.anchor]})" if counts[chunk.anchor] > 1 else ""
                body_start = len(chunk.text) - len(chunk.body)
                passages.append(Passage(place, Text(chunk.text), name, body_start, self.paths.get(name)))
        counts_shown = (f"{n:,}" for n in (len(self.documents), len(passages), num_duplicates, len(self.skipped)))
        logger.info("Documents: %s. Passages: %s. Duplicates dropped: %s. Files skipped: %s.", *counts_shown)
        if copies:
            logger.info("Whole copies: %s.", "; ".join(copies[:5]) + "; …" * (len(copies) > 5))
        if model_limit and model_limit.max_tokens < self.max_tokens:
            logger.info("Passages are split to fit the model's limit of %d tokens.", model_limit.max_tokens)
        return passages

    def _split_each(self, limits: list[TokenLimit]) -> Iterator[tuple[str, Any]]:
        """Yield each document's name, its duplicate key, and its chunks with theirs. Only new content is split."""
        recipe = _READER_VERSION, [(limit.max_tokens, limit.tokenizer) for limit in limits]
        remaining = iter(track(self.documents.items(), "Splitting documents"))
        with closing(CacheTable("documents")) as cache:
            while batch := dict(itertools.islice(remaining, _FILES_PER_WRITE)):
                keys = {name: combine_fingerprints(recipe, name, _to_json(batch[name])) for name in batch}
                # A text that is in no file is not put on disk.
                sources = {key: self.paths[name] for name, key in keys.items() if name in self.paths}
                stored = cache.get(sources)
                new = {
                    key: _split_to_bytes(name, batch[name], limits) for name, key in keys.items() if key not in stored
                }
                cache.put({key: value for key, value in new.items() if key in sources}, sources)
                stored |= new
                yield from ((name, json.loads(stored[key])) for name, key in keys.items())
            cache.forget_edited()


def open_texts(entry: str | InMemory, role: Role, config: TextReadingConfig) -> Library | Passages:
    """Return the entry's documents, or its lines or rows."""
    if config.read_as == "auto" and role == "document" and not isinstance(entry, InMemory):
        are_documents = _are_documents(entry)
    else:
        are_documents = config.read_as == "documents"
    return read_library([entry], config) if are_documents else open_passages(entry, role, config)


def read_corpus(entry: str | InMemory, config: TextReadingConfig) -> tuple[list[Passage], bool]:
    """Return the entry's passages that have text, and whether they come from documents."""
    texts = open_texts(entry, "document", config)
    if isinstance(texts, Library):
        return texts.split(), True
    passages = [passage for passage in texts if passage.text.text.strip()]
    if not passages:
        raise InputError(f"{entry} has no text.\nGive a file with a text on each line, or in each row.")
    return passages, False


def read_library(entries: Sequence[str | InMemory], config: TextReadingConfig) -> Library:
    """Parse the documents that the entries name. Each row of a data file is a document too."""
    libraries = "bs4", "lxml", "mammoth", "markdownify", "pypdf", "pypdfium2", "semantic_text_splitter"
    require_extra("documents", "reading documents", *libraries)
    files: list[Path] = []
    others: list[Path] = []
    named: set[Path] = set()
    rows: list[tuple[str, Passage]] = []
    skipped = {}
    for entry in entries:
        if isinstance(entry, InMemory):
            rows += _rows_of(entry, config)
            continue
        found = _find_files(entry)
        if not found.named:
            raise missing_error(entry)
        files += found.documents
        others += found.others
        named.add(Path(entry).expanduser())
        for path in found.data:
            if path in found.named and not (found.documents and config.read_as == "auto"):
                rows += _rows_of(str(path), config)
            elif config.read_as == "auto" and not path.name.endswith(".ids.jsonl"):
                try:
                    rows += _rows_of(str(path), config)
                except InputError as error:
                    skipped[_name_of(path)] = str(error).partition("\n")[0].removeprefix(str(path)).strip(",: .")
            else:
                others.append(path)
    documents: dict[str, Document] = {}
    paths = {_name_of(path): path for path in files} | {name: row.path for name, row in rows if row.path}
    for name, row in rows:
        # Rows that share an id are parts of one document.
        documents.setdefault(name, Document("", [])).sections.append(Section((), row.text.text))
    for path, outcome in _parse_files(list(dict.fromkeys(files)), config.data_encoding):
        if isinstance(outcome, Document):
            documents[_name_of(path)] = outcome
        elif isinstance(outcome, _UndecodedDocument) and (path in named or len(files) == 1):
            raise InputError(f"{_name_of(path)} cannot be decoded.\n{NAME_THE_ENCODING}.")
        else:
            skipped[_name_of(path)] = getattr(outcome, "strerror", None) or str(outcome)
    _report_gaps(documents, skipped, others)
    if not documents:
        raise InputError(
            f"{', '.join(map(str, entries))} holds no document with text.\n"
            f"Give files whose names end in {', '.join(_SUFFIXES)}; put a scan through OCR first."
        )
    skipped |= {_name_of(path): "of another type" for path in others}
    return Library(documents, paths, skipped, config.passage_tokens)


def _are_documents(entry: str) -> bool:
    """A folder of rows may have a README, and a text file that is named alone is a list of texts."""
    found, named = _find_files(entry), Path(entry).expanduser()
    if found.data and all(path.stem.upper() in ("README", "LICENSE", "LICENCE") for path in found.documents):
        for path in found.documents:
            logger.info("%s is left out as a note on the rows beside it. --read_as documents reads it too.", path)
        return False
    return bool(found.documents) and not (found.documents == [named] and named.suffix.lower() == ".txt")


@dataclass
class _FoundFiles:
    """`data` has files of rows and BEIR folders. `named` has the paths that the entry gives without a search."""

    named: list[Path]
    documents: list[Path] = field(default_factory=list)
    data: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)


def _find_files(entry: str) -> _FoundFiles:
    """Return what `entry` names on disk. Hidden files and Word's lock files are passed over within a folder."""
    found, seen = _FoundFiles(local_paths(entry, only_data=False)), set[Path]()
    for path in (file for named in found.named for file in _walk(named, seen)):
        if path.is_dir() or data_suffix(path.name) in DATA_SUFFIXES:
            found.data.append(path)
        else:
            (found.documents if path.suffix.lower() in _SUFFIXES else found.others).append(path)
    return found


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    if not path.is_dir() or is_beir(path):
        yield path
    # A link may lead back to a folder above it.
    elif (resolved := path.resolve()) not in seen:
        seen.add(resolved)
        try:
            children = sorted(path.iterdir())
        except OSError as error:
            raise system_refusal(f"{path} cannot be read", error, "Check its permissions") from None
        for child in children:
            if not child.name.startswith((".", "~$", "__MACOSX")):
                yield from _walk(child, seen)


def _rows_of(entry: str | InMemory, config: TextReadingConfig) -> list[tuple[str, Passage]]:
    """Return the rows that have text, each with the name of its document."""
    name = str(entry) if isinstance(entry, InMemory) else _name_of(Path(entry))
    return [(f"{name}#{row.name}", row) for row in open_passages(entry, "document", config) if row.text.text.strip()]


def _parse_files(files: list[Path], encoding: str | None) -> Iterator[tuple[Path, Document | Exception]]:
    """Yield each file with its document, or with the reason why it has none. Only new content is parsed."""
    remaining = iter(track(files, "Reading documents"))
    with closing(CacheTable("documents")) as cache:
        while batch := list(itertools.islice(remaining, _FILES_PER_WRITE)):
            parsed: dict[str, bytes] = {}
            sources: dict[str, Path] = {}
            without_text = []
            for path in batch:
                try:
                    yield path, _parse_once(path, encoding, cache, parsed, sources)
                except (OSError, UnreadableDocument) as error:
                    without_text.append(path)
                    yield path, error
            cache.put(parsed, sources)
            cache.forget_edited(without_text)


def _parse_once(
    path: Path, encoding: str | None, cache: CacheTable, parsed: dict[str, bytes], sources: dict[str, Path]
) -> Document:
    """Return the file's document from the cache, or else parse it and add it to `parsed` and `sources`."""
    if not path.is_file():
        raise UnreadableDocument("a broken link, a pipe or a device")
    key = combine_fingerprints(_READER_VERSION, digest_of(path), path.suffix.lower(), encoding)
    if stored := cache.get({key: path}).get(key):
        title, sections, losses = json.loads(stored)
        return Document(title, [Section(tuple(headings), text, page) for headings, text, page in sections], (*losses,))
    document = parse_document(path, encoding)
    if not any(has_content(section.text) for section in document.sections):
        raise UnreadableDocument("no text, as in a scan" if path.suffix.lower() in (".pdf", ".docx") else "no text")
    # Plain text is read as quickly as the cache is.
    if path.suffix.lower() != ".txt":
        parsed[key], sources[key] = json.dumps(_to_json(document)).encode(), path
    return document


class _UndecodedDocument(UnreadableDocument):
    """A text file whose encoding is not known."""


def parse_document(path: Path, encoding: str | None) -> Document:
    """Parse a file by its suffix, and as plain text if that is unknown. Raise `UnreadableDocument` if it is damaged."""
    suffix = path.suffix.lower()
    # The parsers' libraries are an extra, and slow to import, so each is imported where it is needed.
    try:
        if suffix == ".pdf":
            from adaptgrit.rag.documents.pdf import parse_pdf

            return parse_pdf(path)
        if suffix == ".docx":
            from adaptgrit.rag.documents.word import parse_docx

            return parse_docx(path)
        if suffix in (".html", ".htm"):
            from adaptgrit.rag.documents.markup import parse_html

            return parse_html(_read_text(path, _html_encoding(path, encoding)))
        if suffix in (".md", ".markdown", ".mdx"):
            from adaptgrit.rag.documents.markup import parse_markdown

            return parse_markdown(_read_text(path, encoding))
        return Document("", [Section((), _read_text(path, encoding))])
    except UnreadableDocument:
        raise
    except Exception as error:
        # The libraries have no common class for the errors of a damaged file.
        raise UnreadableDocument(f"damaged or protected: {summarise(error)}") from None


def _read_text(path: Path, encoding: str | None) -> str:
    check_size(path.stat().st_size)
    with open_text(path, encoding) as file:
        text = file.read(MAX_TEXT_BYTES + 1)
    check_size(len(text))
    if "\0" in text or has_undecoded_bytes(text):
        raise _UndecodedDocument("damaged, or in an encoding that --data_encoding must name")
    return re.sub(r"\r\n?", "\n", text)


def _html_encoding(path: Path, encoding: str | None) -> str | None:
    """Return the encoding that a page declares, or else `encoding`, which is the user's."""
    from bs4.dammit import EncodingDetector

    with path.open("rb") as file:
        head = re.sub(rb"(?s)<!--.*?(-->|\Z)", b"", file.read(2**16)).partition(b"<body")[0]
    label = EncodingDetector.find_declared_encoding(head, is_html=True, search_entire_document=True) or "utf-8"
    try:
        declared = codecs.lookup(_PYTHON_NAMES.get(label, label.removeprefix("x-"))).name
    except LookupError:
        declared = "utf-8"
    declared = _AS_BROWSERS_READ.get(declared, declared)
    # Editors declare UTF-8 or Latin-1 whatever a page is in, so the user's word counts for more than those.
    is_overruled = "utf" in declared or (encoding and declared == "cp1252")
    return encoding if is_overruled else declared


def _split_to_bytes(name: str, document: Document, limits: list[TokenLimit]) -> bytes:
    # Where only a file's name says what it is about, the same text under another name is no copy.
    title = document.title or _MARK_OF_A_COPY.sub("", _title_from_name(name))
    content = " ".join([title, *(" ".join((*each.headings, each.text)) for each in document.sections)])
    chunks = split_document(document, _title_from_name(name), limits)
    rows = [(_duplicate_key(each.text), each.anchor, each.heading, each.body) for each in chunks]
    return json.dumps([_duplicate_key(content), rows]).encode()


def _to_json(document: Document) -> list[Any]:
    return [document.title, [(each.headings, each.text, each.page) for each in document.sections], document.losses]


def _report_gaps(documents: dict[str, Document], skipped: dict[str, str], others: list[Path]) -> None:
    lines = [f"{name} is skipped ({reason})." for name, reason in skipped.items()]
    for name, document in documents.items():
        if pages := [str(each.page) for each in document.sections if each.page and not each.text.strip()]:
            listed = ", ".join(pages[:10]) + ", …" * (len(pages) > 10)
            lines.append(f"{name} has no text on {len(pages):,} of {len(document.sections):,} pages ({listed}).")
        if document.losses:
            lines.append(f"{name} is read without {', '.join(document.losses)}.")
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
    is_telling = path.suffix.lower() in _SUFFIXES and re.search(r"[^\W\d_](?:[^\W_]|-\d)", path.stem)
    return " ".join(path.stem.replace("_", " ").split()) if is_telling else ""


def _duplicate_key(text: str) -> int:
    """Return a hash that is the same for texts that differ only in spacing and in Markdown's emphasis and links."""
    plain = _EMPHASIS_OR_LINK.sub(lambda found: found[2] or found[3], text)
    return xxhash.xxh3_64_intdigest(normalise_spacing(plain).encode())
