"""The parts of the GPU suite, the most valuable first. They are named here, and imported only by the worker."""

# Arguments of pytest. Such a part resumes at the test where it was stopped.
_RANKS = "tests/gpu/test_ranks.py"
TESTS = {
    "smoke": ["tests/gpu", "-m", "smoke"],
    "ranks": [_RANKS, "-m", "not smoke"],
    "tests": ["tests/gpu", "--ignore", _RANKS, "-m", "not smoke"],
}
# Functions of a `Scale` in this package. Such a part starts again if it was stopped.
MEASUREMENTS = {
    "parity": "correctness:parity",
    "optimizers": "correctness:optimizers",
    "merge": "correctness:merge_on_the_cpu",
    "forecast": "capacity:forecast",
    "longest": "capacity:longest_sequence",
    "pissa": "throughput:pissa_start",
    "sft": "throughput:sft",
    "profile": "profiling:one_step",
    "contrastive": "throughput:contrastive",
}
# These tell whether the CUDA path is correct. The rest tell how much fits, and how fast it is.
FIRST_VERDICT = ["smoke", "parity", "optimizers", "merge", "ranks", "tests"]
PARTS = FIRST_VERDICT + [name for name in MEASUREMENTS if name not in FIRST_VERDICT]
