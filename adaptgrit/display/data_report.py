"""The report of `adaptgrit data`, on standard output."""

from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from adaptgrit.dataset.report import summarise_source
from adaptgrit.display.text import printable

_MAX_SPAN_CHARACTERS = 240


def show_data_report(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for title, sources in (("Training", report["sources"]), ("Held out", report["eval_sources"])):
        for source in sources:
            console.print(Text(f"{title}: {printable(source['name'])}", "bold"), soft_wrap=True)
            for block in _source_blocks(source):
                console.print(Padding(block, (0, 0, 1, 2), expand=False))
    console.print("Tokens inside ⟦ ⟧ are trained on or, in a query or passage, pooled.")
    if overlap := report["eval_overlap"]:
        console.print(
            "Held out but also trained on: " + ", ".join(f"{n:,} {kind}" for kind, n in overlap.items()) + "."
        )
    if report["stop_tokens"]:
        console.print(f"Replies end in {' or '.join(report['stop_tokens'])}.")
    console.print(
        f"Mode: {report['mode']}. Steps: {report['num_steps']:,}, at {report['steps_per_epoch']:,} per epoch."
    )


def _source_blocks(source: dict[str, Any]) -> list[Text | Table]:
    facts = [f"{source['rows']:,} rows give {summarise_source(source)}."]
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
        samples.add_row(sample["kind"], Text.assemble(*map(_span, sample["spans"])))
    return [*blocks, lengths, samples]


def _span(span: dict[str, Any]) -> Text:
    text, half = printable(span["text"]), _MAX_SPAN_CHARACTERS // 2
    if len(text) > _MAX_SPAN_CHARACTERS:
        text = f"{text[:half]} … {text[-half:]}"
    return Text(f"⟦{text}⟧", "green") if span["marked"] else Text(text)
