"""The order of examples, which a resumed run relies on, and its cost under heavy weights."""

import numpy as np
import pytest

from tests.dataset.support import numbered_chats, numbered_pairs
from tests.dataset.test_schedule import answers, flat, queries, texts


def shuffled(count, *identity):
    """Under the default seed. `identity` is: for pairs or not, the stream, and the stream's own numbers."""
    return np.random.RandomState([42, *identity]).permutation(count).tolist()


def test_mixed_sources_come_in_the_released_order(job_of):
    job = job_of(numbered_chats(3, "a"), numbered_chats(4, "b"), batch_size=3, source_weights=[2, 0.5])
    # The second epoch has the third and fourth pass of one source, and the second half of the other's first.
    pool = [f"a{n}" for number in (2, 3) for n in shuffled(3, 0, 0, 0, number)]
    pool += [f"b{n}" for n in shuffled(4, 0, 0, 1, 0)[2:]]
    assert flat(answers(job, epoch=1)) == [pool[place] for place in shuffled(8, 0, 1, 1)]


def test_unmixed_sources_come_in_the_released_order(job_of):
    job = job_of(numbered_pairs(7, "a"), numbered_pairs(3, "b"), batch_size=3)
    a, b = [f"aq{n}" for n in shuffled(7, 1, 0, 0, 0)], [f"bq{n}" for n in shuffled(3, 1, 0, 1, 0)]
    batches = [a[:3], a[3:5], a[5:], b]
    assert queries(job) == [batches[number] for number in shuffled(4, 1, 2, 0)]


def test_a_step_shuffles_only_the_pass_that_it_takes(job_of, monkeypatch):
    job, seeds, build = job_of(numbered_pairs(4), source_weights=[10_000]), [], np.random.RandomState
    monkeypatch.setattr(np.random, "RandomState", lambda seed: seeds.append(seed) or build(seed))
    taken = texts(job, job.schedule.batch(5000).batches["contrastive"].queries)
    # The other generator picks the passages.
    assert len(seeds) == 2
    assert taken == [f"q{n}" for n in shuffled(4, 1, 0, 0, 4999)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"source_weights": [1e12, 1]}, "an epoch of 4e+12 conversations"),
        ({"source_weights": [1e308, 1]}, "--source_weights make an epoch"),
        ({"source_weights": [1e-45, 1e-45]}, "an epoch has no example"),
        ({"num_train_epochs": 1e308, "batch_size": 2}, "more steps than can be counted"),
    ],
)
def test_an_absurd_epoch_is_refused(flags, cause, refused, write):
    assert cause in refused(*(write(f"{name}.jsonl", numbered_chats(4, name)) for name in "ab"), **flags)


def test_a_source_that_is_too_light_to_be_drawn_is_named(cli, weightless, write):
    paths = [write(f"{name}.jsonl", numbered_chats(4, name)) for name in "ab"]
    status, _, errors = cli("data", model=weightless, train_data=paths, source_weights=[1, 1e-45])
    assert status == 0
    assert "b.jsonl gives none of its conversations" in errors
