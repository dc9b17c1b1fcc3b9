"""What reranking adds to a question's time and to the index, as `serve` holds it.

Embedding 100,000 abstracts takes a CPU hours. So all past the first 1,000 are placeholders with random vectors, and the
table of token states is filled to its bound with as many bytes as they would take.
"""

import statistics
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import normalize

from adaptgrit.dataset.cache import CacheTable
from adaptgrit.dataset.examples import Text
from adaptgrit.rag.asking import Retriever
from adaptgrit.rag.index import cached_vectors
from adaptgrit.rag.token_states import MAX_BYTES_ON_DISK, TokenStates
from adaptgrit.retrieval.search import PASSAGES_PER_CHUNK
from benchmarks.data import read_test_rows
from benchmarks.harness import read_rows
from benchmarks.retrieval.abstention import Asker
from benchmarks.retrieval.quality import passages_of

_NUM_QUESTIONS, _NUM_ENCODED_AGAIN = 20, 4


def measure(data: Path, folder: Path) -> dict[str, Any]:
    asker, test = Asker(folder, "pubmedqa"), read_test_rows(data, "pubmedqa")
    abstracts = passages_of(test + read_rows(data / "pubmedqa" / "train.jsonl"))
    small, states = asker.retriever(abstracts), TokenStates(asker.engine)
    vectors = torch.cat([*cached_vectors(asker.engine, small.corpus, keeps_states=True)])
    num_bytes = sum(each.nbytes for each in states.read(list(small.corpus)))
    results: dict[str, Any] = {"bytes of vectors": vectors.nbytes, "bytes of token states": num_bytes}
    questions = [Text(row["query"]) for row in test[:_NUM_QUESTIONS]]
    small.vectors = [vectors]
    results["1,000"] = _time_searches(small, questions)

    large = asker.retriever(abstracts + [f"placeholder {number}" for number in range(100_000 - len(abstracts))])
    random = normalize(torch.randn(len(large.corpus) - len(vectors), vectors.shape[1]), dim=1)
    large.vectors = [vectors, *random.split(PASSAGES_PER_CHUNK)]
    with closing(CacheTable(states.name)) as table:
        while table.num_bytes < MAX_BYTES_ON_DISK:
            filler = {f"{table.num_bytes} {number}": bytes(num_bytes // len(abstracts)) for number in range(256)}
            table.put(filler, dict.fromkeys(filler))
        results["100,000"] = _time_searches(large, questions)
        seconds = []
        for question in questions[:_NUM_ENCODED_AGAIN]:
            table.forget(table.keys_from(large.corpus.paths))
            seconds.append(_seconds(large, large.settings, question))
        results["100,000"]["encoded again"] = round(statistics.median(seconds), 3)
        table.forget_oldest(table.num_bytes)
    return results


def _time_searches(retriever: Retriever, questions: list[Text]) -> dict[str, float]:
    """Return the median seconds of a search."""
    settings = {
        "single vector": replace(retriever.settings, given_rerank=0, wrong_abstention=0.0),
        "reranked, with a confidence": replace(retriever.settings, given_rerank=30),
    }
    return {
        name: round(statistics.median(map(partial(_seconds, retriever, each), questions)), 3)
        for name, each in settings.items()
    }


def _seconds(retriever: Retriever, settings: Any, question: Text) -> float:
    start = time.perf_counter()
    retriever.search([question], settings)
    return time.perf_counter() - start
