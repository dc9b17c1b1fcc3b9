"""The `adaptgrit` command: results go to standard output, progress to standard error."""

import atexit
import gc
import io
import itertools
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from adaptgrit import api
from adaptgrit.cli.parser import COMMANDS, parse, translate
from adaptgrit.config.scoring import SCORER_MODULE
from adaptgrit.config.settings import TrainConfig
from adaptgrit.reporting.display import ProgressStream, discard_output, printable, printable_reply
from adaptgrit.reporting.results import (
    format_answer,
    format_comparison,
    format_environment,
    format_merge,
    format_scores,
    format_synthesis,
    format_training,
    training_as_json,
)
from adaptgrit.system.environment import is_main_process
from adaptgrit.utils.errors import InputError, RunError, summarise
from adaptgrit.utils.results import TrainResult

# The signal module lacks it on Windows, where --help still works.
_SIGPIPE = 13
# Python's own number is 10.
_COLLECTIONS_PER_FULL_ONE = 1000
_FORMATS: dict[str, Callable[[Any], str]] = {
    "train": format_training,
    "tune": format_training,
    "compare": format_comparison,
    "merge": format_merge,
    "eval": format_scores,
    "ask": format_answer,
    "embed": str,
    "generate": lambda result: "\n".join(map(json.dumps, result)) if isinstance(result, list) else str(result),
    "mine": str,
    "synthesize": format_synthesis,
    "env": format_environment,
}


def main() -> NoReturn:
    """Run the command line and end the process.

    torch and transformers make a million lasting objects. Python would spend seconds searching them for garbage as they
    are imported, and more in taking them apart at the end. So full collections are made rare, and the process ends as
    soon as its exit handlers have run.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)
    status = run_command(sys.argv[1:])
    if SCORER_MODULE in sys.modules:
        # The user's code may have left files open, which only Python's own exit writes out.
        sys.exit(status)
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def run_command(words: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    # sys.stdout is None if the stream was closed before Python started.
    sys.stdout = sys.stdout or io.StringIO()
    try:
        try:
            _run(*parse(words or ["--help"]))
        finally:
            # Flush here so that a write error is handled below, and not raised as Python exits.
            sys.stdout.flush()
    except (InputError, RunError) as error:
        _print_to_stderr(f"error: {printable(str(error), keep_lines=True)}")
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:
        # The reader of standard output, such as `head`, has closed the pipe.
        discard_output(sys.stdout)
        return 128 + _SIGPIPE
    except OSError as error:
        discard_output(sys.stdout)
        _print_to_stderr(
            f"error: a file or the output could not be used ({summarise(error)}).\nCheck free space and permissions."
        )
        return 1
    except KeyboardInterrupt as stop:
        _print_to_stderr("interrupted")
        return 128 + getattr(stop, "signal_number", signal.SIGINT)
    return 0


def _run(command: str, arguments: dict[str, Any]) -> None:
    """Call the command's function in `api`, and print its result."""
    as_json, quiet = arguments.pop("as_json", False), arguments.pop("quiet", False)
    if COMMANDS[command].settings is TrainConfig:
        arguments, notes = translate(arguments)
        if is_main_process():
            for note in notes:
                _print_to_stderr(printable(note))
    if quiet:
        arguments["quiet"] = True
    if command == "generate" and not arguments.get("input"):
        arguments["stream"] = True
    result = getattr(api, command)(**arguments)
    if result is None or (isinstance(result, TrainResult) and not is_main_process()):
        return
    if as_json:
        print(json.dumps(training_as_json(result) if isinstance(result, TrainResult) else result, indent=2))
    elif "stream" in arguments:
        for piece in itertools.chain(result, ["\n"]):
            print(printable_reply(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    elif command == "plan":
        from adaptgrit.reporting.previews import format_plan

        print(printable(format_plan(result), keep_lines=True))
    elif command == "data":
        from adaptgrit.reporting.previews import format_data_report

        print(format_data_report(result), end="")
    else:
        print(printable(_FORMATS[command](result), keep_lines=True))


def _print_to_stderr(message: str) -> None:
    ProgressStream(sys.stderr).write(f"{message}\n")
