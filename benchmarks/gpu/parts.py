"""The parts of the GPU suite, the most valuable first. They are named here, and imported only by the worker.

- smoke, tests: The short selection of tests/gpu, and the rest.
- gradients: At 4 bits, every fast path is on, and at most twice as far from fp32's gradient as the plain path is.
- train: Four steps of 4-bit PiSSA lower the loss, a resume agrees with them, and the merge is verified.
- speed, profile: Tokens a second in QLoRA SFT on an 8B model, and one step's costliest kernels.
- parity: The same as `gradients`, for Llama and Mistral, at 4 and 16 bits, in bf16 and fp16.
- optimizers: A paged optimizer's state is really paged, also after a resume, and its updates match torch's AdamW.
- merge: A run that was trained on the GPU merges and verifies on the CPU.
- ranks: NCCL and FSDP2, with two ranks on one card.
- sft, contrastive: Speed beside the tuned peers, and as a share of the card's matmul throughput.
- forecast: The forecast is within 10% under caps of 24 GB and 16 GB, and the cap holds.
- longest: The longest sequence that the forecast allows in 24 GB trains.
- pissa: The start-up time of LoRA and of PiSSA.

No part oversubscribes managed memory, which can hang a card. A part that has passed is run again only with --again,
and one that has failed only once the source has changed.
"""

# Arguments of pytest. Such a part resumes at the test where it was stopped.
_RANKS = "tests/gpu/test_ranks.py"
TESTS = {
    "smoke": ["tests/gpu", "-m", "smoke"],
    "ranks": [_RANKS, "-m", "not smoke"],
    "tests": ["tests/gpu", "--ignore", _RANKS, "-m", "not smoke"],
}
# Functions of a `Scale` in this package. Such a part starts again if it was stopped.
MEASUREMENTS = {
    "gradients": "correctness:default_parity",
    "train": "correctness:train_resume_merge",
    "speed": "throughput:our_speed",
    "profile": "profiling:one_step",
    "parity": "correctness:parity",
    "optimizers": "correctness:optimizers",
    "merge": "correctness:merge_on_the_cpu",
    "sft": "throughput:sft",
    "contrastive": "throughput:contrastive",
    "forecast": "capacity:forecast",
    "longest": "capacity:longest_sequence",
    "pissa": "throughput:pissa_start",
}

# No part runs for longer than this at a time.
PART_SECONDS = 450
# With less, tests would hardly get past their imports.
LEAST_SECONDS = 60
# For stopping a part that is out of time.
STOP_SECONDS = 5
# For installing the pack and describing the machine.
SET_UP_SECONDS = 30
# The parts in order, with their budgets in seconds. These are estimates for an H100, which no card has confirmed.
# A measurement does not start with less.
VERDICT = {"smoke": 95, "gradients": 90, "train": 90, "speed": 110, "profile": 90}
PARTS = VERDICT | {
    "parity": 240,
    "optimizers": 120,
    "merge": 240,
    "ranks": LEAST_SECONDS,
    "tests": LEAST_SECONDS,
    "sft": PART_SECONDS,
    "contrastive": PART_SECONDS,
    "forecast": PART_SECONDS,
    "longest": 300,
    "pissa": 300,
}
VERDICT_SECONDS = SET_UP_SECONDS + sum(VERDICT.values()) + STOP_SECONDS * len(VERDICT)
# These run other trainers, which use more of CUDA than the simulated card has.
WITH_PEERS = ["sft", "contrastive"]
# These tell whether the CUDA path is correct. The rest tell how much fits, and how fast it is.
CORRECTNESS = ["smoke", "gradients", "train", "parity", "optimizers", "merge", "ranks", "tests"]
