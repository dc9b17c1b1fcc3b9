"""Rows that share a query, as class labels do, cost no more than in proportion to their number."""

import cProfile
import pstats
import tracemalloc

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import adaptgrit
from adaptgrit.config.files import resolve_train_config
from adaptgrit.dataset.loading import locate_data
from adaptgrit.model.base.pretrained import open_base
from adaptgrit.training.prepare import prepare_run
from tests.support import tiny


def labelled(count):
    return [{"query": f"label {number % 2}", "pos": [f"text {number}"]} for number in range(count)]


def count_calls(work, *arguments):
    with cProfile.Profile() as profile:
        work(*arguments)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("command", ["mine", "eval", "data"])
def test_calls_grow_in_proportion_to_the_rows(command, llama, tmp_path):
    work = {
        "mine": lambda count: adaptgrit.mine(llama, labelled(count), tmp_path / f"{count}.jsonl"),
        "eval": lambda count: adaptgrit.eval(llama, labelled(count)),
        "data": lambda count: adaptgrit.data(model=llama, train_data=labelled(count), eval_fraction=0.5),
    }[command]
    work(4)
    small, medium, large = (count_calls(work, count) for count in (10, 70, 130))
    assert large - medium < 1.5 * (medium - small)


def test_a_batch_of_labels_holds_no_list_of_matching_pairs(llama):
    config = resolve_train_config(
        None, {"model": llama, "train_data": labelled(600), "batch_size": 600}, output_dir="."
    )
    schedule = prepare_run(config, locate_data(config), open_base(str(llama))).schedule
    tracemalloc.start()
    try:
        batch = schedule.batch(1).batches["contrastive"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A row's two sequences take about a kilobyte, and its 299 other matches would take 8 bytes each at the least.
    assert peak < 600 * 2000
    for row, columns in batch.masked[::50]:
        alike = [other for other, query in enumerate(batch.queries) if query.key == batch.queries[row].key]
        assert sorted(columns) == sorted(batch.positives[other] for other in alike)
    assert len(batch.masked) == 600


def test_mining_looks_past_any_number_of_known_matches(trained, tmp_path):
    """Each titled copy of a positive is a match, and the farthest passages are the only negatives."""
    reference = SentenceTransformer(str(trained / "merged"), device="cpu")
    cosines = reference.encode_document(tiny.WORDS) @ reference.encode_query("which")
    ranked = [tiny.WORDS[number] for number in np.argsort(-cosines)]
    texts = [f"{title} {' '.join([ranked[0]] * 20)}" for title in range(150)] + ranked[-3:]
    corpus = tiny.write_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in texts])
    rows = [{"query": "which", "pos": [ranked[0]]}]
    mined = adaptgrit.mine(trained, rows, tmp_path / "mined.jsonl", corpus=corpus, num_negatives=3, range_max=3)
    assert tiny.read_jsonl(mined)[0]["neg"] == ranked[-3:]
