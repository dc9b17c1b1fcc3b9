"""Reloads a merged folder as its users will, and compares it with the trained model and with the untrained one."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from adaptgrit.atomic import scratch_folder
from adaptgrit.backends.devices import CPU, DTYPES
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import RunError
from adaptgrit.export.file_checks import check_layout, read_embedding_files, reject
from adaptgrit.export.stock_model import StockModel, load_stock_model
from adaptgrit.export.verdict import Evidence, judge
from adaptgrit.export.weights import RowSample, WeightMerger
from adaptgrit.model.agreement import coarsest
from adaptgrit.model.grit import GritModel
from adaptgrit.model.outputs import (
    ProbeRecord,
    compare_outputs,
    encode_probes,
    encode_prompted_probes,
    measure_rounding,
    recompute_outputs,
)
from adaptgrit.pretrained.base import BaseModel, open_base
from adaptgrit.results import Verdict
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.rebuilding import check_adapters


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

    With `embeds`, embeddings are computed with the settings in the folder's sentence-transformers files.
    """
    manifest, probes = checkpoint.manifest, checkpoint.probes
    check_adapters(checkpoint)
    check_layout(folder, merger.weights, merger.unties)
    merged = open_base(str(folder), trust_remote_code=trust_remote_code).as_loaded_by(manifest.base_record)
    texts = encode_probes(merged.tokenizer, manifest.settings.adapter.add_tokens, manifest.sink_token)
    if not _same_tokens(texts, probes.texts):
        raise RunError(
            "the base's tokenizer does not give the tokens that it gave in training, so nothing was written.\n"
            "Point --model at the base with its original tokenizer."
        )
    pooling, is_causal = manifest.settings.objective.pooling_method, manifest.settings.objective.embeds_causally
    if embeds:
        exported = read_embedding_files(folder, manifest)
        pooling, is_causal = exported["pooling_method"], exported["attn"] == "cccc"
        if probes.prompted and not _same_tokens(_encode_as_exported(merged, exported), probes.prompted):
            reject("the exported prompts and tokenizer do not give the tokens that were trained on")

    with scratch_folder(target) as scratch:
        stock = load_stock_model(merged, scratch)
        _check_weights(stock, merger)
        model = GritModel(stock.lm, pooling, is_causal, torch.float32)
        if merger.replaces_quantised_base:
            # Its distance is shown as it is, with the routing of its own.
            probes = dataclasses.replace(probes, routing={})
        found = recompute_outputs(model, probes)
        deviation, change = compare_outputs(found, probes.trained), compare_outputs(probes.untrained, probes.trained)
        if merger.replaces_quantised_base:
            return Verification("another model", deviation, change)
        evidence = _gather_evidence(model, probes, found, merger, DTYPES[manifest.settings.base.dtype])
    if (verdict := judge(list(evidence.values()))) == "wrong":
        name, worst = next((name, kind) for name, kind in evidence.items() if kind.is_wrong)
        remedy = "Merge on the kind of device, and with the library versions, that trained the run."
        raise RunError(
            f"the merged model's {name} are {worst.deviation:.1e} from the trained model's, where training moved them "
            f"{worst.change:.1e} and rounding explains {worst.explained:.1e}, so nothing was written.\n{remedy}"
            + (" If that is so, try --dtype fp32." if merger.written_dtype != torch.float32 else "")
        )
    return Verification(verdict, {name: kind.deviation for name, kind in evidence.items()}, change)


def _same_tokens(found: list[Tokens], expected: list[Tokens]) -> bool:
    return [tokens.key for tokens in found] == [tokens.key for tokens in expected]


def _encode_as_exported(merged: BaseModel, exported: dict[str, Any]) -> list[Tokens]:
    """Return the prompted probes, encoded with the folder's prompts, length limits and tokenizer arguments.

    No EOS or sink token is added here, so the exported tokenizer has to add any that training used.
    """
    folder = merged.files.folder
    arguments = json.loads((folder / "sentence_bert_config.json").read_bytes()).get("tokenizer_args", {})
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=merged.trust_remote_code, **arguments)
    return encode_prompted_probes(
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
        reject(f"transformers does not find {missing[0]} in the merged weights")
    for name, samples in merger.samples.items():
        matrices = merger.weights.projections[name].matrices(stock.offloaded[name], CPU)
        if not all(map(RowSample.matches, samples, matrices)):
            reject(f"the merged {name} differs from the trained model's base plus adapter")


def _gather_evidence(
    model: GritModel,
    probes: ProbeRecord,
    found: dict[str, torch.Tensor],
    merger: WeightMerger,
    train_dtype: torch.dtype,
) -> dict[str, Evidence]:
    """Return the `Evidence` for each kind of output.

    Measuring the rounding noise takes further forward passes, so it is skipped in fp32 or if every deviation is
    negligible.
    """
    dtype = coarsest(train_dtype, *merger.rounded_to)
    deviation, change = compare_outputs(found, probes.trained), compare_outputs(probes.untrained, probes.trained)
    evidence = {name: Evidence(deviation[name], change[name], 0.0, merger.rounding.share) for name in deviation}
    if dtype == torch.float32 or all(kind.is_negligible for kind in evidence.values()):
        return evidence
    for deviation, noise in measure_rounding(model, probes, found, dtype):
        evidence = {
            name: Evidence(deviation[name], change[name], noise[name], merger.rounding.share) for name in deviation
        }
        if all(kind.is_rounding for kind in evidence.values()):
            break
    return evidence
