"""Turns an entry of --train_data or --eval_data into sources: `PATH`, `GLOB` or `NAME[:CONFIG]`, then `@SPLIT[a:b]`."""

import glob
import logging
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal

from adaptgrit.config.flags import HELD_OUT_SPLITS, PYTHON_ROWS, InMemory
from adaptgrit.dataset.readers.beir import is_beir, open_beir
from adaptgrit.dataset.readers.source import (
    DATA_SUFFIXES,
    FileSource,
    PythonSource,
    ReadOptions,
    SlicedSource,
    Source,
    data_suffix,
)
from adaptgrit.utils.errors import InputError, suggest, summarise

logger = logging.getLogger(__name__)

_ENTRY = re.compile(r"(?P<name>.+?)(@(?P<split>[\w.-]*))?(\[(?P<start>(-?\d+%?)?):(?P<stop>(-?\d+%?)?)\])?", re.DOTALL)
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/[\w.-]+)?)(:(?P<config>[\w.+-]+))?")
# What `Dataset.save_to_disk` writes beside the rows.
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HELD_OUT = "test|testset|dev|val|valid|validation|eval|held[_-]?out|hold[_-]?out"
# A file or folder with no other name than a split's and a shard's, or one that `synthesize` held out.
_ONLY_A_HELD_OUT_NAME = re.compile(rf"(?i)^({_HELD_OUT})([\d_-]|of|set)*(-[\da-f]{{16}})?(\.|$)|\.heldout\.")
# Beside a file that is named for training, a split's name also counts as one word of several.
_HELD_OUT_NAME = re.compile(rf"(?i)(?<![a-z])({_HELD_OUT})(?![a-z])")
_TRAINING_NAME = re.compile(r"(?i)^train(ing)?([\d\W_]|$)|[\W_]train(ing)?([\d_-]|of)*(\.|$)")

Side = Literal["train", "held_out"]


def locate_sources(
    entry: str | InMemory, options: ReadOptions, side: Side | None = None, kept: Collection[str] = ()
) -> list[Source]:
    """Return the sources that one entry names.

    Args:
        entry: A path, a glob, a name on the Hub, or rows.
        options: How text files are read.
        side: What the rows are for. It chooses the default split, and among the files of a folder or a glob.
        kept: The fingerprints of sources that stay whatever their names, since a resumed run has trained on them.
    """
    if isinstance(entry, InMemory):
        return [PythonSource(PYTHON_ROWS, entry.value)]
    if entry == PYTHON_ROWS:
        raise InputError("these settings were saved from a run on rows held in Python.\nGive the data again.")
    name, split, bounds = _parse_entry(entry)
    splits = HELD_OUT_SPLITS if side == "held_out" else ("train",)
    paths = local_paths(name)
    if not paths:
        hub = _HUB_NAME.fullmatch(name)
        if not hub or _looks_local(name):
            raise missing_error(name)
        parts = _open_hub_split(hub["name"], hub["config"], [split] if split else splits, options)
        return [SlicedSource(entry, parts, *bounds)]

    found = _find_data(paths)
    if not found:
        raise InputError(
            f"{name} holds no data files.\nTheir names must end in {', '.join(DATA_SUFFIXES)}, or .gz. "
            "`adaptgrit synthesize` makes rows from documents."
        )
    # With several files, @train is refused too: it would seem to select some of them, but take all.
    if split and (split != "train" or len(found) > 1) and not all(path.is_dir() for path in found):
        raise InputError(f"{name} has no split {split}: only BEIR folders and Hub data sets do.\nName the file itself.")
    sources: dict[Path, Source] = {}
    for path in found:
        source: Source = FileSource(str(path), path, options)
        if path.is_dir():
            source = open_beir(path, split, splits, options)
        if any(bounds):
            source = SlicedSource(f"{source.name}[{':'.join(bounds)}]", (source,), *bounds)
        sources[path] = source
    return _on_side(name, sources, side, kept) if side and len(sources) > 1 else list(sources.values())


def absolute_entry(entry: str | InMemory) -> str | InMemory:
    """Return the entry with any local path made absolute, so that it works from any folder."""
    if isinstance(entry, InMemory) or not local_paths(_parse_entry(entry)[0]):
        return entry
    return str(_expand_user(entry).absolute())


def _parse_entry(entry: str) -> tuple[str, str | None, tuple[str, str]]:
    """Split an entry into its name, split and slice bounds. An existing path or a data file's name stays whole."""
    match = _ENTRY.fullmatch(entry)
    if not match or os.path.lexists(_expand_user(entry)) or data_suffix(entry) in DATA_SUFFIXES:
        return entry, None, ("", "")
    return match["name"], match["split"] or None, (match["start"] or "", match["stop"] or "")


def local_paths(name: str, only_data: bool = True) -> list[Path]:
    """Return the paths that a name or glob matches, if any."""
    path = _expand_user(name)
    if name and os.path.lexists(path):
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True))) if glob.has_magic(name) else []  # noqa: PTH207
    # A pattern that names no suffix also matches a README or a licence.
    return [match for match in matches if only_data and name.endswith("*") and _may_hold_data(match)] or matches


def _expand_user(name: str) -> Path:
    # Unlike `Path.expanduser`, this does not raise for an unknown user.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _looks_local(name: str) -> bool:
    """Return whether a name that matches no file is more likely a mistyped path than a Hub data set."""
    return data_suffix(name) in (*DATA_SUFFIXES, ".txt", ".xlsx") or Path(name.partition("/")[0]).is_dir()


def missing_error(name: str) -> InputError:
    if glob.has_magic(name):
        return InputError(f"no file matches {name}.\nCheck the pattern; the current folder is {Path.cwd()}.")
    path = Path(name)
    siblings = [sibling.name for sibling in path.parent.glob("*")]
    return InputError(
        f"{name} does not exist.{suggest(path.name, siblings)}\nCheck the path; the current folder is {Path.cwd()}."
    )


def _find_data(paths: Iterable[Path]) -> list[Path]:
    """Return the data files and BEIR folders at or under the paths, each once.

    A file that is named directly counts as data whatever its suffix.
    """
    found: list[Path] = []
    for path in paths:
        if path.is_dir() and not is_beir(path):
            found += _find_data(child for child in sorted(path.iterdir()) if _may_hold_data(child))
        elif path.is_dir() or path.is_file():
            found.append(path)
        elif not path.exists():
            raise InputError(f"{path} is a link to a file that does not exist.\nFix the link, or remove it.")
        else:
            raise InputError(f"{path} is a pipe or a device, which can be read only once.\nSave the rows to a file.")
    return list(dict.fromkeys(found))


def _may_hold_data(path: Path) -> bool:
    if path.name.startswith((".", "__", "~$")) or path.name in _METADATA_FILES or path.match("cache-*.arrow"):
        return False
    return path.is_dir() or data_suffix(path.name) in DATA_SUFFIXES


def _on_side(name: str, sources: dict[Path, Source], side: Side, kept: Collection[str]) -> list[Source]:
    """Return the sources of a folder or a glob, without those whose names put them on the other side of a split."""
    shared = Path(os.path.commonpath(sources))

    def named(pattern: re.Pattern[str]) -> set[Path]:
        return {path for path in sources if any(map(pattern.search, path.relative_to(shared).parts))}

    training, plainly_held_out = named(_TRAINING_NAME), named(_ONLY_A_HELD_OUT_NAME)
    if side == "held_out":
        training |= {path for path in sources if path.with_name(f"{path.stem}.heldout.jsonl") in sources}
        on_other_side = training - plainly_held_out
    elif training:
        on_other_side = plainly_held_out | (named(_HELD_OUT_NAME) - training)
    else:
        on_other_side = plainly_held_out
    others = [path for path in sorted(on_other_side) if not (kept and sources[path].fingerprint() in kept)]
    if not others or len(others) == len(sources):
        return list(sources.values())
    logger.warning(
        "Of %s, these are named as %s data and are left out: %s. To use one all the same, name it.",
        name,
        "held-out" if side == "train" else "training",
        ", ".join(str(path.relative_to(shared)) for path in others[:10]) + ", …" * (len(others) > 10),
    )
    return [source for path, source in sources.items() if path not in others]


def _open_hub_split(name: str, config: str | None, wanted: Sequence[str], options: ReadOptions) -> tuple[Source, ...]:
    """Download the first split in `wanted` that exists, and return its sources.

    Its files are read directly where possible, since `datasets` converts their text to other types.
    """
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, config)
        splits = {str(key): urls for key, urls in (builder.config.data_files or {}).items()}
        split = next((split for split in wanted if split in splits), None)
        if split is None:
            raise InputError(
                f"the data set {name} has no split {wanted[0]}; its splits are: {', '.join(splits) or 'none'}.\n"
                f"Name one, as in {name}{f':{config}' if config else ''}@{next(iter(splits), 'train')}."
            )
        urls = list(splits[split])
        if getattr(builder.config, "field", None) or any(data_suffix(url) not in DATA_SUFFIXES for url in urls):
            return (PythonSource(name, datasets.load_dataset(name, config, split=split)),)
        paths = datasets.DownloadManager().download(urls)
    except InputError:
        raise
    except Exception as error:
        raise InputError(_explain_hub_error(error, name)) from error
    return tuple(FileSource(Path(url).name, Path(path), options) for url, path in zip(urls, paths, strict=True))


def _explain_hub_error(error: Exception, name: str) -> str:
    """Return the message, with cause and remedy, for a data set that failed to load."""
    if isinstance(error, ValueError) and "config" in str(error).lower():
        listing = " ".join(str(error).split("Example of usage")[0].split()).rstrip(".")
        return f"the data set {name} needs one of its configs: {listing}.\nName it, as in {name}:CONFIG."
    return (
        f"{name} is no local file, and the Hub gave no data set of that name ({summarise(error)}).\n"
        "Check the spelling and the network; for a private or gated data set, run `hf auth login`."
    )
