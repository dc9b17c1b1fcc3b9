"""Formats the metrics of `adaptgrit eval` as plain-text tables for standard output."""

from typing import Any

from adaptgrit.reporting.findings import judge_size
from adaptgrit.reporting.terminal.text import printable

_TABLES = (
    ("ndcg@10", "recall@10", "mrr@10"),
    ("loss_gen", "perplexity", "exact_match"),
    ("answer_em", "answer_f1", "right_citation"),
    ("wrong_abstention", "right_abstention"),
)
_LOWER_IS_BETTER = ("loss_gen", "wrong_abstention")


def format_scores(result: dict[str, Any]) -> str:
    """Return tables of the metrics of retrieval, replies, answers and abstention, leaving out those with no results."""
    titles = (
        f"{result['num_queries']:,} queries, {result['num_passages']:,} passages",
        f"{result['num_conversations']:,} conversations",
        f"{result['num_answerable']:,} answerable questions",
        f"{result['num_answerable']:,} answerable questions, {result['num_unanswerable']:,} unanswerable",
    )
    rows = result["rows"] + [
        row | {"model": f"{row['model']} + BM25", "is_later_hybrid": number > 0}
        for number, row in enumerate(result["hybrid_rows"])
    ]
    blocks = [
        _format_table(title, names, [row for row in rows if names[0] in row])
        for title, all_names in zip(titles, _TABLES, strict=True)
        if (names := [name for name in all_names if any(name in row for row in result["rows"])])
    ]
    note = "Brackets hold 95% bootstrap intervals."
    if len(rows) > 1:
        note += (
            " A change is from the table's first row unless it names another; * marks one whose interval leaves out 0."
        )
    if result["num_queries"] and (too_few := judge_size(result["num_queries"], result["num_passages"])):
        note += f"\n{too_few}"
    if len(result["by_source"]) > 1:
        blocks.append(format_by_source(result["by_source"]))
    trained = [
        f"{printable(model)} was trained on {count:,} of these {result['num_rows']:,} rows"
        + (", which flatters its scores." if count else ".")
        for model, count in result["trained_on"].items()
        if count is not None
    ]
    return "\n\n".join([*blocks, "\n".join([note, *trained])])


def format_by_source(by_source: dict[str, dict[str, dict[str, float]]]) -> str:
    """Return a table of the main scores, which are given by source and then by model."""
    found = [(source, model, scores) for source, own in by_source.items() for model, scores in own.items()]
    names = [name for name in ("ndcg@10", "loss_gen") if any(name in scores for *_, scores in found)]
    cells = [["by source", "", "rows", *names]]
    for source, model, scores in found:
        values = (f"{scores[name]:.3f}" if name in scores else "" for name in names)
        cells.append([printable(source), printable(model), f"{scores['rows']:,}", *values])
    return _aligned(cells)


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
            cells.append([change, *(_format_change(row, name) for name in names)])
        if "over_bm25" in row:
            cells.append(["  change from BM25", *(_format_change(row["over_bm25"], name) for name in names)])
    return _aligned(cells)


def _aligned(cells: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _format_metric(row: dict[str, Any], name: str) -> str:
    interval = " [{:.3f}, {:.3f}]".format(*row["intervals"][name]) if name in row["intervals"] else ""
    return f"{row[name]:.3f}{interval}"


def _format_change(row: dict[str, Any], name: str) -> str:
    """Return a metric's difference from another row, with its interval and a * if that interval excludes 0.

    Such a change for the worse says so, since its sign alone does not.
    """
    if name not in row["differences"]:
        return ""
    low, high = row["difference_intervals"][name]
    marker = "*" if low > 0 or high < 0 else ""
    if low > 0 if name in _LOWER_IS_BETTER else high < 0:
        marker += " worse"
    return f"{row['differences'][name]:+.3f} [{low:+.3f}, {high:+.3f}]{marker}"
