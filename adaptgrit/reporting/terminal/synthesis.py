"""Formats the result of `adaptgrit synthesize` as plain text for standard output."""

import shlex
import textwrap
from pathlib import Path
from typing import Any

from adaptgrit.reporting.findings import FEWEST_QUERIES


def format_synthesis(result: dict[str, Any]) -> str:
    """Return the counts of kept and dropped questions with samples, the files, and the commands that come next."""
    num_kept = result["num_rows"] + result["num_held_out_rows"]
    lines = [f"Replies for {result['num_replies']:,} of {result['num_passages']:,} passages.", ""]
    groups = [("kept", num_kept, result["samples"])]
    groups += [(f"dropped: {each['reason']}", each["count"], each["samples"]) for each in result["filters"]]
    for name, count, samples in groups:
        lines += [f"{count:>7,}  {name}", *(f"{'':11}{_format_sample(sample)}" for sample in samples)]
    lines += ["", f"Model-written rows: {result['num_rows']:,} in {result['output']}"]
    mined = str(Path(result["output"]).with_suffix(".mined.jsonl"))
    mining = ["adaptgrit", "mine", "bm25", "--train_data", result["output"], "--output", mined]
    mining += ["--num_negatives", "3", "--margin", "0"]
    follow_up = ["adaptgrit", "train", "--model", "MODEL", "--train_data", mined]
    if result["held_out"]:
        count = result["num_held_out_documents"]
        lines.append(
            f"Held out: {result['num_held_out_rows']:,} in {result['held_out']}, "
            f"from {count:,} other document{'s' * (count > 1)}"
        )
        if result["num_held_out_rows"] < FEWEST_QUERIES:
            lines.append(
                f"It takes about {FEWEST_QUERIES} held-out rows to tell whether training helps. "
                "Run again with --overwrite and a higher --max_passages or --eval_fraction, which reuses the replies."
            )
        follow_up += ["--eval_data", result["held_out"]]
    if result["num_failed"]:
        lines.append(f"Passages without a reply: {result['num_failed']:,}. Run again with --overwrite to ask for them.")
    follow_up += ["--output_dir", "run"]
    lines += [f"Next: {shlex.join(mining)}", f"Then: {shlex.join(follow_up)}"]
    if result["held_out"]:
        lines.append(f"Then: adaptgrit eval MODEL run --eval_data {shlex.quote(result['held_out'])} --corpus DOCUMENTS")
    return "\n".join(lines)


def _format_sample(sample: dict[str, str]) -> str:
    if "reply" in sample:
        return textwrap.shorten(sample["reply"], 105, placeholder=" …")
    question = textwrap.shorten(sample["question"], 150, placeholder=" …")
    return f"{question} → {textwrap.shorten(sample['answer'], 60, placeholder=' …')}"
