"""The 70B preset on 2 to 256 GPUs, by forecast: memory on each, and the bytes that each receives in a step."""

import tempfile

import adaptgrit
from adaptgrit.utils.sizes import GIB
from benchmarks.harness import print_header, print_row
from benchmarks.synthetic import config_of

CASES = ((2, "38GiB"), (2, "78GiB"), (8, "22GiB"), (8, "78GiB"), (64, "78GiB"), (256, "22GiB"), (256, "78GiB"))


def main() -> None:
    print_header("GPUs", "Limit", "Parallel", "Fits", "Peak, GiB", "Receives: gradients", "vectors", "weights")
    with tempfile.TemporaryDirectory() as folder:
        config_of("llama-3.1-70b").save_pretrained(folder)
        for count, limit in CASES:
            plan = adaptgrit.plan(
                config="llama-3.1-70b", model=folder, dtype="bf16", max_memory=limit, num_processes=count
            )
            sizes = (plan["peak_bytes"], *plan["step_exchange_bytes"].values())
            print_row([count, limit, plan["parallel"], plan["fits"], *(f"{size / GIB:,.2f}" for size in sizes)])


if __name__ == "__main__":
    main()
