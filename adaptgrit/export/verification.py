"""Reloads a merged folder as its users will, and decides whether it reproduces the trained model.

The merged model's distance from the trained one is compared with the untrained model's, and with rounding noise.

Verification does not use adaptgrit's loader, so that a bug in that loader cannot hide itself.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from accelerate.hooks import remove_hook_from_module
from safetensors import safe_open
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.export.weights import RowSample, WeightMerger
from adaptgrit.model.base.architecture import dropped_prefixes, find_blocks, find_decoder
from adaptgrit.model.base.hub import read_conventions, silencing_transformers
from adaptgrit.model.base.pretrained import BaseModel, attention_options, open_base
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.grit import GritModel
from adaptgrit.model.precision import FP32_TOLERANCE, coarsest
from adaptgrit.model.reference_outputs import (
    compare_outputs,
    encode_prompted_reference_texts,
    encode_reference_texts,
    measure_rounding,
    recompute_outputs,
)
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.rebuilding import check_adapters
from adaptgrit.system.devices import CPU, DTYPES, seeded
from adaptgrit.utils.errors import InputError, RunError
from adaptgrit.utils.files import scratch_folder
from adaptgrit.utils.results import Verdict

# The order of summation depends on the device and its settings, which moves even fp32 outputs by this much.
_FP32_NOISE = 1e-4
# Deviations as fractions of the change from training. A large one could mean that some adapters were merged wrongly,
# and a negligible one could not.
_LARGE_SHARE, _NEGLIGIBLE_SHARE = 1 / 4, 1 / 100
# Rounding is measured on a few passes, and now and then does more. Past this multiple of it, a merge is wrong.
_MOST_UNEXPLAINED = 2


@dataclass(frozen=True)
class Verification:
    """The verdict on a merge, with its relative errors for each kind of output (logits or embeddings).

    `deviation` is the merged model's distance from the trained model, and `change` is the untrained model's.
    """

    verdict: Verdict
    deviation: dict[str, float]
    change: dict[str, float]


def verify_folder(
    folder: Path, target: Path, checkpoint: Checkpoint, merger: WeightMerger, embeds: bool, trust_remote_code: bool
) -> Verification:
    """Verify the merged `folder` that is to become `target`. Return the verdict, or raise `RunError` if it is wrong.

    With `embeds`, the folder's sentence-transformers files have to give the run's settings and tokens too.
    """
    manifest, reference_outputs = checkpoint.manifest, checkpoint.reference_outputs
    check_adapters(checkpoint)
    _check_layout(folder, merger.weights, merger.unties)
    merged = open_base(str(folder), trust_remote_code=trust_remote_code).as_loaded_by(manifest.base_record)
    texts = encode_reference_texts(merged.tokenizer, manifest.settings.adapter.add_tokens, manifest.sink_token)
    if not _same_tokens(texts, reference_outputs.texts):
        raise RunError(
            "the base's tokenizer does not give the tokens that it gave in training, so nothing was written.\n"
            "Point --model at the base with its original tokenizer."
        )
    if embeds:
        exported, prompted = _read_embedding_files(folder, manifest), reference_outputs.prompted
        if prompted and not _same_tokens(_encode_as_exported(merged, exported), prompted):
            _reject("the exported prompts and tokenizer do not give the tokens that were trained on")

    with scratch_folder(target) as scratch:
        stock = load_stock_model(merged, scratch)
        _check_weights(stock, merger)
        objective = manifest.settings.objective
        model = GritModel(stock.lm, objective.pooling_method, objective.embeds_causally, torch.float32)
        if merger.replaces_quantised_base:
            # Its distance is shown as it is, with the routing of its own.
            reference_outputs = dataclasses.replace(reference_outputs, routing={})
        found = recompute_outputs(model, reference_outputs)
        deviation = compare_outputs(found, reference_outputs.trained)
        change = compare_outputs(reference_outputs.untrained, reference_outputs.trained)
        if merger.replaces_quantised_base:
            return Verification("another model", deviation, change)
        evidence = {name: Evidence(deviation[name], change[name], 0.0, merger.rounded_share) for name in deviation}
        dtype = coarsest(DTYPES[manifest.settings.base.dtype], *merger.rounded_to)
        # Measuring the rounding noise takes further forward passes, so it is done only where it could matter.
        if dtype != torch.float32 and not all(kind.is_negligible for kind in evidence.values()):
            for deviation, noise in measure_rounding(model, reference_outputs, found, dtype):
                for name, kind in evidence.items():
                    evidence[name] = dataclasses.replace(kind, deviation=deviation[name], noise=noise[name])
                if all(kind.is_rounding for kind in evidence.values()):
                    break
    verdict = judge(list(evidence.values()))
    if verdict == "wrong":
        name, worst = next((name, kind) for name, kind in evidence.items() if kind.is_wrong)
        remedy = "Merge on the kind of device, and with the library versions, that trained the run."
        if merger.written_dtype != torch.float32:
            remedy += " If that is so, try --dtype fp32."
        raise RunError(
            f"the merged model's {name} are {worst.deviation:.1e} from the trained model's, where training moved them "
            f"{worst.change:.1e} and rounding explains {worst.explained:.1e}, so nothing was written.\n{remedy}"
        )
    return Verification(verdict, deviation, change)


@dataclass(frozen=True)
class Evidence:
    """Relative distances between the models' outputs of one kind, either logits or embeddings."""

    # The merged model's distance from the trained model.
    deviation: float
    # The untrained model's distance from the trained model.
    change: float
    # The deviation that rounding to the coarsest dtype involved can cause, as measured on the merged model.
    noise: float
    # The norm of the weights' rounding error divided by the norm of their change in training.
    rounded_share: float

    @property
    def explained(self) -> float:
        """The largest deviation that rounding accounts for, including updates lost below a weight's last bit."""
        lost = min(min(1.0, self.rounded_share) * self.change, self.noise)
        return max(self.noise, _FP32_NOISE) + lost

    @property
    def is_negligible(self) -> bool:
        """Whether the deviation is small enough to accept without measuring the noise."""
        return self.deviation <= min(FP32_TOLERANCE, max(_NEGLIGIBLE_SHARE * self.change, _FP32_NOISE))

    @property
    def is_rounding(self) -> bool:
        """Whether rounding accounts for the deviation."""
        return self.is_negligible or self.deviation <= self.explained

    @property
    def is_wrong(self) -> bool:
        """Whether rounding does not account for the deviation, and it is large enough to reject the merge."""
        threshold = min(_LARGE_SHARE * self.change, _MOST_UNEXPLAINED * (self.explained + _FP32_NOISE))
        return not self.is_rounding and self.deviation > threshold

    @property
    def shows_training(self) -> bool:
        """Whether the merge is clearly closer to the trained model than the untrained one is, or nothing changed."""
        return self.deviation <= _LARGE_SHARE * self.change or not self.change


def judge(evidence: list[Evidence]) -> Literal["verified", "cannot tell", "wrong"]:
    """Return the verdict on a merge, given the evidence from each kind of output.

    Logits and embeddings come from the same weights, so it is enough that one of them shows the effect of training.
    """
    if any(kind.is_wrong for kind in evidence):
        return "wrong"
    is_clear = all(kind.is_rounding for kind in evidence) and any(kind.shows_training for kind in evidence)
    return "verified" if is_clear else "cannot tell"


@dataclass(frozen=True)
class StockModel:
    """A model loaded by unmodified transformers, with its decoder blocks offloaded to disk."""

    lm: PreTrainedModel
    # The blocks' parameters by name, each read from disk on access.
    offloaded: Mapping[str, torch.Tensor]
    # The model's tensors that transformers did not find in the folder.
    missing: set[str]


def _reject(finding: str) -> NoReturn:
    """Raise a `RunError` for a failed check that can only be caused by a bug in adaptgrit."""
    raise RunError(f"{finding}, so nothing was written.\nThis is a fault in adaptgrit: please report it.")


def _check_layout(folder: Path, base: StoredWeights, unties: bool) -> None:
    """Raise `RunError` unless the merged weights have the base checkpoint's keys and shapes.

    The embedding and LM head may differ: they can be untied, and can gain rows for added tokens.
    """
    expected, found = _expected_shapes(base, unties), _written_shapes(folder)
    for key in sorted(expected.keys() | found.keys()):
        if key not in found:
            _reject(f"the merged weights lack the base's {key}")
        if key not in expected:
            _reject(f"the merged weights hold {key}, which the base does not")
        if found[key] != expected[key]:
            _reject(f"the merged {key} has the shape {found[key]}, where the base's has {expected[key]}")


def _expected_shapes(base: StoredWeights, unties: bool) -> dict[str, tuple[int, ...]]:
    """Return the shape that each merged tensor should have, by key. Quantised weights get their dequantised shape."""
    shapes: dict[str, tuple[int, ...]] = {}
    for key in (key for key in base.files.keys if key not in base.statistic_keys):
        shape = base.dense_shape(key)
        if base.added_ids and base.has_row_per_token(key):
            shape = (max(shape[0], base.added_ids[-1] + 1), *shape[1:])
        shapes[key.removeprefix(base.key_mapping.wrapper_prefix)] = shape
    if unties:
        for name in base.vocabulary.keys() - base.key_of.keys():
            shapes[name] = base.vocabulary[name].shape
    return shapes


def _written_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shapes in the folder's safetensors shards, by key, after checking that the index matches them."""
    shapes: dict[str, tuple[int, ...]] = {}
    files: dict[str, str] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                shapes[key], files[key] = tuple(file.get_slice(key).get_shape()), path.name
    index = folder / "model.safetensors.index.json"
    listed = dict.fromkeys(files, "model.safetensors")
    if index.exists():
        listed = json.loads(index.read_bytes())["weight_map"]
    if listed != files:
        _reject("the index of the merged weights does not match its shards")
    return shapes


def _read_embedding_files(folder: Path, manifest: Manifest) -> dict[str, Any]:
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
        _reject("the sentence-transformers files cannot be read back")
    for name, value in trained.items():
        if exported[name] != value:
            _reject(f"the sentence-transformers files give {name} as {exported[name]!r}, where the run had {value!r}")
    return exported


def load_stock_model(base: BaseModel, scratch: Path) -> StockModel:
    """Load `base` with its blocks offloaded to disk, and return it ready to run in fp32.

    `scratch` is the offload folder, where transformers writes the weights that it reshapes on loading.
    """
    skeleton = base.build_skeleton(torch.float32)
    stack = next(iter(find_blocks(skeleton))).rpartition(".")[0]
    # Seeded, because transformers initialises a missing LM head randomly.
    with seeded(CPU), silencing_transformers():
        lm, info = base.auto_class.from_pretrained(
            base.files.folder,
            dtype="auto",
            device_map=_device_map(skeleton, stack),
            offload_folder=scratch,
            output_loading_info=True,
            trust_remote_code=base.trust_remote_code,
            **attention_options(base.config),
        )
    hooks = (getattr(module, "_hf_hook", None) for module in lm.modules())
    offloaded = next(hook.weights_map.dataset for hook in hooks if hook and getattr(hook, "offload", False))
    # Remove accelerate's hooks, which would compute in the stored dtype. `offload` is cleared first, since removing an
    # offloading hook would load all its weights.
    for module in lm.modules():
        if hook := getattr(module, "_hf_hook", None):
            hook.offload = False
            remove_hook_from_module(module)
    _compute_in_fp32(lm, offloaded)
    missing = {key for key in info["missing_keys"] if not key.startswith(dropped_prefixes(skeleton))}
    return StockModel(lm, offloaded, missing)


def _device_map(skeleton: nn.Module, stack: str) -> dict[str, str]:
    """Return a `device_map` that puts the blocks, whose list is `stack`, and any vision and audio encoders on disk.

    Entries must not overlap, so the siblings at each level of the path to the blocks are listed one by one.
    """
    device_map: dict[str, str] = {}
    path = stack.split(".")
    for depth in range(len(path)):
        parent = skeleton.get_submodule(".".join(path[:depth]))
        members = (*parent.named_children(), *parent.named_parameters("", False), *parent.named_buffers("", False))
        device_map |= {".".join([*path[:depth], name]): "cpu" for name, _ in members if name != path[depth]}
    encoders = device_map.keys() & {prefix.removesuffix(".") for prefix in dropped_prefixes(skeleton)}
    return device_map | dict.fromkeys([stack, *encoders], "disk")


def _compute_in_fp32(lm: PreTrainedModel, offloaded: Mapping[str, torch.Tensor]) -> None:
    """Make `lm` compute in fp32, with hooks that load each block before its forward pass and free it afterwards.

    Embedding tables and the LM head stay in their stored dtype.
    """

    def read_block(prefix: str, block: nn.Module, _: Any) -> None:
        absent = [name for name, tensor in block.state_dict().items() if tensor.is_meta]
        stored = {name: offloaded[f"{prefix}.{name}"] for name in absent}
        stored = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in stored.items()}
        block.load_state_dict(stored, strict=False, assign=True)

    def drop_block(block: nn.Module, *_: Any) -> None:
        empty = {name: parameter.to("meta") for name, parameter in block.named_parameters()}
        block.load_state_dict(empty, strict=False, assign=True)

    tables = [module for module in find_decoder(lm).modules() if isinstance(module, nn.Embedding)]
    large = {lm.get_output_embeddings().weight, *(table.weight for table in tables)}
    for tensor in (*lm.parameters(), *lm.buffers()):
        if tensor.is_floating_point() and not (tensor.is_meta or tensor in large):
            tensor.data = tensor.data.float()
    for prefix, block in find_blocks(lm).items():
        block.register_forward_pre_hook(partial(read_block, prefix))
        block.register_forward_hook(drop_block)
    for table in tables:
        table.register_forward_hook(lambda _, __, states: states.float())


def _same_tokens(found: list[Tokens], expected: list[Tokens]) -> bool:
    return [tokens.key for tokens in found] == [tokens.key for tokens in expected]


def _encode_as_exported(merged: BaseModel, exported: dict[str, Any]) -> list[Tokens]:
    """Return the prompted reference texts, encoded with the folder's prompts, length limits and tokenizer arguments.

    No EOS or sink token is added here, so the exported tokenizer has to add any that training used.
    """
    folder = merged.files.folder
    arguments = json.loads((folder / "sentence_bert_config.json").read_bytes()).get("tokenizer_args", {})
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=merged.trust_remote_code, **arguments)
    return encode_prompted_reference_texts(
        Encoder(tokenizer, "", pools_eos=False, pools_instruction=exported["pool_instruction"]),
        {"query": exported["query_prompt"], "document": exported["passage_prompt"]},
        {"query": exported["query_max_len"], "document": exported["passage_max_len"]},
    )


def _check_weights(stock: StockModel, merger: WeightMerger) -> None:
    """Reject the merge unless every tensor loads, and each projection equals its base weight plus its adapter.

    Comparing the model's outputs alone could miss a wrongly merged adapter.
    """
    head = merger.weights.head_weight.removesuffix("weight")
    if missing := sorted(name for name in stock.missing if merger.weights.has_head or not name.startswith(head)):
        _reject(f"transformers does not find {missing[0]} in the merged weights")
    for name, samples in merger.samples.items():
        matrices = merger.weights.projections[name].matrices(stock.offloaded[name], CPU)
        if not all(map(RowSample.matches, samples, matrices)):
            _reject(f"the merged {name} differs from the trained model's base plus adapter")
