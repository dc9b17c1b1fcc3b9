"""RUN/report.html: one page, with no script and nothing to fetch."""

import json
import shlex
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from adaptgrit.atomic import writing_file
from adaptgrit.config.files import CONFIG_FILE
from adaptgrit.config.flags import flags_of, flatten
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.report import describe_source, summarise_source
from adaptgrit.objectives.registry import OBJECTIVES
from adaptgrit.reporting.charts import Chart, Series, line_chart
from adaptgrit.reporting.findings import derive_findings
from adaptgrit.runs.folder import REPORT_FILE, SAMPLES_FILE, check_report_is_ours
from adaptgrit.runs.history import best_checkpoint
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.metrics import read_metrics, read_scores
from adaptgrit.sizes import GIB, format_size


def record_samples(folder: Path, step: int, samples: dict[str, Any]) -> None:
    """Store an evaluation's scores by query and its samples. Only those of step 0 and the newest are kept."""
    check_report_is_ours(folder)
    samples = samples | {"step": step}
    kept = {"before": samples} if step == 0 else read_samples(folder) | {"after": samples}
    with writing_file(folder / SAMPLES_FILE) as path:
        path.write_text(json.dumps(kept) + "\n")


def write_report(folder: Path, manifest: Manifest, data: Data, num_steps: int, forecast_bytes: int) -> None:
    config = manifest.settings
    check_report_is_ours(folder)
    steps, scores = [line for line in read_metrics(folder) if "loss" in line], read_scores(folder)
    last, samples = max((line["step"] for line in steps), default=0), read_samples(folder)
    before, scored = scores.get(0, {}), max(scores, default=0)
    seconds, num_tokens = (sum(line[key] for line in steps) for key in ("seconds", "tokens"))
    titles = {metric: title for kind in OBJECTIVES for metric, title in kind.metric_titles.items()}
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = environment.get_template("report.html.jinja").render(
        name=folder.resolve().name,
        config=config,
        facts={
            "Steps": f"{last:,} of {num_steps:,}",
            "Time in steps": timedelta(seconds=round(seconds)),
            "Tokens": f"{num_tokens:,}",
            "Tokens a second": f"{num_tokens / (seconds or 1):,.0f}",
            "Peak memory": format_size(max((line["peak_memory_bytes"] for line in steps), default=0)),
            "Forecast": format_size(forecast_bytes),
        },
        titles=titles,
        scored_step=scored,
        scores=[(titles.get(key, key), before.get(key), after) for key, after in scores.get(scored, {}).items()],
        findings=derive_findings(samples, scored or last),
        best=best_checkpoint(folder),
        charts=_charts(steps, scores, last, forecast_bytes),
        retrievals=_beside(samples, "retrievals", "query"),
        answers=_beside(samples, "answers", "prompt"),
        chat_replies=_beside(
            {stage: content.get("chat", {}) for stage, content in samples.items()}, "replies", "prompt"
        ),
        sources=[
            (use, source["name"], summarise_source(source))
            for use, corpus in (("Training", data.train), ("Held out", data.held_out))
            for source in (describe_source(part, config.reading) for part in corpus.parts)
        ],
        lineage=manifest.lineage.describe(with_paths=True),
        repeat=shlex.join(["adaptgrit", "train", "--config", str(folder / CONFIG_FILE), "--output_dir", "NEW_FOLDER"]),
        flags=_changed_flags(config),
    )
    with writing_file(folder / REPORT_FILE) as path:
        path.write_text(page, encoding="utf-8", errors="replace")


def _charts(
    steps: Sequence[dict[str, Any]], scores: dict[int, dict[str, float]], last: int, forecast: int
) -> list[Chart]:
    def trained(key: str, unit: float = 1) -> Series:
        return {line["step"]: line[key] / unit for line in steps if line.get(key) is not None}

    def held_out(key: str) -> Series:
        return {step: found[key] for step, found in scores.items() if key in found}

    memory = {"peak so far": trained("peak_memory_bytes", GIB), "forecast": dict.fromkeys((0, last), forecast / GIB)}
    speed = {line["step"]: line["tokens"] / line["seconds"] for line in steps}
    charts = [
        *(
            line_chart(kind.title, {"training": trained(kind.loss_name), "held out": held_out(kind.loss_name)}, last)
            for kind in OBJECTIVES
        ),
        *(
            line_chart(kind.metric_titles[metric], {"held out": held_out(metric)}, last)
            for kind in OBJECTIVES
            for metric in kind.charted_metrics
        ),
        line_chart("Learning rate", {"rate": trained("learning_rate")}, last, from_zero=True),
        line_chart("Gradient norm, before clipping", {"norm": trained("grad_norm")}, last, from_zero=True),
        line_chart("Tokens a second", {"speed": speed}, last, from_zero=True),
        line_chart("Memory, GiB", memory, last, from_zero=True),
    ]
    return [chart for chart in charts if chart]


def read_samples(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / SAMPLES_FILE).read_bytes())
    except (OSError, ValueError):
        return {}


def _beside(samples: dict[str, Any], kind: str, key: str) -> list[dict[str, Any]]:
    """Pair each sample from before training with the same one after it, by its text."""
    found: dict[str, dict[str, Any]] = {}
    for stage, content in samples.items():
        for sample in content.get(kind, ()):
            found.setdefault(sample[key], sample | {"stages": {}})["stages"][stage] = sample
    return list(found.values())


def _changed_flags(config: TrainConfig) -> dict[str, str]:
    """Return the flags that differ from their defaults."""
    declared = flags_of(TrainConfig)
    return {
        name: " ".join(map(str, value)) if isinstance(value, list) else repr(value).strip("'")
        for name, value in flatten(config).items()
        if value not in (declared[name].default, [], "") and name not in ("resume", "repeat_of")
    }
