"""Embedding beside sentence-transformers on the same merged folder, and the memory of `embed` as the corpus grows.

CORPUS is a JSONL file with a "text" in each row, and MERGED a folder that `adaptgrit merge` wrote.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import adaptgrit
from adaptgrit.system.devices import CPU, peak_memory_bytes
from adaptgrit.utils.sizes import GIB
from benchmarks.harness import isolated, judge, print_header, print_row, read_rows


def time_encoding(model: str, texts: list[str], batch_size: int | None) -> tuple[float, np.ndarray]:
    """sentence-transformers at this batch size or, without one, adaptgrit."""
    if batch_size:
        from sentence_transformers import SentenceTransformer

        encoder: Any = SentenceTransformer(model, model_kwargs={"dtype": "float32"})
    else:
        encoder = adaptgrit.load(model, dtype="fp32")
    encoder.encode_document(texts[:6], batch_size=batch_size)
    start = time.perf_counter()
    vectors = encoder.encode_document(texts, batch_size=batch_size)
    return time.perf_counter() - start, vectors


def peak_of_embed(model: str, texts: list[str], count: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        with (source := Path(folder, "texts.txt")).open("w") as file:
            file.writelines(" ".join(text.split()) + "\n" for text in itertools.islice(itertools.cycle(texts), count))
        adaptgrit.embed(model, source, Path(folder, "vectors.npy"))
    return peak_memory_bytes(CPU)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MERGED")
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = [row["text"] for row in read_rows(arguments.corpus, arguments.rows)]

    sides = {"adaptgrit": None, "sentence-transformers, batch 32": 32, "sentence-transformers, batch 4": 4}
    rounds = [
        {side: isolated(time_encoding, arguments.model, texts, size) for side, size in sides.items()}
        for _ in range(arguments.rounds)
    ]
    speeds = {side: sorted(len(texts) / found[side][0] for found in rounds) for side in sides}
    print_header("Side", "Passages a second")
    for side, found in speeds.items():
        print_row([side, f"{statistics.median(found):.2f} ({found[0]:.2f} to {found[-1]:.2f})"])
    ours, *peers = map(statistics.median, speeds.values())
    gap = max(abs(vectors - rounds[0]["adaptgrit"][1]).max() for _, vectors in rounds[0].values())
    small, large = (isolated(peak_of_embed, arguments.model, texts, len(texts) * times) for times in (1, 10))
    judge(
        {
            f"{ours / max(peers):.2f} of the faster peer (1)": ours >= max(peers),
            f"vectors differ by {gap:.0e}": gap < 1e-4,
            f"{small / GIB:.2f} GiB, and {large / GIB:.2f} GiB at ten times the corpus": large < 1.05 * small,
        }
    )


if __name__ == "__main__":
    main()
