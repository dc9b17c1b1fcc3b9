"""Translates another trainer's YAML recipe, and applies what it means by the flags that it shares or leaves out."""

import json
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from adaptgrit.config.flags import canonical_name, convert_values, flags_of
from adaptgrit.config.foreign.rules import RULES, SYNONYMS
from adaptgrit.config.foreign.state import CountProcesses, Translation, shell_quoted
from adaptgrit.config.run_format import MANIFEST_FILE
from adaptgrit.config.settings import TrainConfig
from adaptgrit.config.yaml_nodes import node_json, node_value, read_pairs
from adaptgrit.utils.errors import InputError, suggest

_GRITLM_FLAGS = {
    "lora",
    "qlora",
    "normalized",
    "negatives_cross_device",
    "per_device_generative_bs",
    "use_unique_indices",
}
# Any of these shows that a command asks for an adapter.
_ADAPTER_FLAGS = {
    *("init", "init_from", "lora_r", "config"),
    *("lora", "qlora", "use_lora", "use_peft", "init_weights", "finetuning_type", "train_type", "tuner_type"),
}
# TRL's section of environment variables, which has no flag.
_ENV = "env"
# The keys whose value may be nested. A command line gives such a value as JSON.
_NESTED_KEYS = {
    *(_ENV, "dataset_mixer", "dataset_mixture", "datasets"),
    *("deepspeed", "fsdp_config", "gradient_checkpointing_kwargs", "lr_scheduler_kwargs"),
}
_EVAL_STRATEGY = {"eval_strategy", "evaluation_strategy"}


@dataclass
class Recipe:
    """Another trainer's YAML file, in the form of a parsed command line.

    `native` holds the flags that adaptgrit shares, `words` the words of each foreign flag, and `lines` the line of
    each. `notes` tells of whatever a command line could not say.
    """

    path: Path
    native: dict[str, Any] = field(default_factory=dict)
    words: dict[str, list[str]] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def translate(
        self, overrides: Mapping[str, Any], foreign_overrides: Mapping[str, list[str]], count_processes: CountProcesses
    ) -> Translation:
        """Translate the keys that neither the typed native flags nor the foreign flags beside the file override.

        The rules see the foreign flags of both, so a batch size in one combines with accumulation steps in the other.
        """
        replaced = set(foreign_overrides)
        if replaced & _EVAL_STRATEGY:
            replaced |= _EVAL_STRATEGY
        own_words = {flag: words for flag, words in self.words.items() if flag not in replaced}
        state = Translation({}, own_words | dict(foreign_overrides), count_processes, overrides=dict(overrides))
        state.notes += self.notes
        for name, value in self.native.items():
            if name not in overrides:
                with self._naming_line(name):
                    _check({name: value})
                state.values[name] = value
        respell(state.values)
        if "warmup_ratio" in overrides:
            # The file's steps would take precedence over the ratio.
            state.values.pop("warmup_steps", None)
        for flag in own_words:
            with self._naming_line(flag, foreign_overrides):
                RULES[flag](state, flag, state.given[flag])
                _check(state.values)
        respell(state.values)
        state.values = {name: value for name, value in state.values.items() if name not in overrides}
        return state

    @contextmanager
    def _naming_line(self, key: str, elsewhere: Container[str] = ()) -> Iterator[None]:
        """Put the file and line before an error's message, unless it is about a flag that is given `elsewhere`.

        One key's rule may read others, so the line is that of the flag that the error is about, if it has one.
        """
        try:
            yield
        except InputError as error:
            subject = error.flag or key
            if subject in elsewhere:
                raise
            line = self.lines[subject if subject in self.words else key]
            raise InputError(f"{self.path}, line {line}: {error}") from None

    def add(self, key: yaml.Node, node: yaml.Node) -> None:
        """Take in one key of the file. A null or an empty list leaves its flag unset, as it does in those trainers."""
        name = _name_of(key)
        is_repeated = name in self.lines
        self.lines[name] = key.start_mark.line + 1
        flags = flags_of(TrainConfig)
        with self._naming_line(name):
            if name not in (*flags, *RULES, _ENV):
                raise InputError(
                    f"unknown setting {key.value!r}.{suggest(name, [*flags, *RULES])}\n"
                    "Remove the line, or see `adaptgrit train --help` for a flag that does the same."
                )
            value: Any = None
            if node.value != []:
                is_nested = name in _NESTED_KEYS and not isinstance(node, yaml.ScalarNode)
                value = node_json(node) if is_nested else node_value(node)
            if value is not None and (name not in flags or flags[name].is_list or flags[name].takes_rows):
                value = value if isinstance(value, list) else [value]
            # Published recipes do repeat keys, which is harmless if the values agree.
            if is_repeated and name != _ENV and value != (self.native | self.words).get(name):
                raise InputError(f"{name} is set twice.\nKeep one of the two.")
        if value is None:
            if name == "max_length":
                self.notes.append("max_length is null, but conversations are still cut at --generative_max_len.")
        elif name == _ENV:
            # The values may be secrets, so only the names are shown.
            names = ", ".join(json.loads(value[0])) if isinstance(node, yaml.MappingNode) else "its variables"
            self.notes.append(f"The env section is not applied: set {names} in the shell, if the run needs that.")
        else:
            (self.native if name in flags else self.words)[name] = value


def read_recipe(path: Path) -> Recipe | None:
    """Return the file as a recipe, or None if every key and value in it is in adaptgrit's own terms."""
    pairs = read_pairs(path)
    if not any(_is_foreign(_name_of(key), node) for key, node in pairs):
        return None
    recipe = Recipe(path)
    for key, node in pairs:
        recipe.add(key, node)
    return recipe


def conclude(state: Translation) -> list[str]:
    """Apply the other trainer's defaults, and return all the notes. The last one gives the equivalent native flags."""
    _apply_their_defaults(state)
    names = {*state.words, *state.values, *state.overrides}
    if state.words and not _resumes(state) and not _ADAPTER_FLAGS & names:
        state.notes.append("The command names no adapter, so it trains LoRA, and not the whole model.")
    shown = {name: value for name, value in state.values.items() if name not in ("as_json", "overwrite")}
    words = [f"--{name} {shell_quoted(value)}" for name, value in shown.items()]
    if state.values.get("overwrite"):
        words.append("--overwrite")
    return [*state.notes, f"In adaptgrit's own flags: {' '.join(words)}"]


def respell(values: dict[str, Any]) -> None:
    """Rewrite other tools' spellings of native flags' values, in place."""
    for name, synonyms in SYNONYMS.items():
        if isinstance(values.get(name), str) and values[name] in synonyms:
            values[name] = synonyms[values[name]]
    names = [name for entry in values.pop("target_modules", []) for name in re.split(r"[,\s]+", entry) if name]
    if names:
        values["target_modules"] = names
    if values.get("report_to") == ["all"]:
        values["report_to"] = ["tensorboard", "wandb"]
    # transformers reads a fractional --warmup_steps as a ratio of the total steps, and 0 as unset.
    if re.fullmatch(r"0?\.\d+", str(values.get("warmup_steps"))):
        values["warmup_ratio"] = values.pop("warmup_steps")
    elif values.get("warmup_steps") == "0" and "warmup_ratio" in values:
        del values["warmup_steps"]


def _resumes(state: Translation) -> bool:
    """Return whether --resume itself is given. Their own flag does not count, since scripts pass it to new runs too."""
    return "resume" in {*state.values, *state.overrides} and "resume_from_checkpoint" not in state.words


def _apply_their_defaults(state: Translation) -> None:
    """Apply the other tool's defaults where they carry over, and add a note where adaptgrit's differ."""
    # A run that goes on has its own stored settings.
    is_stored = state.setting("resume") and Path(state.setting("output_dir") or "", MANIFEST_FILE).expanduser().exists()
    if state.words and not is_stored:
        if state.trainer:
            state.apply_defaults(state.trainer)
        else:
            state.notes.append("What is not given has adaptgrit's default, and not the other trainer's.")
    if state.given.keys() & _GRITLM_FLAGS:
        if "passage_max_len" in state.values and not state.setting("generative_max_len"):
            state.values["generative_max_len"] = state.values["passage_max_len"]
        if not state.setting("chat_template"):
            state.notes.append("Prompts are in the model's format. For gritlm's, add --chat_template gritlm.")
        if state.setting("loss_gen_factor") is None and state.setting("mode") not in ("embedding", "generative"):
            state.notes.append("The two losses are balanced. For gritlm's plain sum, add --loss_gen_factor 1.")
    if state.words and not _resumes(state) and state.setting("retention_weight") is None:
        state.notes.append("A base that chats also gets a retention loss. To train without, add --retention_weight 0.")
    if state.given.keys() & {"bf16", "fp16"} and not state.setting("dtype"):
        state.notes.append("Half precision is still used on a GPU. For fp32, add --dtype fp32.")


def _name_of(key: yaml.Node) -> str:
    """Return the flag that a key spells, allowing for aliases, case and dashes."""
    name = str(key.value).strip().lower().lstrip("-").replace("-", "_")
    return canonical_name(name, flags_of(TrainConfig)) or name


def _is_foreign(name: str, node: yaml.Node) -> bool:
    """Return whether the key is another trainer's, or is shared and has a value that only another trainer writes."""
    if name in RULES or name == _ENV:
        return True
    try:
        value = node_value(node)
    except InputError:
        return False
    flags = flags_of(TrainConfig)
    if not value or name not in flags:
        return False
    written = {name: [value] if flags[name].is_list and isinstance(value, str) else value}
    respelled = dict(written)
    respell(respelled)
    return respelled != written


def _check(values: Mapping[str, Any]) -> None:
    """Raise `InputError` if a native flag's value is invalid, also in other trainers' spelling."""
    respelled = dict(values)
    respell(respelled)
    if re.search(r"{[{%]", convert_values(respelled, TrainConfig).get("chat_template") or ""):
        raise InputError(
            "--chat_template takes a file or a name, and not the template's text.\n"
            "Save the text as template.jinja, and give that path."
        )
