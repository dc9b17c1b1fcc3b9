"""Parses the command line into raw flag values. The `config` package converts and validates them."""

import argparse
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from adaptgrit import __version__
from adaptgrit.cli.commands import COMMANDS, COMMON_TRAIN_FLAGS
from adaptgrit.cli.foreign import RULES
from adaptgrit.config.files import preset_names
from adaptgrit.config.flags import Flag, flags_of
from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError, suggest

_METAVARS = {int: "N", float: "X", str: "TEXT"}


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError` instead of exiting, and accepts no abbreviated flags."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.\nSee `{self.prog} --help`.")


def parse(words: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command's name, and the keyword arguments for its function in `api`."""
    namespace, unknown = _build_parser().parse_known_args([_with_underscores(word) for word in words])
    values = vars(namespace)
    command = values.pop("command")
    if unknown:
        raise _unknown_argument_error(unknown[0].split("=")[0], command)
    return command, values


def _unknown_argument_error(word: str, command: str) -> InputError:
    """Return the error for an unrecognised flag or argument, suggesting the closest flag."""
    settings, name = COMMANDS[command].settings, word.lstrip("-")
    flags = flags_of(settings)
    if word.startswith("--") and name in flags:
        return InputError(f"{name.upper()} goes without a flag.\nLeave {word} out, and keep its value.")
    names = [flag.name for flag in flags.values() if not flag.positional]
    if settings is TrainConfig:
        names.append("config")
    kind, hint = "flag" if word.startswith("-") else "argument", suggest(name, names, prefix="--")
    return InputError(f"unknown {kind} {word}.{hint}\nSee `adaptgrit {command} --help` for the list.")


def _with_underscores(word: str) -> str:
    """Respell `--some-flag` as `--some_flag`, leaving any value after `=` unchanged."""
    return re.sub(r"(?<=^--)[\w-]+(?==|$)", lambda name: name[0].replace("-", "_"), word)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="adaptgrit",
        description="Train one language model to retrieve and to answer.",
        epilog=_examples(f"{name} {COMMANDS[name].examples[0]}" for name in ("train", "merge", "eval", "ask")),
    )
    parser.add_argument("--version", action="version", version=f"adaptgrit {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            usage=f"%(prog)s {command.usage}",
            epilog=_examples(f"{name} {example}" for example in command.examples),
        )
        if command.has_json:
            subparser.add_argument(
                "--json",
                dest="as_json",
                action="store_true",
                default=argparse.SUPPRESS,
                help="print the result as JSON",
            )
        if name == "train":
            subparser.add_argument(
                "--quiet", action="store_true", default=argparse.SUPPRESS, help="show no progress, only warnings"
            )
        if name == "plan":
            subparser.add_argument(
                "--device",
                metavar="auto|cpu|cuda",
                default=argparse.SUPPRESS,
                help="what to forecast for; auto is this machine, or a GPU if --max_memory comes with a 16-bit --dtype",
            )
        if name == "data":
            subparser.add_argument(
                "--dump", metavar="FILE", help="write the examples as JSONL, in the standard layouts"
            )
            subparser.add_argument("--overwrite", action="store_true", help="replace an earlier --dump")
        first = COMMON_TRAIN_FLAGS if command.settings is TrainConfig else ()
        if first:
            common = subparser.add_argument_group("What most runs need")
            for flag_name in first:
                _add_flag(common, flags_of(TrainConfig)[flag_name])
            common.add_argument(
                "--config",
                metavar="FILE",
                help=f"a YAML file of flags, ours or another trainer's, or a preset: {', '.join(preset_names())}",
            )
            for foreign in RULES:
                subparser.add_argument(f"--{foreign}", nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        _add_settings(subparser, command.settings, first)
    return parser


def _examples(lines: Iterable[str]) -> str:
    return "examples:" + "".join(f"\n  adaptgrit {line}" for line in lines)


def _add_settings(parser: Any, settings: type, listed: Sequence[str]) -> None:
    """Add the flags that are not `listed` yet. Each nested section becomes a group, titled by its docstring."""
    flags = flags_of(settings)
    for field in dataclasses.fields(settings):
        if field.name in listed:
            continue
        if field.name in flags and not dataclasses.is_dataclass(field.type):
            _add_flag(parser, flags[field.name])
        elif isinstance(field.type, type):
            _add_settings(parser.add_argument_group(field.type.__doc__), field.type, listed)


def _add_flag(parser: Any, flag: Flag) -> None:
    if flag.positional:
        parser.add_argument(flag.name, metavar=flag.name.upper(), nargs="+" if flag.is_list else None, help=flag.help)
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
