"""How the time and the memory of `ask` grow with a folder of documents, for a tiny random model."""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import adaptgrit
from benchmarks.harness import isolated, judge, print_header, print_row
from tests.support import tiny

_PASSAGES_PER_FILE, _WORDS_PER_PASSAGE = 50, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[10_000, 100_000], metavar="PASSAGES")
    sizes, second_answers = parser.parse_args().sizes, []
    print_header("Passages", "Answer", "CPU seconds", "Peak MiB")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["ADAPTGRIT_CACHE"] = str(folder / "cache")
        model = tiny.save_model(folder / "model", "llama")
        for size in sizes:
            corpus = _write_corpus(folder / str(size), size)
            for label in ("first", "second", "after an edit"):
                if label == "after an edit":
                    (corpus / "0.md").write_text("# Edited\n\nThe pump has the code E42.")
                seconds, peak = isolated(_ask, model, corpus)
                print_row([f"{size:,}", label, f"{seconds:.1f}", f"{peak / 2**10:,.0f}"])
                second_answers += [(seconds, peak)] if label == "second" else []
    growth = np.divide(second_answers[1], second_answers[0])
    judge({"a second answer's time and memory grow no faster than the corpus": growth.max() <= sizes[1] / sizes[0]})


def _write_corpus(folder: Path, size: int) -> Path:
    """Write Markdown files of common words. Each passage also has a code of its own."""
    folder.mkdir()
    generator = np.random.default_rng(size)
    for first in range(0, size, _PASSAGES_PER_FILE):
        texts = (" ".join(words) for words in generator.choice(tiny.WORDS, (_PASSAGES_PER_FILE, _WORDS_PER_PASSAGE)))
        sections = (f"## Part {number}\n\n{text} E{number}\n\n" for number, text in enumerate(texts, first))
        (folder / f"{first}.md").write_text("".join(sections))
    return folder


def _ask(model: Path, corpus: Path) -> tuple[float, int]:
    """Return the processor time of an answer once the libraries are imported, and the process's peak in KiB."""
    adaptgrit.load(model).generate("why", max_new_tokens=1)
    started = time.process_time()
    adaptgrit.ask(model, corpus, "Which pump has the code E42?", max_new_tokens=8)
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main()
