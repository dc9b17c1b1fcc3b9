"""The Python API: one function per command. Torch is imported only after the settings have been validated.

Each function takes its command's flags as keywords, and raises `InputError` for invalid input. A model may be a `Model`
from `load`, whose weights are then used as they are. Texts and rows may be lists.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adaptgrit.config.commands import (
    AskConfig,
    EmbedConfig,
    EvalConfig,
    GenerateConfig,
    LoadConfig,
    MineConfig,
    ServeConfig,
    SynthesizeConfig,
)
from adaptgrit.config.files import resolve_train_config
from adaptgrit.config.flags import from_keywords
from adaptgrit.config.settings import MergeConfig, TrainConfig
from adaptgrit.system.environment import find_placement, is_main_process
from adaptgrit.utils.errors import InputError, refuse_windows, require_extra, require_linux
from adaptgrit.utils.results import MergeResult, TrainResult
from adaptgrit.utils.signals import unwinding_on_signals

if TYPE_CHECKING:
    from adaptgrit.inference.model import Model

Location = str | os.PathLike[str]
Texts = Location | Iterable[str | Mapping[str, Any]]


def train(
    *,
    config: Location | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    quiet: bool = False,
    **flags: Any,
) -> TrainResult:
    """Train adapters, write a run folder, and return a `TrainResult`.

    Takes the flags of `adaptgrit train` as keywords; `model`, `train_data` and `output_dir` are required. `config`
    is a YAML file of flags, another trainer's YAML recipe or the name of a preset, and keywords override it.
    `callback` is called with each step's line of metrics.jsonl, as a dict. `quiet` shows only warnings.

    Raises `InputError` for invalid input, and `RunError` if training fails. Ctrl-C or SIGTERM saves the last
    finished step, and then raises `KeyboardInterrupt`.
    """
    require_linux("training")
    if not (callback is None or callable(callback)):
        raise InputError(f"callback cannot be {callback!r}.\nGive a function that takes a dict of metrics.")
    settings = _require_train_data(_resolve(config, flags, quiet))

    from adaptgrit.dataset.cache import using_cache
    from adaptgrit.reporting.display import Display
    from adaptgrit.reporting.page import write_report
    from adaptgrit.system.devices import machine_faults
    from adaptgrit.system.host_memory import release_memory
    from adaptgrit.training.launch import num_processes_to_start, train_in_processes

    # Under an external launcher, a signal must not raise in one rank alone: the others would wait for it forever.
    unwinding = nullcontext() if find_placement() else unwinding_on_signals()
    display = Display(settings.run.logging_steps, not is_main_process(), quiet)
    with unwinding, display.showing(), machine_faults(), using_cache():
        display.on_step = callback
        if (num_processes := num_processes_to_start(settings)) > 1:
            result = train_in_processes(settings, num_processes, display)
        else:
            from adaptgrit.training.launch import train_in_this_process

            result = train_in_this_process(settings, write_report)
    if not (settings.run.merge_and_save and is_main_process()):
        return result
    release_memory()
    source = (settings.run.early_stopping_patience and result.best_checkpoint) or result
    merging = MergeConfig(
        run=os.fspath(source),
        output_dir=str(result.output_dir / "merged"),
        trust_remote_code=settings.base.trust_remote_code,
        overwrite=True,
    )

    from adaptgrit.export.merge import merge_run

    with _command_context(quiet):
        return dataclasses.replace(result, merged=merge_run(merging))


def merge(run: Location, output_dir: Location, **flags: Any) -> MergeResult:
    """Merge the adapters of a run or checkpoint into the base weights, verify the folder, and return the result.

    Takes the flags of `adaptgrit merge` as keywords, such as `base`, `dtype` and `chat_only`.

    Raises `InputError` for invalid input, and `RunError` if the written folder does not reproduce the trained model.
    """
    refuse_windows()
    settings = from_keywords(MergeConfig, run=run, output_dir=output_dir, **flags)

    from adaptgrit.export.merge import merge_run

    with _command_context():
        return merge_run(settings)


def data(
    *, config: Location | None = None, dump: Location | None = None, overwrite: bool = False, **flags: Any
) -> dict[str, Any]:
    """Describe what `train` would train on, given the same arguments; `output_dir` is not needed.

    Returns what `adaptgrit data --json` prints. `dump` names a file for the examples, as JSONL, and `overwrite`
    lets it replace an earlier dump.
    """
    require_linux("reading training data")
    settings = _require_train_data(_resolve(config, flags, output_dir=os.curdir))

    from adaptgrit.training.preview import preview_data

    with _command_context():
        return preview_data(settings, None if dump is None else Path(dump).expanduser(), overwrite)


def plan(*, config: Location | None = None, device: str = "auto", **flags: Any) -> dict[str, Any]:
    """Forecast the memory of `train`, given the same arguments; only `model` is needed, and only its config.json.

    Returns what `adaptgrit plan --json` prints. A job that does not fit raises no error: `fits` is then false.
    `device` is "cpu" or "cuda". By default it is this machine's, or a GPU if `max_memory` comes with a 16-bit `dtype`.
    """
    refuse_windows()
    settings = _resolve(config, flags, output_dir=os.curdir)
    if settings.data.train_data:
        require_linux("`plan` with --train_data")

    from adaptgrit.training.preview import plan_run

    with _command_context():
        return plan_run(settings, device)


def load(model: Location, **flags: Any) -> "Model":
    """Load a run folder, a checkpoint, a merged folder or a stock model. Return a `Model` that embeds and generates.

    Pooling, prompts and length limits are read from the model. Takes the model flags of `adaptgrit embed` as keywords.
    """
    refuse_windows()
    settings = from_keywords(LoadConfig, **flags)

    from adaptgrit.inference.engine import Engine
    from adaptgrit.inference.model import Model
    from adaptgrit.inference.opening import open_model

    with _command_context():
        name = model if isinstance(model, Model) else os.fspath(model)
        return Model(Engine(open_model(name, settings)), str(name))


def eval(model: Location | Sequence[Location], eval_data: Any, **flags: Any) -> dict[str, Any]:
    """Evaluate one model or several on the same data.

    Returns what `adaptgrit eval --json` prints. Each top-level metric is that of the first model that has it.
    """
    refuse_windows()
    settings = from_keywords(EvalConfig, model=model, eval_data=eval_data, **flags)

    from adaptgrit.evaluation.comparison import compare_models

    with _command_context():
        return compare_models(settings)


def embed(model: Location, input: Texts, output: Location, **flags: Any) -> Path:
    """Write a unit vector for each line, row or passage of `input` to the .npy file `output`, and return its path."""
    refuse_windows()
    settings = from_keywords(EmbedConfig, model=model, input=input, output=output, **flags)

    from adaptgrit.rag.embedding import embed_file

    with _command_context():
        return embed_file(settings)


def generate(model: Location, prompt: str | None = None, *, stream: bool = False, **flags: Any) -> Any:
    """Return the reply to one prompt or, with `stream`, an iterator over its pieces.

    With `input`, a file of prompts, return a row with the `reply` to each or, with `output`, write them and return the
    path. The model is loaded on every call, so use `load` for prompts that come one by one.
    """
    refuse_windows()
    settings = from_keywords(GenerateConfig, model=model, prompt=prompt, **flags)
    if stream and settings.input:
        raise InputError("stream is for one prompt, and input is a file of them.\nKeep one of the two.")

    from adaptgrit.inference.engine import Engine
    from adaptgrit.inference.generation import generate_file
    from adaptgrit.inference.model import prompt_tokens, reply_to
    from adaptgrit.inference.opening import open_model

    with _command_context():
        if not settings.prompt:
            return generate_file(settings)
        opened = open_model(settings.model, settings.load, embeds=False)
        ids = prompt_tokens(opened, settings.prompt, settings.sampling)
        return reply_to(Engine(opened), ids, settings.sampling, stream)


def serve(model: Location, **flags: Any) -> None:
    """Serve OpenAI's chat and embedding routes until Ctrl-C or SIGTERM, which lets the running requests finish."""
    refuse_windows()
    settings = from_keywords(ServeConfig, model=model, **flags)
    require_extra("serve", "serving", "fastapi", "uvicorn")

    from adaptgrit.serving.server import serve_until_stopped

    with _command_context():
        serve_until_stopped(settings)


def ask(
    model: Location, corpus: Texts, prompt: str | Sequence[Mapping[str, Any]] | None = None, **flags: Any
) -> dict[str, Any]:
    """Answer `prompt` from passages retrieved from `corpus`. It is a question, or chat messages that end with one.

    Returns the `answer`, whether the model `abstained`, and its `sources`, each with an `id`, a `score` (its cosine),
    a `text`, and whether the answer `cited` it.
    """
    if isinstance(prompt, list | tuple):
        flags, prompt = flags | {"messages": prompt}, None
    refuse_windows()
    settings = from_keywords(AskConfig, model=model, corpus=corpus, prompt=prompt, **flags)

    from adaptgrit.rag.asking import ask_corpus

    with _command_context():
        return ask_corpus(settings)


def mine(model: Location, train_data: Any, output: Location, **flags: Any) -> Path:
    """Write the pairs of `train_data` to the JSONL file `output` with hard negatives added, and return its path."""
    refuse_windows()
    settings = from_keywords(MineConfig, model=model, train_data=train_data, output=output, **flags)

    from adaptgrit.inference.mining import mine_negatives
    from adaptgrit.rag.documents.library import read_corpus

    with _command_context():
        return mine_negatives(settings, read_corpus)


def synthesize(
    model: Location, documents: Location | Sequence[Location], output: Location, **flags: Any
) -> dict[str, Any]:
    """Have `model` write questions and answers about `documents`, and save them as grounded rows in `output`.

    Returns what `adaptgrit synthesize --json` prints. Nothing leaves this machine unless `endpoint` is given.
    """
    refuse_windows()
    settings = from_keywords(SynthesizeConfig, model=model, documents=documents, output=output, **flags)

    from adaptgrit.rag.synthesis.synthesize import synthesize_rows

    with _command_context():
        return synthesize_rows(settings)


def env() -> dict[str, str]:
    """Return package versions and device details for a bug report. They include no secrets."""
    refuse_windows()

    from adaptgrit.reporting.environment import describe_environment

    return describe_environment()


def count_processes(wanted: int | None) -> int:
    """Return the launcher's world size, or else `wanted`, or else the number of GPUs (at least 1).

    Other trainers give their batch size per process, so translating it takes this number.
    """
    if place := find_placement():
        return place.size
    if wanted:
        return wanted
    import torch

    return max(1, torch.cuda.device_count())


@contextmanager
def _command_context(quiet: bool = False) -> Iterator[None]:
    """Set up a command's signal handling, terminal display, device error messages and cache."""
    from adaptgrit.dataset.cache import using_cache
    from adaptgrit.reporting.display import Display
    from adaptgrit.system.devices import machine_faults

    with unwinding_on_signals(), Display(only_warnings=quiet).showing(), machine_faults(), using_cache():
        yield


def _resolve(config: Location | None, flags: dict[str, Any], quiet: bool = False, **defaults: Any) -> TrainConfig:
    """Return a run's settings from `config` and `flags`, showing any notes on a translation or a resume."""
    from adaptgrit.reporting.display import Display

    with Display(quiet=not is_main_process(), only_warnings=quiet).showing():
        return resolve_train_config(config, flags, count_processes, **defaults)


def _require_train_data(settings: TrainConfig) -> TrainConfig:
    if not settings.data.train_data:
        raise InputError("--train_data is missing.\nGive one or more files, folders, globs or Hub data sets.")
    return settings
