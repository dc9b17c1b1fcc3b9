"""Formats the results of `train`, `merge`, `ask` and `env` as plain text for standard output."""

import shlex
import textwrap
from typing import Any

from adaptgrit.reporting.terminal.scores import format_by_source
from adaptgrit.reporting.terminal.text import printable
from adaptgrit.results import MergeResult, TrainResult
from adaptgrit.sizes import format_size

_VERDICTS = {
    "verified": "Verified: its outputs on the probe texts are the trained model's, within rounding.",
    "cannot tell": (
        "Cannot tell whether this is the trained model: no fault was found, but its distance from that is too large\n"
        "beside what training changed. Rounding hides a small change, so train longer, or train and merge in fp32."
    ),
    "another model": "Not the trained model, by design: training saw the quantised base, and this has the original.",
}


def format_training(result: TrainResult) -> str:
    lines = [f"Trained to step {result.num_steps:,}: {result.output_dir}"]
    if compared := [name for name in result.after if name in result.before]:
        lines += ["", f"{'held out':<12}{'before':>8}{'after':>8}"]
        lines += [f"{name:<12}{result.before[name]:>8.3f}{result.after[name]:>8.3f}" for name in compared]
    if retrieval := result.findings.get("retrieval"):
        lines += ["", *_format_retrieval(retrieval, result.num_steps)]
    if by_source := result.findings.get("by_source"):
        lines += ["", format_by_source({name: {"": scores} for name, scores in by_source.items()})]
    if notes := result.findings.get("notes"):
        lines += ["", *notes]
    best, newest = result.best_checkpoint, result.output_dir / f"checkpoint-{result.num_steps}"
    source = result.output_dir if best in (None, newest) else best
    lines.append("")
    if source == best:
        lines.append(f"An earlier step scored best: {best}")
    lines.append(f"Report: {result.output_dir / 'report.html'}")
    follow_up = f"Next: adaptgrit merge {shlex.quote(str(source))} --output_dir merged"
    return "\n".join([*lines, f"\n{format_merge(result.merged)}" if result.merged else follow_up])


def training_as_json(result: TrainResult) -> dict[str, Any]:
    """Return what `train --json` prints."""
    merged = result.merged and {"output_dir": str(result.merged.output_dir), "verdict": result.merged.verdict}
    return {
        "output_dir": str(result.output_dir),
        "num_steps": result.num_steps,
        "before": result.before,
        "after": result.after,
        "best_checkpoint": result.best_checkpoint and str(result.best_checkpoint),
        "findings": result.findings,
        "merged": merged,
    }


def _format_retrieval(found: dict[str, Any], step: int) -> list[str]:
    """Return the lines that set nDCG@10 beside BM25's, and name the queries that lost most."""
    lines = [
        f"{found['num_queries']:,} queries, {found['num_passages']:,} passages, at step {step:,}",
        f"{'':<8}{'ndcg@10 [95% interval]':<25}the trained model's lead",
    ]
    for name, score in found["ndcg@10"].items():
        line = "{:<8}{:.3f} [{:.3f}, {:.3f}]".format(
            "BM25" if name == "bm25" else name, score["value"], *score["interval"]
        )
        if gain := found["gain_over"].get(name):
            line += "     {:+.3f} [{:+.3f}, {:+.3f}]".format(gain["value"], *gain["interval"])
        lines.append(line)
    if "worst" in found:
        lines += ["", f"Queries that got better: {found['num_better']:,}. Worse: {found['num_worse']:,}."]
        for each in found["worst"][:3]:
            query = " ".join(printable(each["query"]).split())
            lines.append(f"  {each['before']:.2f} to {each['after']:.2f}  {query[:80]}{'…' * (len(query) > 80)}")
    return lines


def format_merge(result: MergeResult) -> str:
    lines = [
        f"Merged: {result.output_dir}",
        _VERDICTS[result.verdict],
        "",
        f"{'distance from trained':<22}{'merged':>9}{'untrained':>11}",
    ]
    lines += [
        f"{name:<22}{value:>9.1e}{result.training_change[name]:>11.1e}" for name, value in result.deviation.items()
    ]
    if gguf := result.gguf:
        lines += ["", f"{gguf.path} ({format_size(gguf.num_bytes)}), in llama-server against the merged model:"]
        lines += [f"  {f'cosine, {kind}':<28}{value:.4f}" for kind, value in gguf.cosines.items()]
        lines += [f"  {f'chat, {name}':<28}{value:.4f}" for name, value in gguf.chat.items()]
    return "\n".join([*lines, "", result.serving])


def format_answer(result: dict[str, Any]) -> str:
    lines = [
        result["answer"].expandtabs(4),
        "",
        "Sources:" if result["sources"] else "No passage has a word of the question.",
    ]
    for number, source in enumerate(result["sources"], 1):
        text = " ".join(source["text"].split())
        excerpt = textwrap.wrap(
            text, 96, initial_indent="    ", subsequent_indent="    ", max_lines=2, placeholder=" …"
        )
        remarks = ", cited" * source["cited"] + ", cut to fit the context" * ("truncated" in source)
        lines += [f"[{number}] {' '.join(source['id'].split())} (cosine {source['score']:.3f}{remarks})", *excerpt]
    return "\n".join(lines)


def format_environment(facts: dict[str, str]) -> str:
    width = max(map(len, facts))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in facts.items())
