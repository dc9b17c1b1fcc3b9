"""Reads a merged folder's files back, and compares what they say with the base and with the run."""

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
    raise RunError(f"{finding}, so nothing was written.\nThis is a fault in adaptgrit: please report it.")


def check_layout(folder: Path, base: StoredWeights, unties: bool) -> None:
    """The folder must have the keys and shapes of the base's checkpoint, but for untied and grown vocabularies."""
    expected, found = _expected_shapes(base, unties), _written_shapes(folder)
    for key in sorted(expected.keys() | found.keys()):
        if key not in found:
            reject(f"the merged weights lack the base's {key}")
        if key not in expected:
            reject(f"the merged weights hold {key}, which the base does not")
        if found[key] != expected[key]:
            reject(f"the merged {key} has the shape {found[key]}, where the base's has {expected[key]}")


def _expected_shapes(base: StoredWeights, unties: bool) -> Shapes:
    shapes: Shapes = {}
    for key in (key for key in base.files.keys if key not in base.statistic_keys):
        name, shape = base.keys.names.get(key, ""), base.files.shape(key)
        if f"{key}.absmax" in base.statistic_keys:
            shape = (base.projections[name].out_features, base.projections[name].in_features)
            shape = shape[::-1] if base.projections[name].transposed else shape
        elif base.added_ids and name.replace(".bias", ".weight") in base.vocabulary:
            shape = (max(shape[0], base.added_ids[-1] + 1), *shape[1:])
        shapes[key.removeprefix(base.keys.wrapper_prefix)] = shape
    for name in base.vocabulary.keys() - base.keys.names.values() if unties else ():
        shapes[name] = (base.vocabulary[name].out_features, base.vocabulary[name].in_features)
    return shapes


def _written_shapes(folder: Path) -> Shapes:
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
    """How sentence-transformers will embed with this folder, which must be how the run did."""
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
