"""Formats the reports of `adaptgrit data` and `adaptgrit plan` for standard output."""

import re
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from adaptgrit.dataset.report import summarise_columns, summarise_overlap, summarise_source
from adaptgrit.reporting.display import printable
from adaptgrit.reporting.results import aligned
from adaptgrit.utils.sizes import GIB, format_size

_MAX_SPAN_CHARACTERS = 240
_MAX_SPANS = 12

# Column titles for the phases whose names are too long or not the usual ones.
_PHASE_TITLES = {"contrastive": "contrast", "language": "SFT", "evaluation": "eval", "svd": "SVD"}


def format_data_report(report: dict[str, Any]) -> str:
    """Return the report as text, using the width and colours that standard output supports."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.begin_capture()
    for title, sources in (("Training", report["sources"]), ("Held out", report["eval_sources"])):
        for source in sources:
            console.print(Text(f"{title}: {printable(source['name'])}", "bold"), soft_wrap=True)
            for block in _source_blocks(source):
                console.print(Padding.indent(block, 2))
                console.print()
    console.print("Tokens inside ⟦ ⟧ are trained on or, in a query or passage, pooled.")
    if overlap := report["eval_overlap"]:
        console.print(f"Held out but also trained on: {summarise_overlap(overlap) or 'nothing'}.")
    for found in report["contradictions"]:
        console.print(f"Rows may contradict one another: {found['kind']} ({found['count']:,} in all).")
        for rows in found["rows"]:
            places = (f"{printable(row['file'])}, line {row['line']}" for row in rows)
            console.print(f"  {' and '.join(places)}", soft_wrap=True)
    if report["stop_tokens"]:
        console.print(f"Replies end in {' or '.join(report['stop_tokens'])}.")
    console.print(
        f"Mode: {report['mode']}. Steps: {report['num_steps']:,}, at {report['steps_per_epoch']:,} per epoch."
    )
    if report["mode"] == "unified":
        console.print("An epoch is one pass of the objective that needs more steps, while the other repeats its rows.")
    return console.end_capture()


def _source_blocks(source: dict[str, Any]) -> list[Text | Table]:
    """Return one source's summary and, if it has samples, its tables of token lengths and of samples."""
    facts = [f"{source['rows']:,} {'row gives' if source['rows'] == 1 else 'rows give'} {summarise_source(source)}."]
    facts += summarise_columns(source["columns"])
    if source["weight"] != 1:
        facts.append(f"Weight: {source['weight']:g} passes per epoch.")
    if source["first_bad_row"]:
        facts.append(f"The first bad row is {source['first_bad_row']}.")
    blocks: list[Text | Table] = [Text("\n".join(map(printable, facts)))]
    if not source["samples"]:
        return blocks

    lengths = Table("tokens before the cut", box=None, pad_edge=False)
    for name in next(iter(source["lengths"].values())):
        lengths.add_column(name, justify="right")
    for kind, percentiles in source["lengths"].items():
        lengths.add_row(kind, *(f"{value:,}" for value in percentiles.values()))
    samples = Table.grid(padding=(0, 2))
    samples.add_column(style="dim", no_wrap=True)
    samples.add_column(overflow="fold")
    for sample in source["samples"]:
        samples.add_row(sample["kind"], _format_sample(sample["spans"]))
    return [*blocks, lengths, samples]


def _format_sample(spans: list[dict[str, Any]]) -> Text:
    return Text.assemble(*map(_format_span, spans[:_MAX_SPANS]), " …" if len(spans) > _MAX_SPANS else "")


def _format_span(span: dict[str, Any]) -> Text:
    """Return a span of a sample, shortened if it is long, and bracketed if its tokens are trained on or pooled."""
    text, half = span["text"], _MAX_SPAN_CHARACTERS // 2
    if len(text) > _MAX_SPAN_CHARACTERS:
        # Each cut moves to a space nearby, so that no word or special token is shown in part.
        opening, ending = re.sub(r"(?<=\s)\S{1,30}\Z", "", text[:half]), re.sub(r"^\S{1,30}(?=\s)", "", text[-half:])
        text = f"{opening} … {ending}"
    # Show each newline as \n before breaking the line, since it matters whether it is inside or outside the brackets.
    text = re.sub("\n+", lambda run: "\\n" * len(run[0]) + "\n", printable(text, keep_lines=True))
    return Text(f"⟦{text}⟧", "green") if span["marked"] else Text(text)


def format_plan(plan: dict[str, Any]) -> str:
    """Return a table of the memory of each phase, the cost of a step, and whether the run fits."""
    phases, on_gpu = plan["phases"].values(), plan["device"] == "cuda"
    rows = {part: [phase["parts"][part] for phase in phases] for part in plan["parts"]}
    rows["total"] = [phase["peak_bytes"] for phase in phases]
    if on_gpu:
        rows["on the host"] = [phase["host_bytes"] for phase in phases]
    lines = [f"{'GiB':<12}" + "".join(f"{_PHASE_TITLES.get(name, name):>11}" for name in plan["phases"])]
    lines += [
        f"{name:<12}" + "".join(f"{size / GIB:>11.2f}" if size else f"{'-':>11}" for size in row)
        for name, row in rows.items()
    ]

    disk = ", ".join(f"{name} {format_size(size)}" for name, size in plan["disk_bytes"].items() if size)
    lines += ["", *(f"{each['label']}: {each['summary']}." for each in plan["passes"].values())]
    lines += [
        f"One step: {plan['step_tokens']:,} tokens, about {plan['step_flops'] / 1e12:,.1f} TFLOP.",
        f"Disk: {disk}.",
    ]
    if plan["num_processes"] > 1:
        sizes = ", ".join(f"{name} {format_size(size)}" for name, size in plan["step_exchange_bytes"].items() if size)
        lines.append(f"Figures are for each of {plan['num_processes']} processes, under --parallel {plan['parallel']}.")
        lines.append(f"Each receives in a step: {sizes}.")
    lines.append("")

    fits = plan["fits"] and plan["fits_host"]
    if fits:
        verdict = "It fits"
    elif plan["fits"]:
        verdict = "It fits the device, but not the host"
    else:
        verdict = "It does not fit"
    where = f"on {'a GPU' if on_gpu else 'the CPU'} in {plan['dtype']}"
    if "gpu" in plan:
        where = f"on the {plan['gpu']} in {plan['dtype']}"
    lines.append(f"{verdict}: {format_size(plan['peak_bytes'])} of {format_size(plan['limit_bytes'])}, {where}.")
    if on_gpu:
        limit = f", and has {format_size(plan['host_limit_bytes'])}" if plan["host_limit_bytes"] else ""
        merging = plan["phases"]["merging"]["host_bytes"]
        to_merge = f" to train ({format_size(merging)} to merge)" if merging > plan["host_bytes"] else ""
        lines.append(f"The host needs {format_size(plan['host_bytes'])}{to_merge}{limit}.")
    if plan["more_bits"]:
        lines.append(f"It would also fit with --bits {plan['more_bits']}, which is nearer to the original model.")
    if plan["remedies"]:
        lines += ["Any one of these lines would make it fit:", *(f"  {flags}" for flags in plan["remedies"])]
    elif not fits:
        lines.append("No change of flags is enough. Use a smaller model, or more memory.")
    return "\n".join([*lines, *_time_and_cost(plan)])


def _time_and_cost(plan: dict[str, Any]) -> list[str]:
    lines = []
    if plan["num_steps"]:
        lines += ["", f"The run has {plan['num_steps']:,} steps, and {plan['total_tokens']:,} tokens."]
    if parts := plan.get("seconds_by_part"):
        shares = ", ".join(f"{name} {_format_duration(seconds)}" for name, seconds in parts.items())
        cost = "" if plan["cost"] is None else f", and costs {plan['cost']:,.2f}"
        lines.append(f"By a timed trial, it takes {_format_duration(plan['seconds'])} here{cost}: {shares}.")
    if "gpus" in plan:
        has_price = any("cost_range" in each for each in plan["gpus"])
        cells = [["GPU", "dtype", "memory", "time (estimate)", "cost (estimate)" if has_price else ""]]
        for each in plan["gpus"]:
            memory = f"{format_size(each['peak_bytes'])} of {format_size(each['limit_bytes'])}"
            time = " to ".join(map(_format_duration, each.get("seconds_range", ())))
            cost = " to ".join(f"{value:,.2f}" for value in each.get("cost_range", ()))
            cells.append([each["gpu"], each["dtype"], memory, time if each["fits"] else "does not fit", cost])
        caveat = "Times are estimates for the steps alone, from published rates. None of these cards has been measured."
        lines += ["", aligned(cells), caveat if plan["num_steps"] else "Give --train_data for the time and the cost."]
    return lines


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"
