"""One function per command. Torch is imported only once the settings are known to be sound.

Each takes its command's flags as keywords, and raises `InputError` for a fault in the input.
"""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adaptgrit.config.files import resolve_train_config
from adaptgrit.config.flags import from_keywords
from adaptgrit.config.inference import AskConfig, EmbedConfig, EvalConfig, GenerateConfig, LoadConfig, MineConfig
from adaptgrit.config.settings import MergeConfig, TrainConfig
from adaptgrit.distributed.placement import find_placement, is_main_process
from adaptgrit.errors import InputError
from adaptgrit.progress import Track
from adaptgrit.results import MergeResult, TrainResult
from adaptgrit.signals import unwinding_on_signals

if TYPE_CHECKING:
    from adaptgrit.inference.model import Model

Location = str | os.PathLike[str]


def train(*, config: Location | None = None, **flags: Any) -> TrainResult:
    """Train adapters and write a run folder.

    Takes the flags of `adaptgrit train` as keywords; `model`, `train_data` and `output_dir` are required. `config`
    is a YAML file of flags or the name of a preset, and keywords beat it.

    Raises `InputError` for a fault in the input, and `RunError` if training fails. Ctrl-C or SIGTERM saves the last
    finished step, and then raises `KeyboardInterrupt`.
    """
    settings = _with_data(_resolve(config, flags))

    from adaptgrit.backends.allocator import release_memory
    from adaptgrit.backends.devices import machine_faults
    from adaptgrit.reporting.terminal.progress import Display
    from adaptgrit.training.launch.launcher import num_processes_to_start, train_in_processes

    # One of several ranks must not unwind alone: the others would wait for it.
    unwinding = nullcontext() if find_placement() else unwinding_on_signals()
    with unwinding, Display(settings.run.logging_steps, quiet=not is_main_process()) as display, machine_faults():
        if (num_processes := num_processes_to_start(settings)) > 1:
            result = train_in_processes(settings, num_processes, display)
        else:
            from adaptgrit.training.launch.process import train_in_this_process

            result = train_in_this_process(settings, display)
    if not (settings.run.merge_and_save and is_main_process()):
        return result
    release_memory()
    source = (settings.run.early_stopping_patience and result.best_checkpoint) or result
    merged = merge(
        source, result.output_dir / "merged", trust_remote_code=settings.base.trust_remote_code, overwrite=True
    )
    return dataclasses.replace(result, merged=merged)


def merge(run: Location, output_dir: Location, **flags: Any) -> MergeResult:
    """Fold the adapters of a run or checkpoint into dense weights, and verify the written folder.

    Takes the flags of `adaptgrit merge` as keywords, such as `base`, `dtype` and `chat_only`.

    Raises `InputError` for a fault in the input, and `RunError` if the folder is not the trained model.
    """
    settings = from_keywords(MergeConfig, run=run, output_dir=output_dir, **flags)

    from adaptgrit.export.merge import merge_run

    with _working() as track:
        return merge_run(settings, track)


def data(
    *, config: Location | None = None, dump: Location | None = None, overwrite: bool = False, **flags: Any
) -> dict[str, Any]:
    """Describe what `train` would train on, given the same arguments; `output_dir` is not needed.

    Returns what `adaptgrit data --json` prints. `dump` names a file for the examples, as JSONL, and `overwrite`
    lets it replace an earlier dump.
    """
    settings = _with_data(_resolve(config, flags, output_dir=os.curdir))

    from adaptgrit.training.setup.preview import preview_data

    with _working() as track:
        return preview_data(settings, None if dump is None else Path(dump).expanduser(), overwrite, track)


def plan(*, config: Location | None = None, **flags: Any) -> dict[str, Any]:
    """Forecast the memory of `train`, given the same arguments; only `model` is needed, and only its config.json.

    Returns what `adaptgrit plan --json` prints. A job that does not fit is no error: `fits` is then false.
    """
    settings = _resolve(config, flags, output_dir=os.curdir)

    from adaptgrit.training.setup.preflight import plan_run

    with _working() as track:
        return plan_run(settings, track)


def load(model: Location, **flags: Any) -> "Model":
    """One object that embeds and answers, from a run folder, a checkpoint, a merged folder or a stock model.

    Pooling, prompts and length limits are read from the model. Takes the model flags of `adaptgrit embed` as keywords.
    """
    settings = from_keywords(LoadConfig, **flags)

    from adaptgrit.inference.engine import Engine
    from adaptgrit.inference.model import Model
    from adaptgrit.inference.opening import open_model

    with _working() as track:
        return Model(Engine(open_model(os.fspath(model), settings), track))


def eval(model: Location | Sequence[Location], eval_data: Any, **flags: Any) -> dict[str, Any]:
    """Score one model or several. Returns what `adaptgrit eval --json` prints; its own keys are the first model's."""
    settings = from_keywords(EvalConfig, model=model, eval_data=eval_data, **flags)

    from adaptgrit.evaluation.comparison import compare_models

    with _working() as track:
        return compare_models(settings, track)


def embed(model: Location, input: Location, output: Location, **flags: Any) -> Path:
    """Write a unit vector for each line or row of `input` to the .npy file `output`, and return its path."""
    settings = from_keywords(EmbedConfig, model=model, input=input, output=output, **flags)

    from adaptgrit.inference.embedding import embed_file

    with _working() as track:
        return embed_file(settings, track)


def generate(model: Location, prompt: str, *, stream: bool = False, **flags: Any) -> Any:
    """The reply to one prompt; with `stream`, an iterator over its pieces. For several prompts, use `load`."""
    settings = from_keywords(GenerateConfig, model=model, prompt=prompt, **flags)

    from adaptgrit.inference.engine import Engine
    from adaptgrit.inference.model import prompt_tokens, reply_to
    from adaptgrit.inference.opening import open_model

    with _working() as track:
        opened = open_model(settings.model, settings.load, embeds=False)
        ids = prompt_tokens(opened, settings.prompt, settings.sampling)
        return reply_to(Engine(opened, track), ids, settings.sampling, stream)


def ask(model: Location, corpus: Location, prompt: str, **flags: Any) -> dict[str, Any]:
    """Retrieve from `corpus` and answer. Returns the `answer`, and `sources` with `id`, `score` and `text`."""
    settings = from_keywords(AskConfig, model=model, corpus=corpus, prompt=prompt, **flags)

    from adaptgrit.inference.asking import ask_corpus

    with _working() as track:
        return ask_corpus(settings, track)


def mine(model: Location, train_data: Any, output: Location, **flags: Any) -> Path:
    """Write the pairs of `train_data` to the JSONL file `output` with hard negatives added, and return its path."""
    settings = from_keywords(MineConfig, model=model, train_data=train_data, output=output, **flags)

    from adaptgrit.inference.mining import mine_negatives

    with _working() as track:
        return mine_negatives(settings, track)


def env() -> dict[str, str]:
    """Versions and devices, for a bug report. It holds no secrets."""
    from adaptgrit.reporting.environment import describe_environment

    return describe_environment()


@contextmanager
def _working() -> Iterator[Track]:
    from adaptgrit.backends.devices import machine_faults
    from adaptgrit.reporting.terminal.progress import Display

    with unwinding_on_signals(), Display() as display, machine_faults():
        yield display.track


def _resolve(config: Location | None, flags: dict[str, Any], **defaults: Any) -> TrainConfig:
    """Resolve the settings of a run, and show any warning about those that a resume leaves out."""
    from adaptgrit.reporting.terminal.progress import Display

    with Display(quiet=not is_main_process()):
        return resolve_train_config(config, flags, **defaults)


def _with_data(settings: TrainConfig) -> TrainConfig:
    if not settings.data.train_data:
        raise InputError("--train_data is missing.\nGive one or more files, folders, globs or Hub data sets.")
    return settings
