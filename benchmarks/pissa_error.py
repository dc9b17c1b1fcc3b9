"""How much of plain NF4's quantisation error does PiSSA save, with our fast SVD and with an exact one?"""

import argparse
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from adaptgrit.model.adapters.lora import AdapterSpec, FrozenFormat, LoraWeights, add_product
from adaptgrit.model.adapters.pissa import PissaSplitter
from adaptgrit.model.base.architecture import find_projections

FREEZER = FrozenFormat(bits=4, dtype=torch.float32)
RANK = 16


def split_exactly(weight: torch.Tensor, num_rounds: int) -> LoraWeights:
    target = weight
    for _ in range(num_rounds):
        left, values, right = torch.linalg.svd(target, full_matrices=False)
        factors = LoraWeights(right[:RANK], left[:, :RANK] * values[:RANK])
        target = weight - FREEZER.make_dense_residual(weight, factors)
    return factors


def split_fast(weight: torch.Tensor, num_rounds: int) -> LoraWeights:
    return PissaSplitter(FREEZER, num_rounds, seed=42).split(
        "weight", [weight], AdapterSpec("linear", weight.shape, RANK, 1.0), bits=4
    )


def measure(weights: list[torch.Tensor], split: Callable[[torch.Tensor, int], LoraWeights], num_rounds: int) -> str:
    start = time.perf_counter()
    splits = [split(weight, num_rounds) for weight in weights]
    seconds = time.perf_counter() - start
    plain = [weight - FREEZER.make_dense_residual(weight, None) for weight in weights]
    ours = [w - add_product(FREEZER.make_dense_residual(w, f), f, 1.0) for w, f in zip(weights, splits, strict=True)]
    saved = [
        1 - sum((a.norm(norm) / b.norm(norm)).item() for a, b in zip(ours, plain, strict=True)) / len(weights)
        for norm in ("nuc", "fro")
    ]
    return f"{saved[0]:.1%} | {saved[1]:.1%} | {seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, nargs="+", default=[5, 15, 25])
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    names = [p.name for p in find_projections(model) if any(f".{layer}." in p.name for layer in arguments.layers)]
    weights = [model.get_submodule(name).weight.detach() for name in names]
    print("| SVD | Rounds | Saved, nuclear norm | Saved, Frobenius norm | Seconds |\n|---|---|---|---|---|")
    for num_rounds in (1, 5):
        for name, split in (("fast", split_fast), ("exact", split_exactly)):
            print(f"| {name} | {num_rounds} | {measure(weights, split, num_rounds)} |")


if __name__ == "__main__":
    main()
