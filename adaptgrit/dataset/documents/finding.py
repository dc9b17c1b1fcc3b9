"""Finds the files that a path or a glob names, and sorts them into documents, data files and the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from adaptgrit.dataset.documents.parsing import PARSERS
from adaptgrit.dataset.sources.beir import is_beir
from adaptgrit.dataset.sources.locate import local_paths
from adaptgrit.dataset.sources.source import DATA_SUFFIXES, data_suffix, system_refusal


@dataclass
class FoundFiles:
    """`data` has files of rows and BEIR folders. `named` has the paths that the entry gives without a search."""

    named: list[Path]
    documents: list[Path] = field(default_factory=list)
    data: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)


def find_files(entry: str) -> FoundFiles:
    """Return what `entry` names on disk. Hidden files and Word's lock files are passed over within a folder."""
    found, seen = FoundFiles(local_paths(entry, only_data=False)), set[Path]()
    for path in (file for named in found.named for file in _walk(named, seen)):
        if path.is_dir() or data_suffix(path.name) in DATA_SUFFIXES:
            found.data.append(path)
        else:
            (found.documents if path.suffix.lower() in PARSERS else found.others).append(path)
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
