"""The `adaptgrit` command: results go to standard output, progress to standard error."""

import json
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from adaptgrit import api
from adaptgrit.cli.parser import parse
from adaptgrit.display.results import format_merge, format_training
from adaptgrit.display.text import printable
from adaptgrit.errors import InputError, RunError


def run_command(words: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        command, arguments = parse(words or ["--help"])
        if command == "train":
            print(format_training(api.train(**arguments)))
        elif command == "merge":
            print(format_merge(api.merge(**arguments)))
        else:
            _run_data(**arguments)
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


def _run_data(as_json: bool, **arguments: Any) -> None:
    report = api.data(**arguments)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        from adaptgrit.display.data_report import show_data_report

        show_data_report(report)


def main() -> NoReturn:
    sys.exit(run_command(sys.argv[1:]))
