"""The rules of the source tree that import-linter cannot express."""

import re
from collections import Counter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "adaptgrit"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def files_with(pattern):
    return {name for name, source in SOURCES.items() if re.search(pattern, source)}


def test_only_backends_know_how_a_cpu_is_tuned():
    found = files_with(r"(?i)glibc|malloc|huge ?page|\bheap\b|num_threads|cpu threads|thread count")
    assert {name.partition("/")[0] for name in found} == {"backends"}


def test_one_file_replaces_forward_functions():
    assert files_with(r"\.forward = |del \w+\.forward|pop\(\"forward\"") == {"model/overrides.py"}


def test_the_loop_and_the_step_name_no_objective():
    naming = files_with(r"(?i)contrastive|\bsft\b|loss_emb|loss_gen|\"language\"")
    assert "objectives/sft.py" in naming
    assert not naming & {f"training/{name}.py" for name in ("trainer", "module", "memory", "validation", "balancing")}
    assert not {name for name in naming if name.startswith("planning/")}


def test_no_folder_has_more_than_15_modules():
    sizes = Counter(Path(name).parent for name in SOURCES if not name.endswith("__init__.py"))
    assert max(sizes.values()) <= 15, sizes.most_common(1)
