"""Turns command-line words into flag values. Typing and checking them is left to `config`."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from adaptgrit import __version__
from adaptgrit.config.files import preset_names
from adaptgrit.config.flags import Flag, flags_of
from adaptgrit.config.settings import MergeConfig, TrainConfig
from adaptgrit.errors import InputError, suggest

_EXAMPLES = """examples:
  adaptgrit train --config quickstart
  adaptgrit train --model HuggingFaceTB/SmolLM2-135M-Instruct --bits 4 --init pissa \\
      --train_data pairs.jsonl chats.jsonl --output_dir run
  adaptgrit merge run --output_dir merged
  adaptgrit plan --config mistral-7b-unified --dtype bf16 --max_memory 24GiB"""
_METAVARS = {int: "N", float: "X", str: "TEXT"}
_SETTINGS: dict[str, type] = {"train": TrainConfig, "plan": TrainConfig, "data": TrainConfig, "merge": MergeConfig}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(
            allow_abbrev=False, epilog=_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter, **options
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.\nSee `{self.prog} --help`.")


def parse(words: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the keyword arguments of its function."""
    namespace, unknown = _build_parser().parse_known_args([_with_underscores(word) for word in words])
    values = vars(namespace)
    command = values.pop("command")
    if unknown:
        word = unknown[0].split("=")[0]
        kind = "flag" if word.startswith("-") else "argument"
        hint = suggest(word.lstrip("-"), [*flags_of(_SETTINGS[command]), "config"], prefix="--")
        raise InputError(f"unknown {kind} {word}.{hint}\nSee `adaptgrit {command} --help` for the list.")
    return command, values


def _with_underscores(word: str) -> str:
    return re.sub(r"(?<=^--)[\w-]+(?==|$)", lambda name: name[0].replace("-", "_"), word)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="adaptgrit", description="Train one language model to retrieve and to answer.")
    parser.add_argument("--version", action="version", version=f"adaptgrit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    train = commands.add_parser("train", help="train adapters", usage="%(prog)s [--config FILE] [flags]")
    _add_train_flags(train)

    plan = commands.add_parser("plan", help="forecast memory, from config.json alone", usage="%(prog)s [train's flags]")
    plan.add_argument("--json", dest="as_json", action="store_true", help="print the forecast as JSON")
    _add_train_flags(plan)

    data = commands.add_parser("data", help="show what would be trained on", usage="%(prog)s [train's flags]")
    data.add_argument("--json", dest="as_json", action="store_true", help="print the report as JSON")
    data.add_argument("--dump", metavar="FILE", help="write the examples as JSONL, in the standard layouts")
    _add_train_flags(data)

    merge = commands.add_parser(
        "merge", help="fold adapters into dense weights, and verify them", usage="%(prog)s RUN --output_dir DIR [flags]"
    )
    for flag in flags_of(MergeConfig).values():
        _add_flag(merge, flag)
    return parser


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help=f"a flat YAML file of flags, or a preset: {', '.join(preset_names())}")
    for field in dataclasses.fields(TrainConfig):
        section: Any = field.type
        group = parser.add_argument_group(section.__doc__)
        for flag in flags_of(section).values():
            _add_flag(group, flag)


def _add_flag(parser: Any, flag: Flag) -> None:
    if flag.positional:
        parser.add_argument(flag.name, metavar=flag.name.upper(), help=flag.help)
        return
    options: dict[str, Any] = {"metavar": flag.metavar or "|".join(map(str, flag.choices)) or _METAVARS.get(flag.kind)}
    if flag.is_list:
        options |= {"nargs": "+", "action": "extend", "metavar": flag.metavar or "NAME"}
    elif flag.kind is bool:
        options |= {"nargs": "?", "const": True, "metavar": "BOOL"}
    default = flag.unset or flag.default
    has_default = not flag.required and flag.kind is not bool and default not in (None, "", ())
    parser.add_argument(
        *(f"--{name}" for name in (flag.name, *flag.aliases)),
        help=flag.help + (f" (default: {default})" if has_default else ""),
        default=None if flag.required else argparse.SUPPRESS,
        **options,
    )
