"""The Python API: one function per command. Torch is imported only after the settings have been validated.

Each function takes its command's flags as keywords, and raises `InputError` for invalid input. A model may be a `Model`
from `load`, whose weights are then used as they are. Texts and rows may be lists.
"""

import dataclasses
import inspect
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from adaptgrit.config.commands import (
    AskConfig,
    CompareConfig,
    EmbedConfig,
    EvalConfig,
    GenerateConfig,
    LoadConfig,
    MineConfig,
    ServeConfig,
    SynthesizeConfig,
    TimeConfig,
)
from adaptgrit.config.files import flags_set_by, resolve_train_config
from adaptgrit.config.flags import flags_of, from_keywords, with_values
from adaptgrit.config.lora_config import check_same_adapters, flags_of_lora_config
from adaptgrit.config.run_format import MANIFEST_FILE, PEFT_CONFIG
from adaptgrit.config.search import Grid, parse_search
from adaptgrit.config.settings import MergeConfig, TrainConfig
from adaptgrit.system.environment import find_placement, is_main_process
from adaptgrit.utils.errors import InputError, RunError, refuse_windows, require_extra, require_linux
from adaptgrit.utils.results import MergeResult, TrainResult
from adaptgrit.utils.signals import unwinding_on_signals

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel

    from adaptgrit.config import keywords
    from adaptgrit.inference.model import Model

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Texts = Location | Iterable[str | Mapping[str, Any]]


Function = TypeVar("Function", bound=Callable[..., Any])


def _showing_flags(settings: type) -> Callable[[Function], Function]:
    """List the flags in a function's signature, for `help` and notebooks. Editors read config/keywords.py."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        for flag in flags_of(settings).values():
            if flag.name not in signature.parameters:
                default = None if flag.required else flag.default
                named.append(inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=default))
        function.__signature__ = signature.replace(parameters=[*named, rest])
        return function

    return decorate


@_showing_flags(TrainConfig)
def train(
    *,
    config: Location | TrainConfig | None = None,
    peft_config: "LoraConfig | None" = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    quiet: bool = False,
    verbose: bool = False,
    **flags: "Unpack[keywords.TrainFlags]",
) -> TrainResult:
    """Train adapters, write a run folder, and return a `TrainResult`.

    Args:
        config: A `TrainConfig`, a YAML file of flags, another trainer's YAML recipe or the name of a preset.
        peft_config: Describes the adapters, in place of `lora_r` and the other flags for them.
        callback: Is called with each step's line of metrics.jsonl, as a dict.
        quiet: Whether to show only warnings.
        verbose: Whether to show the internals too, such as the fast paths and the micro-batches.
        flags: Those of `adaptgrit train`, which override `config`. `model`, `train_data` and `output_dir` are required.
            Data may also be a list of dicts, a DataFrame, or a data set of the datasets library.

    Raises `InputError` for invalid input, and `RunError` if training fails. Ctrl-C or SIGTERM saves the last
    finished step, and then raises `KeyboardInterrupt`.
    """
    require_linux("training")
    settings = _require_train_data(_resolve(config, peft_config, dict(flags), quiet))
    return _train(settings, None, callback, quiet, verbose)


@_showing_flags(TrainConfig)
def tune(
    *,
    search: str | Sequence[str] | Mapping[str, Iterable[Any]] | None = None,
    config: Location | TrainConfig | None = None,
    peft_config: "LoraConfig | None" = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    quiet: bool = False,
    verbose: bool = False,
    **flags: "Unpack[keywords.TrainFlags]",
) -> TrainResult:
    """Search for the best learning rate on validation rows of `train_data`, and then `train` with it.

    `search` names other flags to try, as {"lora_r": [8, 32]} or "lora_r=8,32". The other arguments are those of
    `train`, and a `learning_rate` is where the search starts. The result's `findings["tuning"]` has the trials.
    """
    require_linux("training")
    settings = _require_train_data(_resolve(config, peft_config, dict(flags), quiet))
    return _train(settings, parse_search(search, settings), callback, quiet, verbose)


def _train(
    settings: TrainConfig,
    grid: Grid | None,
    callback: Callable[[dict[str, Any]], object] | None,
    quiet: bool,
    verbose: bool,
) -> TrainResult:
    """Do the work of `train` or, with a `grid`, of `tune`."""
    if not (callback is None or callable(callback)):
        raise InputError(f"callback cannot be {callback!r}.\nGive a function that takes a dict of metrics.")
    if quiet and verbose:
        raise InputError("--quiet and --verbose rule each other out.\nKeep one of the two.")

    from adaptgrit.reporting.display import Display

    # Under an external launcher, a signal must not raise in one rank alone: the others would wait for it forever.
    unwinding = nullcontext() if find_placement() else unwinding_on_signals()
    display = Display(settings.run.logging_steps, not is_main_process(), quiet, verbose)
    display.on_step = callback
    with display.showing(), display.breaking_silence():
        from adaptgrit.dataset.cache import using_cache
        from adaptgrit.reporting.page import write_report
        from adaptgrit.system.devices import machine_faults
        from adaptgrit.system.host_memory import release_memory
        from adaptgrit.training.launch import num_processes_to_start, train_in_processes, train_in_this_process

        with unwinding, machine_faults(), using_cache():
            num_processes = num_processes_to_start(settings)
            if num_processes > 1:
                result = train_in_processes(settings, num_processes, display, grid)
            else:
                result = train_in_this_process(settings, write_report, grid)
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


@_showing_flags(MergeConfig)
def merge(run: "Location | PeftModel", output_dir: Location, **flags: "Unpack[keywords.MergeFlags]") -> MergeResult:
    """Merge the adapters of a run or checkpoint into the base weights, verify the folder, and return the result.

    `run` may also be a model from `load_peft_model`. The flags of `adaptgrit merge` are keywords, such as `dtype`.

    Raises `InputError` for invalid input, and `RunError` if the written folder does not reproduce the trained model.
    """
    refuse_windows()
    if hasattr(run, "peft_config"):
        from adaptgrit.training.peft_model import save_as_run

        with tempfile.TemporaryDirectory(prefix="adaptgrit-") as folder:
            save_as_run(run, Path(folder) / "run", is_kept=False)
            return merge(Path(folder) / "run", output_dir, **flags)
    settings = from_keywords(MergeConfig, run=run, output_dir=output_dir, **flags)

    from adaptgrit.export.merge import merge_run

    with _command_context():
        return merge_run(settings)


@_showing_flags(TrainConfig)
def data(
    *,
    config: Location | TrainConfig | None = None,
    peft_config: "LoraConfig | None" = None,
    dump: Location | None = None,
    overwrite: bool = False,
    **flags: "Unpack[keywords.TrainFlags]",
) -> dict[str, Any]:
    """Describe what `train` would train on, given the same arguments; `output_dir` is not needed.

    Returns what `adaptgrit data --json` prints. `dump` names a file for the examples, as JSONL, and `overwrite`
    lets it replace an earlier dump.
    """
    require_linux("reading training data")
    settings = _require_train_data(_resolve(config, peft_config, dict(flags), output_dir=os.curdir))

    from adaptgrit.training.preview import preview_data

    with _command_context():
        return preview_data(settings, None if dump is None else Path(dump).expanduser(), overwrite)


@_showing_flags(TrainConfig)
def plan(
    *,
    config: Location | TrainConfig | None = None,
    peft_config: "LoraConfig | None" = None,
    device: str = "auto",
    gpu: str | Sequence[str] | None = None,
    price_per_hour: float | Sequence[float] | None = None,
    trial: bool | None = None,
    **flags: "Unpack[keywords.TrainFlags]",
) -> dict[str, Any]:
    """Forecast the memory and time of `train`, given the same arguments. Memory needs only the config.json of `model`.

    Returns what `adaptgrit plan --json` prints. A job that does not fit raises no error: `fits` is then false.
    `device` is "cpu" or "cuda". By default it is this machine's, or a GPU if `max_memory` comes with a 16-bit `dtype`.
    `gpu` names cards to forecast for instead. With `train_data`, a short trial times this machine if the weights are
    downloaded, unless `trial` says otherwise.
    """
    refuse_windows()
    timing = from_keywords(TimeConfig, gpu=gpu, price_per_hour=price_per_hour, trial=trial)
    settings = _resolve(config, peft_config, dict(flags), output_dir=os.curdir)
    if settings.data.train_data:
        require_linux("`plan` with --train_data")

    start = time.perf_counter()
    from adaptgrit.system.host_memory import release_memory
    from adaptgrit.training.preview import plan_run, trial_obstacle
    from adaptgrit.training.timing import time_run

    import_seconds = time.perf_counter() - start
    with _command_context():
        result = plan_run(settings, device, timing)
        if timing.gpu or timing.trial is False:
            return result
        obstacle = trial_obstacle(result, bool(timing.trial))
        if obstacle and (timing.trial or timing.price_per_hour):
            raise InputError(f"the run cannot be timed: {obstacle}.\nFix that, or name cards with --gpu.")
        if obstacle:
            if result["num_steps"]:
                logger.info("The run is not timed: %s.", obstacle)
            return result
        logger.info("Loading the model to time a few steps. --trial false skips this.")
    try:
        with _command_context(quiet=True):
            parts = time_run(settings)
    except (InputError, RunError) as error:
        if timing.trial or timing.price_per_hour:
            raise
        with _command_context():
            logger.warning("The run is not timed, since it fails as `train` would: %s", error)
        return result
    release_memory()
    parts["starting"] += import_seconds
    seconds = sum(parts.values())
    return result | {
        "seconds": seconds,
        "seconds_by_part": parts,
        "cost": timing.cost_of(seconds, 1),
        "is_estimate": False,
    }


@_showing_flags(CompareConfig)
def compare(runs: Sequence[Location], **flags: "Unpack[keywords.CompareFlags]") -> dict[str, Any]:
    """Set runs side by side, from their folders alone, and write a page with their curves to `output`.

    Returns what `adaptgrit compare --json` prints. Each difference is a run's score minus the first run's.
    """
    refuse_windows()
    settings = from_keywords(CompareConfig, runs=runs, **flags)

    from adaptgrit.reporting.comparison import compare_runs

    with _command_context():
        return compare_runs(settings)


@_showing_flags(LoadConfig)
def load(model: Location, **flags: "Unpack[keywords.LoadFlags]") -> "Model":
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


def load_peft_model(
    model: Location,
    *,
    bits: Literal[4, 8, 16] | None = None,
    init: Literal["lora", "pissa", "gaussian"] | None = None,
    peft_config: "LoraConfig | None" = None,
    lora_r: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float | None = None,
    target_modules: Sequence[str] | None = None,
    use_rslora: bool | None = None,
    pissa_iters: int | None = None,
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto",
    seed: int | None = None,
    revision: str | None = None,
    base_model: Location | None = None,
    trust_remote_code: bool = False,
) -> "PeftModel":
    """Return a `PeftModel` for another trainer, such as TRL's. Give it to `merge` or `save_run` afterwards.

    Args:
        model: A base model, which gets new adapters, or a run, a checkpoint or a PEFT adapter, which brings its own.
        bits: 4 or 8 quantises the base or, under PiSSA, the residual, which PEFT cannot do in one step.
        peft_config: Describes new adapters, in place of `init`, `lora_r` and the other keywords for them.
        base_model: Where the base of a run is now, if it has moved.

    The other keywords are the flags of `train` with the same names, and have its defaults.
    """
    arguments = dict(locals())
    refuse_windows()
    flags = {name: value for name, value in arguments.items() if name in flags_of(TrainConfig)}
    if any((Path(model).expanduser() / name).is_file() for name in (MANIFEST_FILE, PEFT_CONFIG)):
        flags |= {"init_from": model, "model": base_model}
    elif base_model:
        raise InputError(f"base_model is for a run, and {model} is none.\nLeave it out.")
    else:
        flags["expert_lora_r"] = 0
    settings = _resolve(None, peft_config, flags, output_dir=os.curdir)

    from adaptgrit.training.peft_model import build_peft_model

    with _command_context():
        return build_peft_model(settings)


def save_run(model: "PeftModel", output_dir: Location) -> Path:
    """Save a model from `load_peft_model` as a run, which `merge`, `eval`, `load` and `init_from` take."""
    from adaptgrit.training.peft_model import save_as_run

    folder = Path(output_dir).expanduser()
    with _command_context():
        save_as_run(model, folder)
    return folder


@_showing_flags(EvalConfig)
def eval(model: Location | Sequence[Location], eval_data: Any, **flags: "Unpack[keywords.EvalFlags]") -> dict[str, Any]:
    """Evaluate one model or several on the same data.

    Returns what `adaptgrit eval --json` prints. Each top-level metric is that of the first model that has it.
    """
    refuse_windows()
    settings = from_keywords(EvalConfig, model=model, eval_data=eval_data, **flags)

    from adaptgrit.evaluation.comparison import compare_models

    with _command_context():
        return compare_models(settings)


@_showing_flags(EmbedConfig)
def embed(model: Location, input: Texts, output: Location, **flags: "Unpack[keywords.EmbedFlags]") -> Path:
    """Write a unit vector for each line, row or passage of `input` to the .npy file `output`, and return its path."""
    refuse_windows()
    settings = from_keywords(EmbedConfig, model=model, input=input, output=output, **flags)

    from adaptgrit.rag.embedding import embed_file

    with _command_context():
        return embed_file(settings)


@_showing_flags(GenerateConfig)
def generate(
    model: Location, prompt: str | None = None, *, stream: bool = False, **flags: "Unpack[keywords.GenerateFlags]"
) -> Any:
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


@_showing_flags(ServeConfig)
def serve(model: Location, **flags: "Unpack[keywords.ServeFlags]") -> None:
    """Serve OpenAI's chat and embedding routes until Ctrl-C or SIGTERM, which lets the running requests finish."""
    refuse_windows()
    settings = from_keywords(ServeConfig, model=model, **flags)
    require_extra("serve", "serving", "fastapi", "uvicorn")

    from adaptgrit.serving.server import serve_until_stopped

    with _command_context():
        serve_until_stopped(settings)


@_showing_flags(AskConfig)
def ask(
    model: Location,
    corpus: Texts,
    prompt: str | Sequence[Mapping[str, Any]] | None = None,
    **flags: "Unpack[keywords.AskFlags]",
) -> dict[str, Any]:
    """Answer `prompt` from passages retrieved from `corpus`. It is a question, or chat messages that end with one.

    Returns the `answer`, whether the model `abstained`, its `confidence` if it is calibrated, and its `sources`. Each
    has an `id`, a `text`, a `score` (its cosine), any `late_interaction` score, whether the answer `cited` it, and
    whether that citation is `supported`.
    """
    if isinstance(prompt, list | tuple):
        flags["messages"], prompt = prompt, None
    refuse_windows()
    settings = from_keywords(AskConfig, model=model, corpus=corpus, prompt=prompt, **flags)

    from adaptgrit.rag.asking import ask_corpus

    with _command_context():
        return ask_corpus(settings)


@_showing_flags(MineConfig)
def mine(model: Location, train_data: Any, output: Location, **flags: "Unpack[keywords.MineFlags]") -> Path:
    """Write the pairs of `train_data` to the JSONL file `output` with hard negatives added, and return its path."""
    refuse_windows()
    settings = from_keywords(MineConfig, model=model, train_data=train_data, output=output, **flags)

    from adaptgrit.inference.mining import mine_negatives
    from adaptgrit.rag.documents.library import read_corpus

    with _command_context():
        return mine_negatives(settings, read_corpus)


@_showing_flags(SynthesizeConfig)
def synthesize(
    model: Location,
    documents: Location | Sequence[Location],
    output: Location,
    **flags: "Unpack[keywords.SynthesizeFlags]",
) -> dict[str, Any]:
    """Have `model` write questions and answers about `documents`, and save them as grounded rows in `output`.

    With "spans" as `model`, there is no writer, and the rows are pairs whose query is a span of the passage.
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


def _resolve(
    config: Location | TrainConfig | None,
    peft_config: "LoraConfig | None",
    flags: dict[str, Any],
    quiet: bool = False,
    **defaults: Any,
) -> TrainConfig:
    """Return a run's settings from all their sources, showing any notes on a translation or a resume."""
    from adaptgrit.reporting.display import Display

    given = {name: value for name, value in flags.items() if value is not None}
    file = None if isinstance(config, TrainConfig) else config
    below = config.given_flags() if isinstance(config, TrainConfig) else {}

    def resolve(adapter_flags: dict[str, Any]) -> TrainConfig:
        return resolve_train_config(file, below | adapter_flags | given, count_processes, **defaults)

    def model_type() -> str:
        from adaptgrit.model.base.pretrained import open_base

        base = resolve({}).base
        return open_base(base.model, base.revision, base.trust_remote_code).config.model_type

    with Display(quiet=not is_main_process(), only_warnings=quiet).showing():
        if peft_config is None:
            return resolve({})
        translated = flags_of_lora_config(peft_config, model_type)
        for name in sorted(translated.keys() & {*given, *below, *flags_set_by(file, given, count_processes)}):
            place = "is given" if name in given else "is set in config,"
            raise InputError(f"{name} {place} beside peft_config, which sets it too.\nKeep one of the two.")
        settings = resolve(translated)
        if settings.adapter.init_from:
            check_same_adapters(peft_config, resolve({}).adapter)
        elif settings.adapter.expert_lora_r is None:
            # PEFT adapts no fused experts unless it is told to.
            settings = with_values(settings, expert_lora_r=0)
        return settings


def _require_train_data(settings: TrainConfig) -> TrainConfig:
    if not settings.data.train_data:
        raise InputError("--train_data is missing.\nGive one or more files, folders, globs or Hub data sets.")
    return settings
