"""The rules for other trainers' flags that name data sets, which all become --train_data and --eval_data."""

import json
import re
from pathlib import Path
from typing import Any

from adaptgrit.config.flags import NOT_NEGATIVE, POSITIVE, Flag
from adaptgrit.config.foreign.state import Translation, refusal

_NAME_THE_DATA = "Leave it out, and name the files or Hub data sets in --train_data"
# The flags that hold out a share of the training rows.
SHARE_FLAGS = ("val_size", "split_dataset_ratio", "test_split_size")
# The keys of an entry of LLaMA-Factory's dataset_info.json that say where its rows are, or that the rows show too.
_PLAIN_INFO = {"file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "subset", "split", "formatting", "tags"}
_USUAL_TAGS = {
    *("role", "from", "content", "value", "user", "human", "assistant", "gpt"),
    *("tool", "observation", "function_call", "system"),
}
# The pairs of an entry's "columns" that adaptgrit's layouts read in the same way.
_USUAL_COLUMNS = [
    ("prompt", "instruction"),
    ("query", "input"),
    ("response", "output"),
    ("messages", "conversations"),
    *((name, name) for name in ("messages", "history", "system", "tools")),
]


def named_data(state: Translation, flag: str, value: str) -> None:
    """Build --train_data, and --eval_data where TRL would evaluate, from the flags that name a data set."""
    given = state.given
    name = value + (f":{given['dataset_config']}" if "dataset_config" in given else "")
    split = given.get("dataset_split") or given.get("dataset_train_split")
    files = []
    # Each of PiSSA's sub-tasks is FOLDER or FOLDER:COUNT, where COUNT is the number of rows to take.
    for entry in given.get("sub_task", "").split():
        task, _, count = entry.partition(":")
        file = f"{name}/{task}/{split or 'train'}.json"
        files.append(f"{file}[:{count}]" if count else file)
    state.put(flag, "train_data", files or [name + (f"@{split}" if split else "")])
    if flag == "dataset_name" and _lacks_eval_data(state):
        state.put(flag, "eval_data", [f"{name}@{given.get('dataset_test_split', 'test')}"])
    if flag == "data_path" and not state.setting("chat_template"):
        state.notes.append(
            "Rows are put in the model's chat template. For Alpaca's prompt, add --chat_template alpaca."
        )


def part_of_data(state: Translation, flag: str, value: str) -> None:
    """Check that a flag which `named_data` reads comes with a flag that names the data set."""
    if not state.given.keys() & {"data_path", "dataset_name"}:
        raise refusal(flag, value, "it goes with --data_path", "Write it in --train_data, as NAME:CONFIG@SPLIT")


def held_out_share(state: Translation, flag: str, value: str) -> None:
    """Translate the size of a held-out split into --eval_fraction, if it is a fraction and not a number of rows."""
    share = Flag(flag, float, 0, "", NOT_NEGATIVE).convert(value)
    if not share or state.overrides.get("eval_data") or "eval_fraction" in state.overrides:
        return
    if share >= 1:
        raise refusal(flag, value, "rows are held out by share, not by count", "Give a fraction, such as 0.05")
    state.put(flag, "eval_fraction", value)


def translate_dataset_list(state: Translation, flag: str, value: str) -> None:
    """Translate LLaMA-Factory's and ms-swift's lists of training or held-out data sets.

    LLaMA-Factory's are names in dataset_info.json, joined by commas. ms-swift's are paths or Hub names, each of which
    may end in #COUNT to take that many random rows.
    """
    target = "train_data" if flag == "dataset" else "eval_data"
    if target in state.overrides:
        return
    index = Path(state.given.get("dataset_dir", "data"), "dataset_info.json").expanduser()
    registered = _read_index(index)
    entries, counts = [], []
    for word in (name.strip() for words in state.words[flag] for name in words.split(",") if name.strip()):
        name, count = word.rsplit("#", 1) if re.search(r"#\d+$", word) else (word, "0")
        if name.startswith("swift/self-cognition"):
            raise refusal(
                flag, name, "its {{NAME}} and {{AUTHOR}} would not be filled in", "Give a file with those rows"
            )
        if name in registered:
            name = _registered_entry(state, flag, name, registered[name], index)
        elif not re.search(r"[/.]", name) and not Path(name).exists():
            raise refusal(flag, name, f"it is no path, and {index} does not list it", _name_the_data(flag))
        entries.append(f"{name}[:{state.count('max_samples', 1)}]" if "max_samples" in state.words else name)
        counts.append(count)
    state.put(flag, target, entries)
    if any(map(int, counts)):
        if target == "eval_data":
            raise refusal(flag, value, "held-out rows are not sampled", "Write [:COUNT] in place of #COUNT")
        state.put(flag, "source_max_rows", counts)


def mixer(state: Translation, flag: str, value: str) -> None:
    """Translate alignment-handbook's mapping from data sets to the share of their first rows that is trained on."""
    shares = _parse_json(value)
    if not isinstance(shares, dict) or not shares:
        raise refusal(flag, value, "it is no mapping from data sets to shares", _NAME_THE_DATA)
    splits = state.words.get("dataset_splits", ["train", "test"])
    if unknown := [split for split in splits if "train" not in split and "test" not in split]:
        raise refusal("dataset_splits", unknown[0], "it is named neither train nor test", "Leave it out")
    entries = []
    for name, share in shares.items():
        percent = round(100 * Flag(flag, float, 1, "", POSITIVE).convert(share), 6)
        if percent > 100 or not percent.is_integer():
            raise refusal(flag, f"{name}: {share}", "a share is a whole percentage up to 1", "Round it, as in 0.25")
        rows = "" if percent == 100 else f"[:{percent:.0f}%]"
        entries += [f"{name}@{split}{rows}" for split in splits if "train" in split]
    state.put(flag, "train_data", entries)
    held_out = [f"{name}@{split}" for name in shares for split in splits if "train" not in split]
    if held_out and _lacks_eval_data(state):
        state.put(flag, "eval_data", held_out)


def mixture(state: Translation, flag: str, value: str) -> None:
    """Translate TRL's list of data sets, or alignment-handbook's mapping that holds such a list under "datasets"."""
    content = _parse_json(value)
    options = dict(content) if isinstance(content, dict) else {"datasets": content}
    parts = options.pop("datasets", None)
    if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
        raise refusal(flag, value, "it holds no list of data sets", _NAME_THE_DATA)
    share = options.pop("test_split_size", None)
    if share is not None:
        held_out_share(state, "test_split_size", str(share))
    if options.pop("seed", None) is not None:
        state.notes.append(f"The seed of --{flag} is not needed: --seed decides the order and the held-out rows.")
    if options:
        raise refusal(flag, next(iter(options)), "it has no counterpart", "Leave that key out")
    if "train_data" in state.overrides:
        state.notes.append(f"--{flag} is not needed: --train_data is given.")
        return
    state.put(flag, "train_data", [_mixture_entry(state, flag, part) for part in parts])
    if any(part.get("columns") for part in parts):
        state.notes.append(f"The columns of --{flag} are not needed: the names of a row's columns decide its layout.")
    weights = [1 if part.get("weight") is None else part["weight"] for part in parts]
    if any(weight != 1 for weight in weights):
        state.put(flag, "source_weights", weights)
        state.notes.append(f"A weight of --{flag} under 1 takes another share of the rows in each epoch.")


def _mixture_entry(state: Translation, flag: str, part: dict[str, Any]) -> str:
    """Return the entry of --train_data for one data set of a mixture."""
    known = ("id", "path", "config", "name", "split", "columns", "weight")
    if unknown := [key for key, value in part.items() if key not in known and value is not None]:
        raise refusal(flag, json.dumps(part), f"{unknown[0]} has no counterpart", _NAME_THE_DATA)
    name = part.get("id") or part.get("path")
    if not name:
        raise refusal(flag, json.dumps(part), "it has no id or path", _NAME_THE_DATA)
    return _entry(name, part.get("config") or part.get("name"), part.get("split"))


def _registered_entry(state: Translation, flag: str, name: str, info: Any, index: Path) -> str:
    """Return the file or Hub split that dataset_info.json gives for a name, unless it also changes the reading."""
    if not isinstance(info, dict) or not info.keys() & {"file_name", "hf_hub_url"}:
        raise refusal(flag, name, f"{index} gives it no file_name or hf_hub_url", _name_the_data(flag))
    unusual = [key for key, value in info.items() if value and key not in (*_PLAIN_INFO, "columns")]
    columns = info.get("columns") or {}
    if not isinstance(columns, dict) or any(pair not in _USUAL_COLUMNS for pair in columns.items()):
        unusual.append("columns")
    if unusual:
        remedy = _name_the_data(flag) + (", with --dataset_field for other columns" if "columns" in unusual else "")
        raise refusal(flag, name, f'its "{unusual[0]}" in {index} cannot be applied', remedy)
    if "hf_hub_url" in info:
        # The reader of a local file applies its tags itself.
        if not _USUAL_TAGS.issuperset(map(str, dict(info.get("tags") or {}).values())):
            raise refusal(flag, name, f'its "tags" in {index} apply to local files only', "Download its rows")
        return _entry(info["hf_hub_url"], info.get("subset"), info.get("split", "train"))
    return str(index.parent / str(info["file_name"]))


def _name_the_data(flag: str) -> str:
    return _NAME_THE_DATA if flag == "dataset" else _NAME_THE_DATA.replace("--train_data", "--eval_data")


def _entry(name: Any, config: Any, split: Any) -> str:
    """Return NAME:CONFIG@SPLIT, without the parts that are not given."""
    return f"{name}{f':{config}' if config else ''}{f'@{split}' if split else ''}"


def _lacks_eval_data(state: Translation) -> bool:
    """Return whether an evaluation strategy is on, and no other flag says which rows it evaluates."""
    given = state.given
    evaluates = (given.get("eval_strategy") or given.get("evaluation_strategy") or "no") != "no"
    has_share = any(Flag(flag, float, 0, "").convert(given.get(flag, 0)) for flag in SHARE_FLAGS)
    return evaluates and not (has_share or state.setting("eval_data") or state.setting("eval_fraction"))


def _read_index(path: Path) -> dict[str, Any]:
    """Return the entries of a dataset_info.json, or none if it cannot be read."""
    try:
        content = _parse_json(path.read_bytes())
    except OSError:
        return {}
    return content if isinstance(content, dict) else {}


def _parse_json(text: str | bytes) -> Any:
    """Return the parsed value, or None if the text is not JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return None
