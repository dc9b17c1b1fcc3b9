"""Locates a base model's files, on disk or on the Hub, and reads its sentence-transformers settings.

Config and tokenizer files are downloaded first. The weights are downloaded separately, once all checks have passed.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from adaptgrit.config.run_format import MANIFEST_FILE, PEFT_CONFIG
from adaptgrit.model.base.files import WeightFiles
from adaptgrit.utils.errors import InputError, summarise

logger = logging.getLogger(__name__)

LICENCE_FILES = ["LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.txt", *LICENCE_FILES]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# Maps each --pooling_method to its key in sentence-transformers' long-standing pooling config format.
POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The names under which sentence-transformers looks for a document's prompt, in order.
PASSAGE_PROMPT_NAMES = ("document", "passage", "corpus")


@dataclass(frozen=True)
class ModelFiles:
    """The location of a base model, and the local `folder` that holds its files.

    For a Hub model, `name` is the repository and `revision` the commit. For a local model, `name` is an absolute path
    and `revision` is None.
    """

    name: str
    revision: str | None
    folder: Path

    @property
    def has_weights(self) -> bool:
        """Whether all weight files are on disk, with nothing left to download."""
        for name in _WEIGHT_FILES:
            index = self.folder / f"{name}.index.json"
            needed = _shards_of(index) if index.is_file() else [name]
            if all((self.folder / file).is_file() for file in needed):
                return True
        return False

    def list_keys(self) -> list[str] | None:
        """Return the checkpoint's keys, or None if that would take a download."""
        for name in _WEIGHT_FILES:
            if (index := self.folder / f"{name}.index.json").is_file():
                return list(_read_weight_map(index))
        return WeightFiles(self.fetch_weights()).keys if self.has_weights else None

    def fetch_weights(self) -> list[Path]:
        """Return the paths of the weight files, downloading any that are missing. Prefers safetensors to `.bin`."""
        for name in _WEIGHT_FILES:
            if (index := self.folder / f"{name}.index.json").is_file():
                return [self._fetch_shard(shard) for shard in _shards_of(index)]
            if path := self._fetch(name):
                return [path]
        raise InputError(
            f"{self.name} holds no weights: neither {' nor '.join(_WEIGHT_FILES)}, nor an index of shards.\n"
            "Give a model in the format of transformers."
        )

    def _fetch_shard(self, name: str) -> Path:
        if path := self._fetch(name):
            return path
        raise InputError(f"{self.name} lacks {name}, which its index lists.\nCopy or download the model again.")

    def _fetch(self, name: str) -> Path | None:
        """Return the local path of one file, downloading it if needed, or None if the model has no such file."""
        if (path := self.folder / name).is_file():
            return path
        if self.revision is None:
            return None
        with _translating_hub_errors(self.name, self.revision):
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
            except hub_errors.RemoteEntryNotFoundError:
                return None
            except hub_errors.LocalEntryNotFoundError:
                # Offline, the cache may still hold the weights in a format that is tried later.
                if name in _WEIGHT_FILES and any(self.folder.glob("pytorch_model*.bin")):
                    return None
                raise


def locate_model(
    name: str, revision: str | None = None, with_code: bool = False, config_files: Sequence[str] = ("config.json",)
) -> ModelFiles:
    """Resolve a local path or Hub name to the model's files, downloading everything but the weights.

    `with_code` also downloads the repository's Python files. The model must have one of `config_files`.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        files = ModelFiles(str(path.resolve()), None, path.resolve())
    elif path.exists():
        raise InputError(f"the model {name} is a file.\nGive the folder that holds config.json and the weights.")
    elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"the model folder {name} does not exist.\nCheck the path.")
    else:
        with _translating_hub_errors(name, revision):
            folder = _fetch_small_files(name, revision, [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES)
        files = ModelFiles(name, folder.name, folder)
    if not any((files.folder / file).is_file() for file in config_files):
        holds_adapters = any((files.folder / file).exists() for file in (MANIFEST_FILE, PEFT_CONFIG))
        remedy = "It holds adapters; merge them first." if holds_adapters else "Give a model in transformers' format."
        raise InputError(f"{name} has no config.json.\n{remedy}")
    return files


class _HiddenProgressBar(tqdm):
    """A disabled progress bar for the small files, which download quickly and are looked up at every start."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _fetch_small_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the files that match `patterns` and return their folder. Offline, use what transformers has cached."""
    try:
        download = huggingface_hub.snapshot_download
        return Path(download(name, revision=revision, allow_patterns=patterns, tqdm_class=_HiddenProgressBar))
    except hub_errors.LocalEntryNotFoundError:
        # snapshot_download needs every matching file in the cache, even in folders such as original/ that no loader
        # reads. A cached config.json is enough to find the snapshot.
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            raise
    logger.info("The Hub cannot be reached, so only the files of %s that are cached are used.", name)
    return Path(config).parent


def _shards_of(index: Path) -> list[str]:
    """Return the sorted names of the shards that a checkpoint index lists."""
    return sorted(set(_read_weight_map(index).values()))


def _read_weight_map(index: Path) -> dict[str, str]:
    try:
        return {key: str(shard) for key, shard in json.loads(index.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} is damaged.\nCopy or download the model again.") from None


@contextmanager
def _translating_hub_errors(name: str, revision: str | None) -> Iterator[None]:
    """Turn any exception from the Hub client into an `InputError` with a cause and a remedy."""
    try:
        yield
    except Exception as error:
        raise InputError(_describe_hub_error(error, name, revision)) from error


def _describe_hub_error(error: BaseException, name: str, revision: str | None) -> str:
    """Return the user-facing message for a failed Hub request."""
    # huggingface_hub reports most failures as a cache miss, with the real error as `__cause__`.
    cause = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, hub_errors.GatedRepoError):
        return f"{name} is a gated model.\nAccept its terms at https://huggingface.co/{name}, then run `hf auth login`."
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return f"{name} has no revision {revision}.\nGive --revision one of its branches, tags or commits."
    refused = isinstance(cause, hub_errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404)
    if refused or isinstance(cause, hub_errors.HFValidationError):
        return (
            f"{name} is neither a local folder nor a model that the Hub lets you read.\n"
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if isinstance(error, OSError) and error.errno:
        return f"{name} could not be downloaded: {summarise(error)}.\nCheck the cache folder, or move it with HF_HOME."
    return (
        f"the Hub cannot be reached, and {name} is not in the local cache ({summarise(cause)}).\n"
        "Check the network and HF_HUB_OFFLINE, or give a local folder instead."
    )


@contextmanager
def silencing_transformers() -> Iterator[None]:
    """Hide transformers' progress bar and load report, and accelerate's offloading note. None concerns the user."""

    def hide_bar(factory: Any, arguments: Any, options: Any) -> Any:
        return factory(*arguments, **options | {"disable": True})

    with ExitStack() as stack:
        stack.callback(transformers.logging.set_tqdm_hook, transformers.logging.set_tqdm_hook(hide_bar))
        for logger in map(logging.getLogger, ("transformers", "accelerate")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def read_conventions(folder: Path) -> dict[str, Any]:
    """Return the flag values that the folder's sentence-transformers files imply, or {} if it has no such files.

    The "unsupported" entry lists the model's sentence-transformers modules that no flag can reproduce.
    """
    if not (folder / "modules.json").is_file():
        return {}
    try:
        return _parse_conventions(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"the sentence-transformers files in {folder} cannot be read ({summarise(error)}).\n"
            "Download the model again, or remove its modules.json."
        ) from None


def _parse_conventions(folder: Path) -> dict[str, Any]:
    def read_json(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    paths = {module["type"].rpartition(".")[2]: module["path"] for module in read_json("modules.json")}
    pooling = json.loads((folder / paths["Pooling"] / "config.json").read_bytes()) if "Pooling" in paths else {}
    method_by_key = {key: method for method, key in POOLING_KEYS.items()}
    methods = pooling.get("pooling_mode") or [
        method_by_key.get(key, key) for key, on in pooling.items() if key.startswith("pooling_mode_") and on
    ]
    transformer = read_json("sentence_bert_config.json")
    overrides = transformer.get("config_kwargs") or transformer.get("config_args") or {}
    tokenizer = transformer.get("processor_kwargs") or transformer.get("tokenizer_args") or {}
    prompts = read_json("config_sentence_transformers.json").get("prompts") or {}
    max_length = transformer.get("max_seq_length") or read_json("tokenizer_config.json").get("model_max_length")
    max_length = max_length and min(max_length, 2**30)
    config = read_json("config.json") | overrides | (overrides.get("text_config") or {})
    return {
        "pooling_method": methods if isinstance(methods, str) else "+".join(methods) or "mean",
        "attn": "cccc" if config.get("is_causal", True) else "bbcc",
        "pool_instruction": pooling.get("include_prompt", True),
        "query_prompt": prompts.get("query") or "",
        "passage_prompt": next(filter(None, map(prompts.get, PASSAGE_PROMPT_NAMES)), ""),
        "query_max_len": transformer.get("query_length") or max_length,
        "passage_max_len": transformer.get("document_length") or max_length,
        "sink_token": tokenizer.get("bos_token") if tokenizer.get("add_bos_token") else None,
        "split_special_tokens": bool(tokenizer.get("split_special_tokens")),
        "unsupported": sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}),
    }
