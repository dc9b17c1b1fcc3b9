"""Shared prefixes on a GPU, against stock PEFT on the CPU."""

import pytest

from adaptgrit.objectives.runner import MicrobatchPlan
from tests.gpu.test_training import TOLERANCE
from tests.objectives.test_shared_prefixes import rows_with_prefixes, tokens_run
from tests.support.reference import (
    PlainModel,
    compute_gradients,
    distance,
    disturb_adapters,
    gradients_of,
    load_stock,
    start_run,
)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_shared_prefixes_give_stock_pefts_gradient(family, half, model_of, flags):
    base = model_of(family)
    run = start_run(**flags | {"model": base, "train_data": rows_with_prefixes(), "batch_size": 8}, dtype=half)
    run.scaler.scale = 1.0
    disturb_adapters(run)
    plain = PlainModel(load_stock(base), base, run)
    expected, batch = plain.gradients(plain.loss_gen(rows_with_prefixes())), run.schedule.batch(1)
    counts = tokens_run(run.model)
    for plan in (MicrobatchPlan(10_000), MicrobatchPlan(10_000, "blocks")):
        run.memory.plans = {"sft": plan}
        counts.clear()
        compute_gradients(run, batch)
        assert sum(counts) < 0.7 * batch.num_tokens
        assert distance(gradients_of(run), expected) < TOLERANCE[half]
