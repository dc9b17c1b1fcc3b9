"""The smallest changes that would make a job fit."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from adaptgrit.backends.devices import half_dtype, pick_device
from adaptgrit.config.flags import with_values
from adaptgrit.errors import InputError
from adaptgrit.model.spec import ModelSpec
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.forecast import Forecast, Planner
from adaptgrit.sizes import format_size

_SHORTEST = 128
_LOWEST_RANK = 8


def find_remedies(planner: Planner) -> list[str]:
    """Return sets of flags, each of which makes the job fit. Those that cost least in quality come first."""
    ladders = [steps for steps in _ladders(planner) if steps]
    alone = [found for steps in ladders if (found := _first_that_fits(planner, {}, steps))]
    if alone:
        return [_as_flags(changes) for changes in alone]
    taken: dict[str, Any] = {}
    for steps in ladders:
        if found := _first_that_fits(planner, taken, steps):
            needless = [name for name in found if _fits(planner, {k: v for k, v in found.items() if k != name})]
            return [_as_flags({name: value for name, value in found.items() if name not in needless[:1]})]
        taken |= steps[-1]
    return []


def refuse_unless_it_fits(planner: Planner, forecast: Forecast) -> None:
    if forecast.fits and forecast.fits_host:
        return
    machine = planner.machine
    needed, limit, where = forecast.peak_bytes, machine.memory, "GPU memory" if machine.is_gpu else "memory"
    if forecast.fits:
        needed, limit, where = forecast.host_bytes, machine.host_memory or 0, "host memory"
    remedies = find_remedies(planner)
    advice = f"It would fit with {', or with '.join(remedies)}" if remedies else "Use a smaller model, or more memory"
    if planner.workload.held_out and _fits_without_held_out(planner):
        advice += "; fewer held-out rows would do too"
    raise InputError(
        f"the run needs at least {format_size(needed)} of {where}, and {format_size(limit)} is available.\n"
        f"{advice}; `adaptgrit plan` shows the items."
    )


def _fits_without_held_out(planner: Planner) -> bool:
    return dataclasses.replace(planner, workload=dataclasses.replace(planner.workload, held_out={})).can_fit()


def _ladders(planner: Planner) -> Iterator[list[dict[str, Any]]]:
    """Yield, for each kind of change that applies, its steps from the mildest to the strongest."""
    config, machine, workload = planner.config, planner.machine, planner.workload
    if config.memory.micro_batch_tokens:
        yield [{"micro_batch_tokens": None}]
    if machine.num_devices > 1 and not planner.shards:
        yield [{"parallel": "shard"}]
    if machine.is_gpu and config.base.dtype == "fp32":
        yield [{"dtype": half_dtype(pick_device())}]
    if "8bit" not in config.optimizer.optim:
        yield [{"optim": "paged_adamw_8bit"}]
    if config.base.bits != 4:
        yield [{"bits": 4}]
    if not config.adapter.init_from:
        yield [{"lora_r": rank} for rank in _halvings(config.adapter.lora_r, _LOWEST_RANK)]
    longest: dict[str, int] = {}
    for name, load in workload.loads.items():
        for flag in workload.objectives[name].length_flags:
            longest[flag] = max(longest.get(flag, 0), min(getattr(config.batch, flag), load.longest))
    yield [
        {flag: length for flag, present in longest.items() if present > length}
        for length in _halvings(max(longest.values()), _SHORTEST)
    ]


def _halvings(value: int, floor: int) -> list[int]:
    """Return the powers of two below `value`, down to `floor`."""
    return [2**power for power in range((value - 1).bit_length() - 1, 0, -1) if 2**power >= floor]


def _first_that_fits(planner: Planner, taken: dict[str, Any], steps: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the changes `taken` so far plus the mildest of `steps` that fits, or None if even the last does not."""
    if not _fits(planner, taken | steps[-1]):
        return None
    return next(taken | step for step in steps if step is steps[-1] or _fits(planner, taken | step))


def _fits(planner: Planner, changes: dict[str, Any]) -> bool:
    config = with_values(planner.config, **changes)
    same_model = (config.base, config.adapter) == (planner.config.base, planner.config.adapter)
    costs = planner.costs
    if not same_model:
        costs = ModelCosts(ModelSpec.of_run(config, costs.base), costs.backend)
    changed = dataclasses.replace(
        planner, costs=costs, config=config, workload=planner.workload.truncated_to(config.batch)
    )
    return changed.with_parallelism().can_fit()


def _as_flags(changes: dict[str, Any]) -> str:
    return " ".join(f"--{name} {'auto' if value is None else value}" for name, value in changes.items())
