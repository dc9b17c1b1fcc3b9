"""The results that the commands return. Each can be used as a path to the folder that was written."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Verdict = Literal["verified", "cannot tell", "another model"]

# With fewer, the interval of nDCG@10 is several points wide, and the bootstrap understates it.
FEWEST_QUERIES = 100
DEFAULT_WRONG_ABSTENTION = 0.05
# A threshold rests on at least this many held-out questions that score below it.
_FEWEST_REFUSED = 2
# Model-written questions borrow their passages' words. A threshold fitted on them refused two to four times as many
# of XQuAD's real questions as it stated, so their confidences are multiplied by this.
MODEL_WRITTEN_MARGIN = 4
CALIBRATE_COMMAND = "adaptgrit eval MODEL --eval_data QUESTIONS --calibrate"
# With fewer, the first ten hold so much of the collection that guessing scores well.
_FEWEST_PASSAGES = 30


@dataclass(frozen=True, kw_only=True)
class _WrittenFolder:
    output_dir: Path

    def __fspath__(self) -> str:
        return str(self.output_dir)


@dataclass(frozen=True, kw_only=True)
class GgufResult:
    """A GGUF file, and how llama-server's results with it compare with the merged model's.

    `cosines` has the lowest cosine for each kind of text. `chat` has the share of greedy tokens that are the "same
    token", and the mean "KL divergence". Each is empty if llama-server does not serve that skill.
    """

    path: Path
    num_bytes: int
    cosines: dict[str, float]
    chat: dict[str, float]
    has_modelfile: bool


@dataclass(frozen=True, kw_only=True)
class MergeResult(_WrittenFolder):
    """The folder that `merge` wrote, and the outcome of verifying it against the reference outputs.

    `deviation` is the relative distance between the merged and the trained model's outputs. `training_change` is the
    same distance between the untrained and the trained model's. Both have the keys "logits" and "embeddings", where
    these apply. The trained model multiplies densely, as other tools do. If its steps ran in int8, `int8_gap` is the
    distance of their outputs from it.

    `verified` means that the deviation is within rounding error, and far smaller than the training change. If it is
    false, `verdict` says why: "cannot tell" if rounding error hides the change, and "another model" if a quantised run
    was merged into the original base. A merge that is found to be wrong raises `RunError` instead.

    `serving` is the part of the model card that shows how to use the folder.
    """

    deviation: dict[str, float]
    training_change: dict[str, float]
    verified: bool
    serving: str
    verdict: Verdict = "verified"
    gguf: GgufResult | None = None
    int8_gap: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrainResult(_WrittenFolder):
    """A finished training run.

    `before` and `after` hold the evaluation metrics on the held-out rows, if there were any. `best_checkpoint` is the
    checkpoint that evaluated best, and `best` has its metrics. Loading the run folder itself gives the newest
    checkpoint, unless `load_best_model_at_end` is set.

    `findings` has what `train` prints beside those metrics. Its "retrieval" gives nDCG@10 before, after and for BM25,
    with intervals, and the queries that got worse. Its "calibration" says what reranking adds, and how well `ask` will
    abstain. Its "chat_loss" is that of a few built-in chats. Its "chat" adds the KL from the starting model and from
    the base, and how many replies end or loop. Its "task" has the score of `match`, with its paired change, and its
    "tuning" the trials of `tune`. Its "notes" say what all this means. Its "verdict" is "better", "worse", "chat
    suffered", "cannot tell", "lower loss" or "not measured".
    """

    num_steps: int
    before: dict[str, float]
    after: dict[str, float]
    best_checkpoint: Path | None = None
    best: dict[str, float] = field(default_factory=dict)
    merged: MergeResult | None = None
    findings: dict[str, Any] = field(default_factory=dict)


def judge_size(num_queries: int, num_passages: int) -> str | None:
    """Return a note if so few held-out queries or passages cannot rank models."""
    sizes = (num_queries, FEWEST_QUERIES, "queries"), (num_passages, _FEWEST_PASSAGES, "passages")
    too_few = " and ".join(f"{fewest} {kind}" for count, fewest, kind in sizes if count < fewest)
    return f"The held-out set is too small to tell models apart. Hold out at least {too_few}." if too_few else None


def judge_calibration(found: Mapping[str, Any] | None) -> list[str]:
    """Say what a `Calibration.summary` means for `ask` and `serve`. None stands for no calibration."""
    num_questions, is_model_written = (found["num_questions"], found["model_written"]) if found else (0, False)
    needed = questions_needed(DEFAULT_WRONG_ABSTENTION, is_model_written)
    too_few = (
        f"`ask` will not abstain by score: that takes {needed} held-out questions, and there are "
        f"{num_questions or 'too few'}. Trained rows, conversations and spans of passages do not count."
    )
    if not found:
        return [too_few]
    default = {
        True: "so `ask` reranks",
        False: "so `ask` does not rerank",
        None: "which does not decide whether `ask` reranks",
    }[found["favours_reranking"]]
    gain = f"{found['rerank_gain']:+.3f} (standard error {found['rerank_error']:.3f})"
    notes = [f"Reranking by late interaction changes the single vector's nDCG@10 by {gain}, {default}."]
    if found["wrong_abstention"] is None:
        return [*notes, too_few]
    notes.append(
        f"`ask` is calibrated on {num_questions:,} questions to refuse {found['wrong_abstention']:.0%} of those that "
        f"have an answer. With their passages removed, it refuses {found['right_abstention']:.0%} of them."
    )
    if found["right_abstention"] < 0.5:
        notes[-1] += " So expect it to answer most questions on this subject that your corpus cannot answer."
    if is_model_written:
        notes.append(
            "These questions are model-written, and match better than real ones, so the threshold is set lower to "
            f"keep that rate on real ones. Real questions give a better threshold: `{CALIBRATE_COMMAND}`."
        )
    return notes


def questions_needed(wrong_abstention: float, is_model_written: bool) -> int:
    """Return the fewest held-out questions that can calibrate this rate of wrong abstentions."""
    factor = MODEL_WRITTEN_MARGIN if is_model_written else _FEWEST_REFUSED
    return math.ceil(round(factor / wrong_abstention, 6)) - 1
