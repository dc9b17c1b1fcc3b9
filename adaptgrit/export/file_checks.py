"""Checks a merged folder's files against the base checkpoint and the run's settings."""

import json
from pathlib import Path
from typing import Any, NoReturn

from safetensors import safe_open

from adaptgrit.errors import InputError, RunError
from adaptgrit.pretrained.conventions import read_conventions
from adaptgrit.pretrained.stored_weights import StoredWeights
from adaptgrit.runs.manifest import Manifest

Shapes = dict[str, tuple[int, ...]]


def reject(finding: str) -> NoReturn:
    """Raise a `RunError` for a failed check that can only be caused by a bug in adaptgrit."""
    raise RunError(f"{finding}, so nothing was written.\nThis is a fault in adaptgrit: please report it.")


def check_layout(folder: Path, base: StoredWeights, unties: bool) -> None:
    """Raise `RunError` unless the merged weights have the base checkpoint's keys and shapes.

    The embedding and LM head may differ: they can be untied, and can gain rows for added tokens.
    """
    expected, found = _expected_shapes(base, unties), _written_shapes(folder)
    for key in sorted(expected.keys() | found.keys()):
        if key not in found:
            reject(f"the merged weights lack the base's {key}")
        if key not in expected:
            reject(f"the merged weights hold {key}, which the base does not")
        if found[key] != expected[key]:
            reject(f"the merged {key} has the shape {found[key]}, where the base's has {expected[key]}")


def _expected_shapes(base: StoredWeights, unties: bool) -> Shapes:
    """Return the shape that each merged tensor should have, by key. Quantised weights get their dequantised shape."""
    shapes: Shapes = {}
    for key in (key for key in base.files.keys if key not in base.statistic_keys):
        name, shape = base.key_mapping.names.get(key, ""), base.dense_shape(key)
        if base.added_ids and name.replace(".bias", ".weight") in base.vocabulary:
            shape = (max(shape[0], base.added_ids[-1] + 1), *shape[1:])
        shapes[key.removeprefix(base.key_mapping.wrapper_prefix)] = shape
    if unties:
        for name in base.vocabulary.keys() - base.key_mapping.names.values():
            shapes[name] = (base.vocabulary[name].out_features, base.vocabulary[name].in_features)
    return shapes


def _written_shapes(folder: Path) -> Shapes:
    """Return the shapes in the folder's safetensors shards, by key, after checking that the index matches them."""
    shapes: Shapes = {}
    files: dict[str, str] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                shapes[key], files[key] = tuple(file.get_slice(key).get_shape()), path.name
    index = folder / "model.safetensors.index.json"
    listed = (
        json.loads(index.read_bytes())["weight_map"] if index.exists() else dict.fromkeys(files, "model.safetensors")
    )
    if listed != files:
        reject("the index of the merged weights does not match its shards")
    return shapes


def read_embedding_files(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """Return the settings in the folder's sentence-transformers files. Raise `RunError` if the run's were different."""
    objective, batch = manifest.settings.objective, manifest.settings.batch
    trained: dict[str, Any] = {
        "pooling_method": objective.pooling_method,
        "attn": "cccc" if objective.embeds_causally else "bbcc",
        "pool_instruction": objective.pool_instruction,
        "query_prompt": manifest.prompts["query"],
        "passage_prompt": manifest.prompts["document"],
        "query_max_len": batch.query_max_len,
        "passage_max_len": batch.passage_max_len,
        "unsupported": [],
    }
    try:
        exported = read_conventions(folder)
    except InputError:
        exported = {}
    if not exported:
        reject("the sentence-transformers files cannot be read back")
    for name, value in trained.items():
        if exported[name] != value:
            reject(f"the sentence-transformers files give {name} as {exported[name]!r}, where the run had {value!r}")
    return exported
