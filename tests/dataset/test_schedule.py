"""Which examples each step takes."""

from collections import Counter
from types import SimpleNamespace

import pytest

from adaptgrit.dataset.samplers import Schedule
from adaptgrit.utils.errors import InputError
from tests.dataset.support import decode, numbered_chats, numbered_pairs, pair, replies


def texts(job, sequences):
    return [decode(job.data.encoder, tokens.ids).removeprefix("<s>") for tokens in sequences]


def epoch_steps(job, epoch=0):
    return range(epoch * job.schedule.steps_per_epoch + 1, (epoch + 1) * job.schedule.steps_per_epoch + 1)


def queries(job, epoch=0):
    return [texts(job, job.schedule.batch(step).batches["contrastive"].queries) for step in epoch_steps(job, epoch)]


def answers(job, epoch=0):
    found = (replies(job.data.encoder, job.schedule.batch(n).batches["sft"].sequences) for n in epoch_steps(job, epoch))
    return [[text.removesuffix("<|im_end|>") for text in batch] for batch in found]


def flat(batches):
    return [item for batch in batches for item in batch]


def names(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def test_a_step_depends_on_the_seed_and_its_number_alone(job_of):
    rows = [{"query": f"q{n}", "pos": names(f"p{n}.", 3), "neg": names(f"n{n}.", 5)} for n in range(9)]

    def plans(steps, **flags):
        job = job_of(rows, numbered_chats(7), batch_size=4, **flags)
        found = {step: job.schedule.batch(step) for step in steps}
        return {
            n: texts(
                job,
                p.batches["contrastive"].queries + p.batches["contrastive"].passages + p.batches["sft"].sequences,
            )
            for n, p in found.items()
        }

    steps = range(1, 10)
    assert plans(steps) == plans(reversed(steps), max_steps=50, micro_batch_tokens=16)
    assert plans(steps) != plans(steps, seed=1)


@pytest.mark.parametrize(("count", "sizes"), [(8, [4, 4]), (10, [4, 4, 2]), (9, [4, 3, 2]), (3, [3])])
def test_an_epoch_holds_every_pair_once_and_none_alone(count, sizes, job_of):
    job = job_of(numbered_pairs(count), batch_size=4)
    for epoch in range(3):
        assert [len(batch) for batch in queries(job, epoch)] == sizes
        assert sorted(flat(queries(job, epoch))) == names("q", count)
    assert queries(job, 0) != queries(job, 1)


def test_an_epoch_is_a_pass_of_the_objective_that_needs_more_steps(job_of):
    job = job_of(numbered_pairs(3), numbered_chats(9), batch_size=8, generative_batch_size=2, num_train_epochs=1.5)
    assert (job.schedule.steps_per_epoch, job.schedule.num_steps) == (5, 8)
    assert sorted(flat(answers(job))) == names("", 9)
    assert [sorted(batch) for batch in queries(job)] == [names("q", 3)] * 5


def test_a_contrastive_batch_has_one_source_unless_mixed(job_of):
    sources = numbered_pairs(10, "a"), numbered_pairs(6, "b")
    for mixes, most in ((False, 1), (True, 2)):
        batches = queries(job_of(*sources, batch_size=4, mix_sources=mixes))
        assert max(len({query[0] for query in batch}) for batch in batches) == most
        assert sorted(flat(batches)) == names("aq", 10) + names("bq", 6)


def test_weights_are_passes_per_epoch(job_of):
    job = job_of(numbered_pairs(4, "a"), numbered_pairs(8, "b"), batch_size=2, source_weights=[3, 0.5])
    assert Counter(query[0] for query in flat(queries(job))) == {"a": 12, "b": 4}
    two_epochs = Counter(flat(queries(job) + queries(job, 1)))
    assert two_epochs == dict.fromkeys(names("aq", 4), 6) | dict.fromkeys(names("bq", 8), 1)
    job = job_of(numbered_chats(4, "a"), numbered_chats(8, "b"), batch_size=5, source_weights=[2, 0.25])
    assert Counter(answer[0] for answer in flat(answers(job))) == {"a": 8, "b": 2}


def test_the_lightest_source_still_gives_a_query_a_negative(job_of):
    job = job_of(numbered_pairs(4, "a"), numbered_pairs(8, "b"), batch_size=4, source_weights=[1, 0.01])
    assert sorted(map(len, queries(job))) == [2, 4]


def test_a_cap_keeps_the_same_random_rows_in_every_epoch(job_of, dump):
    sources, flags = (numbered_pairs(50, "a"), numbered_pairs(6, "b")), {"source_max_rows": [5, 0]}
    job = job_of(*sources, **flags)
    kept = sorted(flat(queries(job)))
    assert Counter(query[0] for query in kept) == {"a": 5, "b": 6}
    assert kept[:5] != names("aq", 5)
    assert kept == sorted(flat(queries(job, 1))) == sorted(row["query"] for row in dump(*sources, **flags))


def test_passages_are_distinct_and_known_positives_masked_across_rows(job_of):
    rows = [pair("q", "one"), pair("q", "two"), pair("r", "one", "three"), pair("s", "three", "two")]
    job = job_of(rows)
    batch = job.schedule.batch(1).batches["contrastive"]
    asked, passages = texts(job, batch.queries), texts(job, batch.passages)
    assert sorted(passages) == ["one", "three", "two"]
    positives = [(query, passages[column]) for query, column in zip(asked, batch.positives, strict=True)]
    assert sorted(positives) == [("q", "one"), ("q", "two"), ("r", "one"), ("s", "three")]
    masked = [(*positives[row], sorted(passages[column] for column in columns)) for row, columns in batch.masked]
    assert sorted(masked) == [("q", "one", ["one", "two"]), ("q", "two", ["one", "two"])]


def test_hard_negatives_are_limited_by_the_group_and_never_a_known_positive(job_of):
    sources = [pair("q", "p", "known", "n0", "n1", "n2")], [pair("q", "known", "n0")]
    job = job_of(*sources, train_group_size=3)
    batches = [texts(job, job.schedule.batch(step).batches["contrastive"].passages) for step in range(1, 41)]
    assert {len(batch) for batch in batches if batch[0] == "p"} == {3}
    assert {text for batch in batches if batch[0] == "p" for text in batch[1:]} == {"n0", "n1", "n2"}


@pytest.mark.parametrize(
    ("sources", "flags", "remedy"),
    [
        ([[pair("q", "p")]], {}, "add pairs with other passages"),
        ([[pair("q", "p"), pair("r", "p")]], {}, "add pairs with other passages"),
        ([[pair("q", "p"), pair("q", "r")]], {}, "add pairs with other passages"),
        ([[pair("q", "p", "n")]], {"train_group_size": 1}, "keep --train_group_size above 1"),
        ([numbered_pairs(4)], {"batch_size": 1}, "raise --batch_size"),
        ([[pair("q", "p", "p"), pair("r", "s")]], {"batch_size": 1}, "raise --batch_size"),
        ([numbered_pairs(4), [pair("q", "p")]], {}, "pass --mix_sources"),
    ],
)
def test_data_without_negatives_is_refused(sources, flags, remedy, job_of):
    with pytest.raises(InputError, match=f"loss would always be 0.\n.*{remedy}"):
        job_of(*sources, **flags).schedule.check()


@pytest.mark.parametrize(
    ("sources", "flags"),
    [
        ([[pair("q", "p", "n")]], {"batch_size": 1}),
        ([[pair("q", "p")], [pair("r", "s")]], {"mix_sources": True}),
        ([[pair("q", "p")] * 1500 + [pair("r", "s")]], {"batch_size": 1501}),
    ],
)
def test_one_negative_anywhere_is_enough(sources, flags, job_of):
    schedule = job_of(*sources, **flags).schedule
    schedule.check()
    assert len(schedule.batch(1).batches["contrastive"].passages) == 2


@pytest.mark.parametrize("every", [None, 1, 4, 6, 99])
@pytest.mark.parametrize("each_epoch", [False, True])
def test_the_count_of_due_steps_is_what_walking_through_them_finds(every, each_epoch):
    for last in (1, 24, 25):
        schedule = Schedule({"sft": SimpleNamespace(steps_per_epoch=6)}, SimpleNamespace(max_steps=last))
        for first in range(1, last + 1):
            walked = sum(schedule.is_due(step, every, each_epoch) for step in range(first, last))
            assert schedule.num_due_from(first, every, each_epoch) == walked + 1
