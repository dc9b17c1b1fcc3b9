"""Translates a command line in another trainer's flags, with any recipe that it names, into adaptgrit's own flags."""

from typing import Any

from adaptgrit.api import count_processes
from adaptgrit.config.files import find_recipe, read_named_config
from adaptgrit.config.flags import convert_values, flags_of
from adaptgrit.config.foreign.conventions import conclude, respell
from adaptgrit.config.foreign.recipes import Recipe
from adaptgrit.config.foreign.rules import RULES, SYNONYMS
from adaptgrit.config.foreign.state import Rule, Translation
from adaptgrit.config.settings import TrainConfig

__all__ = ["RULES", "SYNONYMS", "Rule", "Translation", "translate"]


def translate(arguments: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments as native flags, and the notes to show to the user.

    A command line that is already native is returned unchanged, with no notes. If --config names another trainer's
    recipe, the recipe's flags take its place.
    """
    words = {name: value for name, value in arguments.items() if name in RULES}
    native = {name: value for name, value in arguments.items() if name not in RULES and value is not None}
    state = Translation(dict(native), words, count_processes)
    respell(state.values)
    if recipe := find_recipe(native.get("config")):
        _apply_rules_over(recipe, state)
    else:
        state.from_config = read_named_config(native.get("config"))
        _apply_rules(state, list(words))
        if not words and state.values == native:
            return arguments, []
    notes = conclude(state)
    return state.values, notes


def _apply_rules(state: Translation, flags: list[str]) -> None:
    for flag in flags:
        RULES[flag](state, flag, state.given[flag])
    respell(state.values)


def _apply_rules_over(recipe: Recipe, state: Translation) -> None:
    """Translate the recipe and then the command line, and leave the flags of both in `state`, the latter's on top."""
    del state.values["config"]
    settings, own_flags = flags_of(TrainConfig), list(state.words)
    overrides = convert_values({name: value for name, value in state.values.items() if name in settings}, TrainConfig)
    below = recipe.translate(overrides, state.words, count_processes)
    state.words, state.notes, state.from_config = below.words, below.notes, convert_values(below.values, TrainConfig)
    _apply_rules(state, own_flags)
    state.values = below.values | state.values
