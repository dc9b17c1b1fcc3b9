"""Every cell of every notebook, with a tiny model put in after the parameters cell."""

import re
from contextlib import ExitStack
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import adaptgrit
from tests.support.chat_server import chat_server

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
COLAB = """
import importlib.machinery, importlib.util, sys
google = __import__("google") if importlib.util.find_spec("google") else None
for name in ["google.colab", "google.colab.drive"] + ["google"] * (not google):
    sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
vars(sys.modules["google.colab.drive"]).update(mount=lambda path: None, flush_and_unmount=lambda: print("flushed"))
"""


ON_A_CARD = f"""
import os, sys
os.environ["TRITON_INTERPRET"] = "1"
# IPython 7 puts a folder on the path that has a package named tests.
sys.path[:] = [{str(Path(__file__).parents[1])!r}, *(each for each in sys.path if not each.endswith("extensions"))]
from tests.support.simulated_cuda import install
install({{card!r}})
"""
PRESET_OF = {"cpu": "", "t4": "t4-16gb", "l4": "qwen3-8b"}
CASES = [*((path, "cpu") for path in NOTEBOOKS), (NOTEBOOKS[-1], "t4"), (NOTEBOOKS[-1], "l4")]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].stem}-{case[1]}")
def test_every_cell_runs_and_the_plots_are_drawn(case, llama, data_files, tmp_path, request):
    path, device = case
    notebook = nbformat.read(path, 4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert set(re.findall(r"adaptgrit\.(?!json)(\w+)", code)) <= set(adaptgrit.__all__)
    assert code.index("adaptgrit.plan(**flags, trial=True") < code.index("adaptgrit.train")

    values = {"MODEL": str(llama), "WORK": str(tmp_path / "work"), "MERGED": str(tmp_path / "merged")}
    is_whole = (path, device) == (NOTEBOOKS[-1], "cpu")
    values["MAX_STEPS"] = None if is_whole else 2
    if "pissa" in path.stem:
        values["FILES"] = list(map(str, data_files))
    if "documents" in path.stem:
        stack = ExitStack()
        request.addfinalizer(stack.close)
        values["ENDPOINT"] = stack.enter_context(chat_server()).url
    place = next(n for n, cell in enumerate(notebook.cells, 1) if "parameters" in cell.metadata.get("tags", []))
    notebook.cells.insert(place, nbformat.v4.new_code_cell("\n".join(f"{k} = {v!r}" for k, v in values.items())))
    card = "" if device == "cpu" else ON_A_CARD.format(card=device)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(COLAB + card))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown, printed = [each.get("data", {}) for each in outputs], "".join(each.get("text", "") for each in outputs)
    in_order = r"(\d+) steps will take about .*(ndcg@10|answer_f1) +[\d.]+ -> .*Before: .*After: .*Answer:"
    num_steps = int(re.search(in_order, printed, re.DOTALL)[1])
    # Without a limit, so small a sample takes as many epochs as make 20 steps.
    assert 20 <= num_steps < 40 if is_whole else num_steps == 2
    assert any(f"step {num_steps}/{num_steps}" in data.get("text/plain", "") for data in shown)
    assert sum("image/png" in data for data in shown) == 1
    assert any("adaptgrit run&lt;/title" in data.get("text/html", "") for data in shown)
    assert (tmp_path / "work" / "preset.txt").read_text() == PRESET_OF[device]
    assert list(tmp_path.glob(f"work/*/checkpoint-{num_steps}"))
    assert notebook.cells[-1].outputs[0].text == "flushed\n"
    assert '"save_total_limit": 3' in code
