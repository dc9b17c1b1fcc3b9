"""Formats the result of each command that runs a model, as plain text for standard output."""

import shlex
import textwrap
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from adaptgrit.config.files import CONFIG_FILE
from adaptgrit.config.scoring import FUNCTION_METRIC
from adaptgrit.reporting.display import printable
from adaptgrit.utils.results import FEWEST_QUERIES, MergeResult, TrainResult, judge_calibration, judge_size
from adaptgrit.utils.sizes import format_size

# The metrics in each of `eval`'s tables.
_TABLES = (
    ("ndcg@10", "recall@10", "mrr@10"),
    ("loss_gen", "perplexity", "exact_match", "accuracy", "macro_f1", "score"),
    ("answer_em", "answer_f1", "right_citation"),
    ("wrong_abstention", "right_abstention"),
)
_LOWER_IS_BETTER = ("loss_gen", "wrong_abstention")
_MAIN_METRICS = ("ndcg@10", "loss_gen", "exact_match", "accuracy", "answer_f1", "score")

TRAINING_VERDICTS = {
    "better": "training has improved the model on the held-out rows.",
    "worse": "training has made the model worse on the held-out rows.",
    "chat suffered": "the model chats worse than its base does.",
    "cannot tell": "the held-out rows cannot tell this model from the untrained one.",
    "lower loss": "the held-out loss has fallen. That does not say how many replies are right, which --match does.",
    "not measured": "there are no held-out scores from before and after. --eval_fraction or --eval_data gives them.",
}
_VERDICTS = {
    "verified": "Verified: its outputs on the reference texts are the trained model's, within rounding.",
    "cannot tell": (
        "Cannot tell whether this is the trained model: no fault was found, but its distance from that is too large\n"
        "beside what training changed. Rounding hides a small change, so train longer, or train and merge in fp32."
    ),
    "another model": (
        "The learned change was added to the original weights, as you asked. Training saw the quantised ones, so the\n"
        "distances above are mostly the quantisation error. Compare this model with the run in `adaptgrit eval`."
    ),
}


def format_training(result: TrainResult) -> str:
    """Return any trials, the held-out scores before and after, what they mean, a verdict, and what to do next."""
    findings, best = result.findings, result.best_checkpoint
    has_earlier_best = best not in (None, result.output_dir / f"checkpoint-{result.num_steps}")
    blocks = [_format_tuning(findings["tuning"])] if "tuning" in findings else []
    blocks.append(f"Trained to step {result.num_steps:,}: {result.output_dir}")
    if compared := [name for name in result.after if name in result.before]:
        stages = {"before": result.before, "after": result.after} | ({"best": result.best} if has_earlier_best else {})
        lines = [f"{'held out':<12}" + "".join(f"{stage:>8}" for stage in stages)]
        lines += [f"{name:<12}" + "".join(f"{each[name]:>8.3f}" for each in stages.values()) for name in compared]
        blocks.append("\n".join(lines))
    judges_best = findings.get("step", result.num_steps) != result.num_steps
    if judges_best:
        blocks.append(f"The run's folder stands for its best step, {findings['step']:,}, and so does all that follows.")
    if task := findings.get("task"):
        stages = {stage: task[stage] for stage in ("before", "after") if stage in task}
        changes = {"before": task["change"]} if "change" in task else {}
        blocks.append(_format_estimates(f"{task['num_rows']:,} replies", task["metric"], stages, changes))
    if retrieval := findings.get("retrieval"):
        blocks.append("\n".join(_format_retrieval(retrieval)))
    if by_source := findings.get("by_source"):
        blocks.append(_format_by_source({name: {"": scores} for name, scores in by_source.items()}))
    if notes := findings.get("notes"):
        blocks.append("\n".join(notes))
    title = "Verdict on the last step" if has_earlier_best and not judges_best else "Verdict"
    lines = [f"{title}: {TRAINING_VERDICTS[findings['verdict']]}"] if "verdict" in findings else []
    if has_earlier_best:
        lines.append(f"An earlier step scored best: {best}")
    lines.append(f"Report: {result.output_dir / 'report.html'}")
    lines += _next_steps(result, best if best and has_earlier_best else result.output_dir)
    blocks.append("\n".join(lines))
    return "\n\n".join([*blocks, format_merge(result.merged)] if result.merged else blocks)


def _next_steps(result: TrainResult, source: Path) -> list[str]:
    """Return the commands that suit the verdict. `source` is the run, or an earlier checkpoint that was best."""
    verdict, run = result.findings.get("verdict"), result.output_dir
    again = f"--config {shlex.quote(str(run / CONFIG_FILE))} --output_dir NEW_FOLDER"
    if result.findings.get("task", {}).get("metric") == FUNCTION_METRIC:
        again += " --match FILE.py:FUNCTION"
    advice = {
        "worse": f"adaptgrit tune {again}",
        "cannot tell": f"adaptgrit tune {again}",
        "chat suffered": f"adaptgrit train {again}, with the flag that is named above",
    }
    if weight := result.findings.get("next_retention_weight"):
        advice["chat suffered"] = f"adaptgrit train {again} --retention_weight {weight:g}"
    if "tuning" in result.findings:
        advice["worse"] = advice["cannot tell"] = "read the report's samples, and add rows or --num_train_epochs"
    lines = [f"Next: {advice[verdict]}"] if verdict in advice else []
    if not result.merged:
        target = f"{run.name}-merged" if Path("merged").exists() else "merged"
        merge = shlex.join(["adaptgrit", "merge", str(source), "--output_dir", target])
        lines.append(f"To use it as it is: {merge}" if lines else f"Next: {merge}")
    return lines


def _format_tuning(found: dict[str, Any]) -> str:
    trials = found["trials"]
    flags = list(found["winner"])
    metrics = [name for name in _MAIN_METRICS if any(name in trial["scores"] for trial in trials)]
    cells = [["round", *flags, "steps", *metrics, ""]]
    for trial in sorted(trials, key=lambda trial: (trial["round"], trial["flags"]["learning_rate"])):
        scores = [f"{trial['scores'][name]:.3f}" if name in trial["scores"] else "" for name in metrics]
        remark = "" if trial["scores"] else "diverged"
        if trial["round"] == 2 and trial["flags"] == found["winner"]:
            remark = "winner"
        values = [format_flag(trial["flags"][name]) for name in flags]
        cells.append([str(trial["round"]), *values, f"{trial['steps']:,}", *scores, remark])
    title = f"Trials, scored on {found['num_validation_examples']:,} examples that they did not train on"
    return "\n".join([title, aligned(cells), *found["notes"]])


def format_flag(value: Any) -> str:
    """Return a flag's value as a user would type it."""
    if isinstance(value, list):
        return " ".join(map(format_flag, value)) or "none"
    return "none" if value is None else printable(str(value))


def _format_estimates(title: str, metric: str, scores: dict[str, Any], changes: dict[str, Any]) -> str:
    """Return a table of scores with their intervals. A change is the last row's score minus the named one."""
    cells = [[title, f"{metric} [95% interval]"]]
    for name, score in scores.items():
        cells.append([name, "{:.3f} [{:.3f}, {:.3f}]".format(score["value"], *score["interval"])])
    for name, change in changes.items():
        cells.append(
            [f"  change from {name}", "{:+.3f} [{:+.3f}, {:+.3f}]".format(change["value"], *change["interval"])]
        )
    return aligned(cells)


def format_comparison(result: dict[str, Any]) -> str:
    """Return the runs' held-out scores and paired differences, and the settings in which they differ."""
    blocks = [aligned(table) for table in comparison_tables(result).values()]
    return "\n\n".join([*blocks, "\n".join([*map(printable, result["notes"]), f"Page: {result['output']}"])])


def comparison_tables(result: dict[str, Any]) -> dict[str, list[list[str]]]:
    """Return the cells of the tables of `compare`, for its text and for its page, by their titles."""
    runs, tables = result["runs"], {}
    names = [printable(run["run"]) for run in runs]
    cells = [["held out", *names]]
    for metric in dict.fromkeys(metric for run in runs for metric in run["scores"]):
        cells.append(
            [metric, *(_format_metric(run | run["scores"], metric) if metric in run["scores"] else "" for run in runs)]
        )
        if any(metric in run["differences"] for run in runs):
            cells.append(["  change", *(_format_change(run, metric, run["lower_is_better"]) for run in runs)])
    facts = {
        "scored at step": [f"{run['scored_step']:,}" if run["scores"] else "" for run in runs],
        "best checkpoint": [run["best_checkpoint"] or "" for run in runs],
        "steps": [f"{run['num_steps']:,}" for run in runs],
        "time in steps": [str(timedelta(seconds=round(run["seconds"]))) for run in runs],
        "verdict": [run["verdict"] for run in runs],
    }
    tables["Scores"] = cells + [[title, *values] for title, values in facts.items()]
    if result["settings"]:
        rows = [[f"--{name}", *map(format_flag, values)] for name, values in result["settings"].items()]
        tables["Settings that differ"] = [["settings that differ", *names], *rows]
    return tables


def training_as_json(result: TrainResult) -> dict[str, Any]:
    """Return what `train --json` prints."""
    merged = result.merged and {"output_dir": str(result.merged.output_dir), "verdict": result.merged.verdict}
    return {
        "output_dir": str(result.output_dir),
        "num_steps": result.num_steps,
        "before": result.before,
        "after": result.after,
        "best": result.best,
        "best_checkpoint": result.best_checkpoint and str(result.best_checkpoint),
        "findings": result.findings,
        "merged": merged,
    }


def _format_retrieval(found: dict[str, Any]) -> list[str]:
    """Return the lines that set nDCG@10 beside BM25's, and name the queries that lost most."""
    labels = {"bm25": "BM25", "before": "before", "after": "after"}
    scores, changes = (
        {label: found[key][name] for name, label in labels.items() if name in found[key]}
        for key in ("ndcg@10", "gain_over")
    )
    title = f"{found['num_queries']:,} queries, {found['num_passages']:,} passages"
    lines = [_format_estimates(title, "ndcg@10", scores, changes)]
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
    if result.int8_gap:
        gaps = " and ".join(f"the {name} by {gap:.1e}" for name, gap in result.int8_gap.items())
        lines += ["", f"Both models multiply densely here. The int8 matmuls of the training steps moved {gaps}."]
    if gguf := result.gguf:
        lines += ["", f"{gguf.path} ({format_size(gguf.num_bytes)}), in llama-server against the merged model:"]
        lines += [f"  {f'cosine, {kind}':<28}{value:.4f}" for kind, value in gguf.cosines.items()]
        lines += [f"  {f'chat, {name}':<28}{value:.4f}" for name, value in gguf.chat.items()]
    return "\n".join([*lines, "", result.serving])


def format_scores(result: dict[str, Any]) -> str:
    """Return tables of the metrics of retrieval, replies, answers and abstention, leaving out those with no results."""
    titles = (
        f"{result['num_queries']:,} queries, {result['num_passages']:,} passages",
        f"{result['num_conversations']:,} conversations",
        f"{result['num_answerable']:,} answerable questions" if result["num_answerable"] else "Answers",
        f"{result['num_answerable']:,} answerable questions, {result['num_unanswerable']:,} unanswerable",
    )
    rows = result["rows"] + [
        row | {"model": f"{row['model']} + BM25", "is_later_hybrid": number > 0}
        for number, row in enumerate(result["hybrid_rows"])
    ]
    rows += [
        row | {"model": f"{row['model']}{' + BM25' * row['with_bm25']}, reranked"} for row in result["reranked_rows"]
    ]
    blocks = []
    for title, metrics in zip(titles, _TABLES, strict=True):
        names = [name for name in metrics if any(name in row for row in result["rows"])]
        if names:
            blocks.append(_format_table(title, names, [row for row in rows if names[0] in row]))
    note = "Brackets hold 95% bootstrap intervals."
    if len(rows) > 1:
        note += (
            " A change is from the table's first row unless it names another; * marks one whose interval leaves out 0."
        )
    if result["reranked_rows"]:
        depth = result["reranked_rows"][0]["rerank"]
        note += f"\nA reranked row sorts the best {depth} again by late interaction. Other rows use a single vector."
    if "calibration" in result:
        note += "".join(f"\n{sentence}" for sentence in judge_calibration(result["calibration"]))
    too_few = judge_size(result["num_queries"], result["num_passages"])
    if result["num_queries"] and too_few:
        note += f"\n{too_few}"
    if len(result["by_source"]) > 1:
        blocks.append(_format_by_source(result["by_source"]))
    trained = [
        f"{printable(model)} was trained on {count:,} of these {result['num_rows']:,} rows"
        + (", which flatters its scores." if count else ".")
        for model, count in result["trained_on"].items()
        if count is not None
    ]
    return "\n\n".join([*blocks, "\n".join([note, *trained])])


def _format_by_source(by_source: dict[str, dict[str, dict[str, float]]]) -> str:
    """Return a table of the main scores, which are given by source and then by model."""
    found = [(source, model, scores) for source, own in by_source.items() for model, scores in own.items()]
    names = [name for name in _MAIN_METRICS if any(name in scores for *_, scores in found)]
    cells = [["by source", "", "rows", *names]]
    for source, model, scores in found:
        values = (f"{scores[name]:.3f}" if name in scores else "" for name in names)
        cells.append([printable(source), printable(model), f"{scores['rows']:,}", *values])
    return aligned(cells)


def _format_table(title: str, names: list[str], rows: list[dict[str, Any]]) -> str:
    is_retrieval = "@" in names[0]
    cells = [[title, *names]]
    for row in rows:
        label = printable(row["model"])
        if row["truncate_dim"] and is_retrieval:
            label += f" at {row['truncate_dim']}"
        cells.append([label, *(_format_metric(row, name) for name in names)])
        if row["differences"].keys() & set(names):
            change = "  change from the first hybrid" if row.get("is_later_hybrid") else "  change"
            change += " by reranking" * ("rerank" in row)
            cells.append([change, *(_format_change(row, name) for name in names)])
        if "over_bm25" in row:
            cells.append(["  change from BM25", *(_format_change(row["over_bm25"], name) for name in names)])
    return aligned(cells)


def aligned(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _format_metric(row: dict[str, Any], name: str) -> str:
    interval = " [{:.3f}, {:.3f}]".format(*row["intervals"][name]) if name in row["intervals"] else ""
    return f"{row[name]:.3f}{interval}"


def _format_change(row: dict[str, Any], name: str, lower_is_better: Sequence[str] = _LOWER_IS_BETTER) -> str:
    """Return a metric's difference from another row, with its interval and a * if that interval excludes 0.

    Such a change for the worse says so, since its sign alone does not.
    """
    if name not in row["differences"]:
        return ""
    low, high = row["difference_intervals"][name]
    marker = ""
    if low > 0 or high < 0:
        is_worse = (low > 0) == (name in lower_is_better)
        marker = "* worse" if is_worse else "*"
    return f"{row['differences'][name]:+.3f} [{low:+.3f}, {high:+.3f}]{marker}"


def format_answer(result: dict[str, Any]) -> str:
    heading = "Sources, reranked:" if result["reranked"] else "Sources:"
    if not result["sources"]:
        heading = "No passage has a word of the question."
    elif result["low_confidence"]:
        heading = f"Nothing was found that matches well enough (confidence {result['confidence']:.3f}). The nearest:"
    lines = [result["answer"].expandtabs(4), "", heading]
    for number, source in enumerate(result["sources"], 1):
        text = " ".join(source["text"].split())
        excerpt = [f"    {line}" for line in textwrap.wrap(text, 92, max_lines=2, placeholder=" …")]
        remarks = [f"cosine {source['score']:.3f}"]
        if source["late_interaction"] is not None:
            remarks.append(f"late interaction {source['late_interaction']:.3f}")
        if source["cited"]:
            remarks.append(
                "cited, and has the answer's words" if source["supported"] else "cited, but no support was found"
            )
        if "truncated" in source:
            remarks.append("cut to fit the context")
        lines += [f"[{number}] {' '.join(source['id'].split())} ({', '.join(remarks)})", *excerpt]
    return "\n".join(lines)


def format_environment(facts: dict[str, str]) -> str:
    width = max(map(len, facts))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in facts.items())


def format_synthesis(result: dict[str, Any]) -> str:
    """Return the counts of kept and dropped questions with samples, the files, and the commands that come next."""
    if not result["num_replies"]:
        return _format_spans(result)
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


def _format_spans(result: dict[str, Any]) -> str:
    train = ["adaptgrit", "train", "--model", "MODEL", "--train_data", result["output"], "--output_dir", "run"]
    return "\n".join(
        [
            f"Pairs whose query is a span of the passage: {result['num_rows']:,} in {result['output']}",
            *(f"  {printable(sample['query'])}" for sample in result["samples"]),
            "They teach retrieval alone. None is held out, since only real questions can score it.",
            f"Next: {shlex.join(train)}",
        ]
    )


def _format_sample(sample: dict[str, str]) -> str:
    if "reply" in sample:
        return textwrap.shorten(sample["reply"], 105, placeholder=" …")
    question = textwrap.shorten(sample["question"], 150, placeholder=" …")
    return f"{question} → {textwrap.shorten(sample['answer'], 60, placeholder=' …')}"
