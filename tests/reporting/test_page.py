import re
import shlex
from html.parser import HTMLParser

import pytest

import adaptgrit
from adaptgrit.reporting.page import line_chart
from adaptgrit.training.chat_check import NUM_REPLIES
from tests.support import tiny
from tests.support.ranks import steps_of

MARKUP = '<img src=x onerror="a()"></dd>[b](c)'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.usefixtures("all_check_chats")
def test_the_report_shows_the_run_and_takes_no_markup(flags, cli, tmp_path):
    pairs = [row | {"query": MARKUP + row["query"]} for row in tiny.pair_rows()]
    chats = [{"instruction": MARKUP, "output": "lamp"}]
    held_out = tiny.write_jsonl(tmp_path / "<img src=y>.jsonl", pairs + chats)
    result = adaptgrit.train(**flags, eval_data=held_out, query_instruction="<script>")
    page = Page(result.output_dir / "report.html")

    assert not {"img", "script", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(text in page.text for text in (pairs[0]["query"], f"user\n{MARKUP}", "<img src=y>.jsonl", "<script>"))
    assert all(f"{result.before[name]:.3f} → {score:.3f}" in page.text for name, score in result.after.items())
    assert page.text.count("Before") == page.text.count("After") == 5 + NUM_REPLIES
    assert [tag for tag, _ in page.tags].count("svg") == 8
    words = shlex.split(re.search("adaptgrit (train .*)NEW_FOLDER", page.text)[1])
    assert cli(*words, tmp_path / "again")[0] == 0
    assert steps_of(tmp_path / "again")[-1]["loss"] == steps_of(result.output_dir)[-1]["loss"]


def test_the_report_lists_a_rate_that_is_the_default_of_another_init(flags):
    result = adaptgrit.train(**flags | {"init": "pissa", "learning_rate": 1e-3})
    assert "--learning_rate0.001" in Page(result.output_dir / "report.html").text


def test_the_report_is_refreshed_at_each_checkpoint(flags, monkeypatch):
    path, seen = flags["output_dir"] / "report.html", []
    monkeypatch.setattr(
        "adaptgrit.reporting.display.Display.show_step",
        lambda *_: seen.append(path.exists() and re.search(r"(\d) of 4", Page(path).text)[1]),
    )
    adaptgrit.train(**flags | {"max_steps": 4}, save_steps=2)
    assert seen == [False, False, "2", "2"]
    assert "4 of 4" in Page(path).text


@pytest.mark.parametrize("values", [[0.0], [2.0, 2.0], [1e-9, 3e-9], [-1.0, 5e7], list(range(5000))])
def test_a_chart_keeps_its_points_inside(values):
    chart = line_chart("", {"": dict(enumerate(values, 1))}, len(values))
    assert 0 < len(chart.lines[""]) <= 300
    assert all(48 <= x <= 344 and 10 <= y <= 176 for x, y in chart.lines[""])
    assert len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) > 1


def test_small_ticks_are_written_alike():
    chart = line_chart("", {"": {1: 0.0, 2: 1e-3}}, 2)
    assert [label for _, label in chart.y_ticks] == ["0", "2e-4", "4e-4", "6e-4", "8e-4", "1e-3"]


def test_names_stay_text_in_the_card_and_the_terminal(flags, cli, tmp_path):
    base = tiny.save_model(tmp_path / "`<img src=x>[b](c)", "llama")
    run = adaptgrit.train(**flags | {"model": base}).output_dir
    merged = tmp_path / "m\n<img>\x1b[2J"
    _, output, errors = cli("merge", run, output_dir=merged)
    assert "\x1b" not in output + errors
    prose = [line for line in (merged / "README.md").read_text().splitlines() if not line.startswith("    ")]
    assert not re.search(r"<img|\]\(|`", "".join(prose))
