"""A rebuilt model is compared with the outputs that its checkpoint recorded."""

import dataclasses

import pytest

from adaptgrit.errors import RunError
from adaptgrit.runs.rebuilding import check_rebuilt
from tests.support.reference import start_run


def check_with_outputs_off_by(run, share):
    live = run.trainer.saver.live
    outputs = {name: (1 + share) * tensor for name, tensor in live.probes.trained.items()}
    check_rebuilt(run.model, dataclasses.replace(live, probes=dataclasses.replace(live.probes, trained=outputs)), "RUN")


def test_amplified_bf16_rounding_is_a_warning_and_more_is_an_error(flags, caplog):
    run = start_run(**flags, dtype="bf16")
    check_with_outputs_off_by(run, 0.03)
    assert "rebuilt" not in caplog.text
    check_with_outputs_off_by(run, 0.1)
    assert "more than bf16's usual rounding" in caplog.text
    with pytest.raises(RunError, match="beyond rounding"):
        check_with_outputs_off_by(run, 0.3)


def test_fp32_has_no_such_allowance(flags):
    with pytest.raises(RunError, match="beyond rounding"):
        check_with_outputs_off_by(start_run(**flags), 0.002)
