"""The manual's commands, flags and links are real."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import adaptgrit
from adaptgrit.cli.parser import COMMANDS, parse, translate
from adaptgrit.config.flags import convert_values
from tests.support import tiny

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks_of(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def shell_lines_of(page):
    return [line for block in blocks_of(page, "sh") for line in block.replace("\\\n", "").splitlines()]


def documented_commands():
    lines = [line for page in PAGES for line in shell_lines_of(page)]
    found = [match[1] for line in lines if (match := re.search(r"\badaptgrit (\w+ .*)", line))]
    # A recipe has to exist to be translated. test_manual_commands.py runs that line.
    found = [line for line in found if "sft.yaml" not in line]
    return found + [f"{name} {example}" for name, command in COMMANDS.items() for example in command.examples]


@pytest.mark.parametrize("line", documented_commands())
def test_a_documented_command_parses(line):
    command, arguments = parse(shlex.split(line, comments=True))
    values = translate(arguments)[0] if command in ("train", "tune", "plan", "data") else arguments
    own = ("config", "as_json", "dump", "search", "gpu", "price_per_hour")
    given = {name: value for name, value in values.items() if name not in own and value}
    assert len(convert_values(given, COMMANDS[command].settings)) == len(given)


def test_every_benchmark_is_cited_and_every_cited_one_exists():
    cited = {name for page in PAGES for name in re.findall(r"python -m benchmarks\.(\w+)", page.read_text())}
    programs = [path for path in ROOT.glob("benchmarks/*.py") if '"__main__"' in path.read_text()]
    names = {path.stem for path in programs} | {path.parent.name for path in ROOT.glob("benchmarks/*/__main__.py")}
    assert cited | {"gpu_check", "gpu_pack"} == names


def test_the_page_of_flags_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_flags.py"))
    assert script["PAGE"].read_text() == script["render"](), "run `make format`"


def test_the_types_of_the_keywords_are_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_keywords.py"))
    assert script["MODULE"].read_text() == script["render"](), "run `make format`"


def test_the_table_of_families_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_families.py"))
    assert script["PAGE"].read_text().endswith(script["render"]()), "run `make format`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.slow
def test_the_mteb_example_gives_the_score_of_eval(trained, tmp_path):
    pytest.importorskip("mteb")
    rows = tiny.pair_rows(30, seed=5)
    tiny.write_jsonl(tmp_path / "corpus.jsonl", [{"_id": f"d{n}", "text": row["pos"][0]} for n, row in enumerate(rows)])
    tiny.write_jsonl(tmp_path / "queries.jsonl", [{"_id": f"q{n}", "text": row["query"]} for n, row in enumerate(rows)])
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels" / "test.tsv").write_text(
        "query-id\tcorpus-id\tscore\n" + "".join(f"q{n}\td{n}\t1\n" for n in range(30))
    )
    score = runpy.run_path(str(ROOT / "examples" / "mteb_on_your_data.py"))["ndcg_at_10"](
        str(trained / "merged"), str(tmp_path)
    )
    assert 0 < score == pytest.approx(adaptgrit.eval(trained / "merged", tmp_path)["ndcg@10"], abs=1e-4)
