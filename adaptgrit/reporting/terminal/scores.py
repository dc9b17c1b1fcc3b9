"""The table of `adaptgrit eval`, as plain text for standard output."""

from typing import Any

from adaptgrit.reporting.terminal.text import printable

_TABLES = (("ndcg@10", "recall@10", "mrr@10"), ("loss_gen", "perplexity", "exact_match"))


def format_scores(result: dict[str, Any]) -> str:
    titles = (
        f"{result['num_queries']:,} queries, {result['num_passages']:,} passages",
        f"{result['num_conversations']:,} conversations",
    )
    blocks = [
        _table(title, names, [row for row in result["rows"] if names[0] in row])
        for title, all_names in zip(titles, _TABLES, strict=True)
        if (names := [name for name in all_names if name in result])
    ]
    note = "Brackets hold 95% bootstrap intervals."
    if len(result["rows"]) > 1:
        note += " A change is from the first row; * marks one whose interval leaves out 0."
    return "\n\n".join([*blocks, note])


def _table(title: str, names: list[str], rows: list[dict[str, Any]]) -> str:
    cells = [[title, *names]]
    for row in rows:
        label = printable(row["model"]) + (
            f" at {row['truncate_dim']}" if row["truncate_dim"] and "@" in names[0] else ""
        )
        cells.append([label, *(_value(row, name) for name in names)])
        if row["differences"]:
            cells.append(["  change", *(_change(row, name) for name in names)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _value(row: dict[str, Any], name: str) -> str:
    spread = " [{:.3f}, {:.3f}]".format(*row["intervals"][name]) if name in row["intervals"] else ""
    return f"{row[name]:.3f}{spread}"


def _change(row: dict[str, Any], name: str) -> str:
    if name not in row["differences"]:
        return ""
    low, high = row["difference_intervals"][name]
    return f"{row['differences'][name]:+.3f} [{low:+.3f}, {high:+.3f}]" + "*" * (low > 0 or high < 0)
