"""Formats the memory forecast of `adaptgrit plan` as plain text for standard output."""

from typing import Any

from adaptgrit.sizes import GIB, format_size

_TITLES = {"contrastive": "contrast", "language": "SFT", "evaluation": "eval", "svd": "SVD"}


def format_plan(plan: dict[str, Any]) -> str:
    phases, on_gpu = plan["phases"].values(), plan["device"] == "cuda"
    rows = {part: [phase["parts"][part] for phase in phases] for part in plan["parts"]}
    rows["total"] = [phase["peak_bytes"] for phase in phases]
    if on_gpu:
        rows["on the host"] = [phase["host_bytes"] for phase in phases]
    lines = [f"{'GiB':<12}" + "".join(f"{_TITLES.get(name, name):>9}" for name in plan["phases"])]
    lines += [
        f"{name:<12}" + "".join(f"{size / GIB:>9.2f}" if size else f"{'-':>9}" for size in row)
        for name, row in rows.items()
    ]

    disk = ", ".join(f"{name} {format_size(size)}" for name, size in plan["disk_bytes"].items() if size)
    lines += ["", *(f"{each['label']}: {each['summary']}." for each in plan["passes"].values())]
    lines += [
        f"One step: {plan['step_tokens']:,} tokens, about {plan['step_flops'] / 1e12:,.1f} TFLOP.",
        f"Disk: {disk}.",
    ]
    if plan["num_processes"] > 1:
        sizes = ", ".join(f"{name} {format_size(size)}" for name, size in plan["step_exchange_bytes"].items() if size)
        lines.append(f"Figures are for each of {plan['num_processes']} processes, under --parallel {plan['parallel']}.")
        lines.append(f"Each receives in a step: {sizes}.")
    lines.append("")

    fits = plan["fits"] and plan["fits_host"]
    if fits:
        verdict = "It fits"
    elif plan["fits"]:
        verdict = "It fits the device, but not the host"
    else:
        verdict = "It does not fit"
    where = f"on {'a GPU' if on_gpu else 'the CPU'} in {plan['dtype']}"
    lines.append(f"{verdict}: {format_size(plan['peak_bytes'])} of {format_size(plan['limit_bytes'])}, {where}.")
    if on_gpu:
        limit = f", and has {format_size(plan['host_limit_bytes'])}" if plan["host_limit_bytes"] else ""
        merging = plan["phases"]["merging"]["host_bytes"]
        to_merge = f" to train ({format_size(merging)} to merge)" if merging > plan["host_bytes"] else ""
        lines.append(f"The host needs {format_size(plan['host_bytes'])}{to_merge}{limit}.")
    if plan["remedies"]:
        lines += ["Any one of these lines would make it fit:", *(f"  {flags}" for flags in plan["remedies"])]
    elif not fits:
        lines.append("No change of flags is enough. Use a smaller model, or more memory.")
    return "\n".join(lines)
