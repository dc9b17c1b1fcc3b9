"""Writes flags.md beside this file, from the flags' own declarations. `make format` runs it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from adaptgrit.cli.parser import COMMANDS
from adaptgrit.config.commands import TimeConfig
from adaptgrit.config.flags import Flag, flags_of
from adaptgrit.config.foreign.rules import NOT_NEEDED, RULES

PAGE = Path(__file__).with_name("flags.md")
_OPENING = """# Flags

Generated from the flags' declarations. `tune`, `plan` and `data` take those of `train`, and the last two
need no `--output_dir`. All but `plan` need `--train_data`. `--model` is also spelled `--model_name_or_path`.

| Flag | Of | Meaning |
|---|---|---|
| `--config FILE` | `train`, `tune`, `plan`, `data` | a flat YAML file of flags, or a preset |
| `--quiet` | `train`, `tune` | show no progress, only warnings |
| `--verbose` | `train`, `tune` | also show fast paths and other internals |
| `--search FLAG=A,B ...` | `tune` | also [try these values](tuning.md#tune) of other flags |
| `--json` | `train`, `tune`, `compare`, `plan`, `data`, `eval`, `ask`, `synthesize`, `env` | print the result as JSON |
| `--device auto\\|cpu\\|cuda` | `plan` | what to [forecast](memory.md#forecasts) for |
| `--dump FILE` | `data` | write the examples as JSONL, in the standard layouts |
| `--overwrite` | `data` | replace an earlier `--dump` |"""
_FOREIGN_OPENING = """These are translated, reported as not needed, or refused, according to their values.
[`plan` prints the translation](guides/other-trainers.md). A flag that is not on this page is refused."""


def render() -> str:
    lines, shown = [_OPENING], set()
    for name, command in COMMANDS.items():
        if command.settings not in shown and flags_of(command.settings):
            lines += ["", f"## {name}", *_section(command.settings, shown)]
        if name == "plan":
            lines += ["", "## plan", *_section(TimeConfig, shown)]
    return "\n".join([*lines, *_foreign_flags()]) + "\n"


def _foreign_flags() -> Iterator[str]:
    ignored = {reason: flags.split() for reason, flags in NOT_NEEDED.items()}
    by_value = [flag for flag in RULES if not any(flag in flags for flags in ignored.values())]
    yield from ["", "## Other trainers' flags", "", _FOREIGN_OPENING, "", _listed(by_value)]
    yield from ["", "| Accepted, and not needed | Because |", "|---|---|"]
    yield from (f"| {_listed(flags)} | {_escaped(reason)} |" for reason, flags in ignored.items())


def _listed(flags: list[str]) -> str:
    return ", ".join(f"`--{flag}`" for flag in flags)


def _section(settings: type, shown: set[type]) -> Iterator[str]:
    shown.add(settings)
    fields = dataclasses.fields(settings)
    if own := [flags_of(settings)[field.name] for field in fields if not dataclasses.is_dataclass(field.type)]:
        yield from ["", "| Flag | Default | Meaning |", "|---|---|---|", *map(_row, own)]
    for section in (field.type for field in fields if dataclasses.is_dataclass(field.type)):
        yield from ["", f"**{_escaped(section.__doc__)}**" + ": as above." * (section in shown)]
        if section not in shown:
            yield from _section(section, shown)


def _row(flag: Flag) -> str:
    choices = _escaped("|".join(map(str, flag.choices)))
    spelling = flag.name.upper() if flag.positional else f"--{flag.name} {choices}".strip()
    default = "required" if flag.required else flag.unset or ("" if flag.default in (None, ()) else flag.default)
    return f"| `{spelling}` | {default} | {_escaped(flag.help)} |"


def _escaped(text: str) -> str:
    return "".join(f"\\{character}" if character in "*|<" else character for character in text)


if __name__ == "__main__":
    PAGE.write_text(render())
