"""Tokens a second on a CPU: adaptgrit beside TRL + PEFT and sentence-transformers + PEFT, each in its own process.

DATA holds self_instruct/chat.jsonl and pubmedqa/train.jsonl in the standard layouts.
"""

import argparse
import dataclasses
from pathlib import Path

from adaptgrit.sizes import GIB
from benchmarks.harness import isolated, judge, print_header, print_row, read_rows
from benchmarks.speed.comparison import (
    OURS,
    OURS_HELD,
    USUAL,
    Figures,
    best_peer,
    compare,
    loss_gap,
    one_after_another,
)
from benchmarks.speed.ours import size_of, time_adaptgrit
from benchmarks.speed.work import Work

_LEAN = {"gradient_checkpointing": False, "per_device_train_batch_size": 1}
_USUAL = {"SFT": {}, "contrastive": {"gradient_checkpointing": True}}
# The fastest found comes first.
_TUNED = {
    "SFT": {
        "packed": _LEAN | {"packing": True},
        "a row at a time": _LEAN,
        "packed to 1,024": _LEAN | {"packing": True, "max_length": 1024},
    },
    "contrastive": {
        "cached, 512 tokens": {"mini_batch_num_tokens": 512},
        "cached, 1,024 tokens": {"mini_batch_num_tokens": 1024},
        "cached, 256 tokens": {"mini_batch_num_tokens": 256},
    },
}


def show(title: str, entry: Figures) -> Figures:
    row = entry.as_json()
    spread = " ({:.0f} to {:.0f})".format(*row["spread"]) if len(row["seconds"]) > 1 else ""
    share = f"{row['share_of_matmul_rate']:.0%} of {row['matmul_rate'] / 1e9:.0f}"
    speed, peak = f"{row['tokens_per_second']:.0f}{spread}", f"{row['peak_bytes'] / GIB:.2f}"
    print_row([title, entry.side, speed, peak, share, f"{row['loss']:.5f}"])
    return entry


def targets_of(title: str, figures: list[Figures], bits: int) -> dict[str, bool]:
    sides, peer = {entry.side: entry for entry in figures}, best_peer(figures)
    ours = sides[OURS]
    ratios = {"the tuned baseline": (peer.seconds / ours.seconds, 1.7)}
    if USUAL in sides:
        ratios["the usual baseline"] = (sides[USUAL].seconds / ours.seconds, 4)
    if "unified" not in title:
        ratios["the tuned baseline in its memory"] = (peer.seconds / sides.get(OURS_HELD, ours).seconds, 1.25)
    if bits == 16:
        ratios["the matmul rate"] = (ours.as_json()["share_of_matmul_rate"], 0.75)
    targets = {f"{title}: {ratio:.2f} of {name} ({least})": ratio >= least for name, (ratio, least) in ratios.items()}
    return targets | {f"{title}: losses differ by {loss_gap(figures):.0e}": loss_gap(figures) < 1e-3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--bits", type=int, nargs="+", default=[16, 4])
    parser.add_argument("--work", nargs="+", choices=[*_TUNED, "unified"], default=[*_TUNED, "unified"])
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--search", action="store_true", help="try every tuned setting")
    parser.add_argument("--usual", action="store_true", help="also time the peers' usual settings")
    arguments = parser.parse_args()
    if "unified" in arguments.work and len(set(arguments.work)) < 3:
        parser.error("unified is compared with the sum of the other two, so it needs both")
    rows = {
        "SFT": {"chats": read_rows(arguments.data / "self_instruct" / "chat.jsonl", arguments.rows)},
        "contrastive": {"pairs": read_rows(arguments.data / "pubmedqa" / "train.jsonl", arguments.rows)},
    }

    print_header("Work", "Side", "Tokens a second", "Peak GiB", "Share of GFLOP/s", "First loss")
    targets: dict[str, bool] = {}
    for bits in arguments.bits:
        blank, found = Work("HuggingFaceTB/SmolLM2-135M", bits, 512, arguments.steps), {}
        for kind in (kind for kind in _TUNED if kind in arguments.work):
            tuned = _TUNED[kind] if arguments.search else dict([next(iter(_TUNED[kind].items()))])
            sides = compare(
                dataclasses.replace(blank, **rows[kind]),
                _USUAL[kind] if arguments.usual else None,
                tuned,
                per_core=True,
            )
            found[kind] = [show(f"{kind}, {bits} bits", entry) for entry in sides]
        if "unified" in arguments.work:
            work = dataclasses.replace(blank, **rows["SFT"], **rows["contrastive"])
            size, both = size_of(work), list(found.values())
            sides = [one_after_another(USUAL, [figures[0] for figures in both], size)] * arguments.usual
            sides += [one_after_another("baseline, tuned", list(map(best_peer, both)), size)]
            sides += [Figures(OURS, size, isolated(time_adaptgrit, work))]
            found["unified"] = [show(f"unified, {bits} bits", entry) for entry in sides]
        for kind, figures in found.items():
            targets |= targets_of(f"{kind}, {bits} bits", figures, bits)
    judge(targets)


if __name__ == "__main__":
    main()
