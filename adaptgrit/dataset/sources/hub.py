"""Opens data sets on the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from adaptgrit.dataset.sources.source import DATA_SUFFIXES, FileSource, PythonSource, ReadOptions, Source, data_suffix
from adaptgrit.errors import InputError, summarise


def open_hub_split(name: str, config: str | None, wanted: Sequence[str], options: ReadOptions) -> tuple[Source, ...]:
    """Download the first split in `wanted` that exists, and return its sources.

    Its files are read directly where possible, since `datasets` converts their text to other types.
    """
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, config)
        splits = {str(key): urls for key, urls in (builder.config.data_files or {}).items()}
        if (split := next((split for split in wanted if split in splits), None)) is None:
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
        raise InputError(_explain(error, name)) from error
    return tuple(FileSource(Path(url).name, Path(path), options) for url, path in zip(urls, paths, strict=True))


def _explain(error: Exception, name: str) -> str:
    """Return the message, with cause and remedy, for a data set that failed to load."""
    if isinstance(error, ValueError) and "config" in str(error).lower():
        listing = " ".join(str(error).split("Example of usage")[0].split()).rstrip(".")
        return f"the data set {name} needs one of its configs: {listing}.\nName it, as in {name}:CONFIG."
    return (
        f"{name} is no local file, and the Hub gave no data set of that name ({summarise(error)}).\n"
        "Check the spelling and the network; for a private or gated data set, run `hf auth login`."
    )
