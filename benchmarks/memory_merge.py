"""Does merging stream? The peak resident memory of merging and verifying a random model in bf16."""

import argparse
import tempfile
import time
from pathlib import Path

import torch

import adaptgrit
from adaptgrit.config.files import resolve_train_config
from adaptgrit.export.verification import load_stock_model
from adaptgrit.model.adapters.lora import LoraWeights, spec_for
from adaptgrit.model.base.architecture import find_projections
from adaptgrit.model.base.pretrained import BaseRecord, open_base
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.defaults import adapt_to_base
from adaptgrit.model.grit import GritModel
from adaptgrit.model.reference_outputs import encode_reference_texts, record_trained, record_untrained
from adaptgrit.runs.checkpoint import Checkpoint, TrainState
from adaptgrit.runs.manifest import Manifest
from adaptgrit.system.devices import CPU, peak_memory_bytes
from benchmarks.harness import isolated, judge
from benchmarks.synthetic import SHAPES, random_model

MOST_BYTES = 5e9


@torch.no_grad()
def write_run(base_folder: Path, run: Path) -> None:
    """A run with random adapters. A CPU trains a 7B too slowly, so the outputs come from the stock model and hooks."""
    base = open_base(str(base_folder))
    flags = {"model": base_folder, "output_dir": run, "mode": "unified", "dtype": "fp32"}
    config, lm = adapt_to_base(resolve_train_config(None, flags), base), load_stock_model(base, run / "scratch").lm
    model, texts, targets = (
        GritModel(lm, "mean", False, torch.float32),
        encode_reference_texts(base.tokenizer),
        find_projections(lm),
    )
    untrained, factors = record_untrained(model, texts, [], logits=True, embeddings=True), {}
    for target in targets:
        pair = LoraWeights(0.02 * torch.randn(16, target.in_features), 0.02 * torch.randn(target.out_features, 16))
        factors[target.name] = pair
        lm.get_submodule(target.name).register_forward_hook(lambda _, x, y, pair=pair: y + x[0] @ pair.a.T @ pair.b.T)
    reference_outputs = record_trained(model, untrained)

    weights = StoredWeights(base, lm)
    for key in weights.files.keys:
        weights.read(key)
    prompts, eos = {"query": "", "document": ""}, base.tokenizer.eos_token
    manifest = Manifest(
        settings=config,
        base_fingerprint=weights.fingerprint,
        base_record=BaseRecord("", (), {}),
        has_head=True,
        adapters={each.name: spec_for(each.name, each.kind, each.shape, config.adapter) for each in targets},
        peft_targets=[*factors],
        transposed=False,
        data_fingerprints=[],
        prompts=prompts,
        chat_template=None,
        eos_token=eos,
        stop_tokens=[],
    )
    Checkpoint(manifest, TrainState(1, {}, 1.0, 1), factors, {}, reference_outputs).write(run, optimizer={})


def merge_and_measure(run: Path, output_dir: Path) -> tuple[adaptgrit.MergeResult, int, float]:
    start = time.perf_counter()
    return adaptgrit.merge(run, output_dir), peak_memory_bytes(CPU), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="tinyllama-1.1b")
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="where random models are kept")
    arguments = parser.parse_args()
    base = isolated(random_model, arguments.model, arguments.models)
    with tempfile.TemporaryDirectory(dir=arguments.models) as name:
        isolated(write_run, base, Path(name))
        result, peak, seconds = isolated(merge_and_measure, Path(name) / "checkpoint-1", Path(name) / "merged")
    print(f"{arguments.model}: {seconds:.0f} s, deviation {result.deviation}, untrained {result.training_change}")
    judge({f"The peak is {peak / 1e9:.2f} GB (under 5)": peak < MOST_BYTES, "It is verified": result.verified})


if __name__ == "__main__":
    main()
