"""The state of a translation, and the small rules from which the rule for each foreign flag is built."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from adaptgrit.config.flags import POSITIVE, Flag, flags_of
from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError

# Returns the number of processes that will train, given --num_processes. The caller supplies it, because the answer
# depends on the launcher and the devices, which this package cannot see.
CountProcesses = Callable[[int | None], int]


@dataclass
class Translation:
    """The state of translating one command line, or one recipe.

    `values` holds the native flags so far, and `words` the words that follow each foreign flag. Under `values` lie the
    typed settings of --config, `from_config`. Over a recipe's lie the typed flags that come with it, `overrides`.
    `notes` collects the lines to show to the user.
    """

    values: dict[str, Any]
    words: dict[str, list[str]]
    count_processes: CountProcesses
    from_config: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def given(self) -> dict[str, str]:
        """Each foreign flag's value as one string. A flag without a value is true."""
        return {flag: " ".join(words) if words else "True" for flag, words in self.words.items()}

    def put(self, flag: str, name: str, value: Any) -> None:
        """Set the native flag `name` for the foreign `flag`. Raise `InputError` if it is already set differently."""
        declared = flags_of(TrainConfig)[name]
        if value == "auto" or name in self.overrides:
            return
        if self.values.get(name, "auto") != "auto" and declared.convert(self.values[name]) != declared.convert(value):
            wanted, current = shell_quoted(value), shell_quoted(self.values[name])
            raise InputError(f"--{flag} means --{name} {wanted}, but that is {current}.\nKeep one.")
        self.values[name] = value

    def setting(self, name: str) -> Any:
        """Return a native flag's typed value from the source that takes precedence, or None if none has it."""
        if name in self.overrides:
            return self.overrides[name]
        if name in self.values:
            return flags_of(TrainConfig)[name].convert(self.values[name])
        return self.from_config.get(name)

    def is_on(self, flag: str) -> bool:
        """Return whether a foreign boolean flag was given and is true."""
        return flag in self.given and Flag(flag, bool, False, "").convert(self.given[flag])

    def count(self, flag: str, default: int) -> int:
        """Return a foreign flag's value as a positive integer, or `default` if it was not given."""
        return Flag(flag, int, default, "", POSITIVE).convert(self.given.get(flag, default))


# Handles one foreign flag. Called with the translation, the flag's name and its value.
Rule = Callable[[Translation, str, str], None]


def same_as(name: str) -> Rule:
    """Return a rule that passes the flag's value on to the native flag `name`."""
    return lambda state, flag, value: state.put(flag, name, value)


def means(name: str, value: Any) -> Rule:
    """Return a rule that sets the native flag `name` to a fixed value."""
    return lambda state, flag, _: state.put(flag, name, value)


def needless(reason: str) -> Rule:
    """Return a rule that ignores the flag, with a note that says why."""
    return lambda state, flag, _: state.notes.append(f"--{flag} is not needed: {reason}.")


def refused(cause: str, remedy: str) -> Rule:
    """Return a rule that raises `InputError`."""

    def refuse(state: Translation, flag: str, value: str) -> None:
        raise InputError(f"--{flag} {value} cannot be honoured: {cause}.\n{remedy}.")

    return refuse


def nothing(state: Translation, flag: str, value: str) -> None:
    """Do nothing: the value is adaptgrit's default too, or another flag's rule reads it."""


def switch(on: Rule, off: Rule = nothing) -> Rule:
    """Return a rule for a boolean flag, which applies `on` or `off`."""
    return lambda state, flag, value: (on if state.is_on(flag) else off)(state, flag, value)


def one_of(**rules: Rule) -> Rule:
    """Return a rule that applies the rule named by the flag's value, and refuses any other value."""
    return lambda state, flag, value: rules.get(
        value.lower(), refused("it has no counterpart", f"Use {' or '.join(rules)}")
    )(state, flag, value)


def shell_quoted(value: Any) -> str:
    """Return a value or a list of values as it would be typed in a shell."""
    return shlex.join(map(str, value if isinstance(value, list) else [value]))
