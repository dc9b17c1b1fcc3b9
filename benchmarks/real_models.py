"""Real models at --bits 4 --dtype bf16, as a GPU runs them. It downloads the models.

`untrained` sets a run's own retrieval on the quickstart's rows, before any step, beside three attention patterns on the
same quantised weights. `trained` runs the main job on Banking77 and Taskmaster from the command line: it trains with
PiSSA, stops, resumes and merges. Stock sentence-transformers scores the merge.
"""

import argparse
import json
import logging
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer

from adaptgrit.config.files import PRESETS, resolve_train_config
from adaptgrit.system.devices import backend_of, pick_device
from adaptgrit.training.set_up import set_up_trainer
from adaptgrit.training.trainer import Trainer
from adaptgrit.utils.sizes import GIB
from benchmarks.data import GRANITE, SMOL, Rows, read_test_rows
from benchmarks.harness import isolated, judge, print_header, print_row, read_rows

MAX_SHORTFALL = 0.05
_PATTERNS = ("bidirectional", "causal", "exact sink")
# As many pairs and dialogues as make 50 steps.
_NUM_ROWS, _STOP_AFTER_STEP = ("1600", "400"), 25


@dataclass(frozen=True)
class Untrained:
    sink_token: str | None
    num_changed_blocks: int
    ndcg: float
    # By attention pattern, without the sink's change.
    ndcg_of_patterns: dict[str, float]


def ndcg_of(embed: Callable[[list[str]], torch.Tensor], rows: Rows) -> float:
    """Return nDCG@10 on pairs that each have one relevant passage."""
    passages = list(dict.fromkeys(row["pos"][0] for row in rows))
    cosines = embed([row["query"] for row in rows]).cpu() @ embed(passages).cpu().T
    own = torch.tensor([passages.index(row["pos"][0]) for row in rows])
    ranks = (cosines >= cosines.gather(1, own[:, None])).sum(1)
    return float(((ranks <= 10) / torch.log2(ranks + 1)).mean())


@torch.no_grad()
def masked_vectors(decoder: Any, texts: list[list[int]], pattern: str) -> torch.Tensor:
    """Return mean-pooled vectors from transformers' own attention, under an explicit mask."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    is_real = torch.arange(ids.shape[1]) < torch.tensor([len(text) for text in texts])[:, None]
    visible = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool)
    if pattern == "causal":
        visible = visible.tril()
    if pattern == "exact sink":
        visible[0, 1:] = False
    mask = (visible & is_real[:, None, None, :]).to(decoder.device)
    states = decoder(input_ids=ids.to(decoder.device), attention_mask=mask, use_cache=False).last_hidden_state
    return F.normalize((states.float().cpu() * is_real[..., None]).sum(1))


def score_untrained(trainer: Trainer) -> Untrained:
    """Score a trainer that has taken no step. The model is left as it was."""
    model, changes = trainer.module.model, trainer.module.adapters.fixed_changes
    tokenizer, token = trainer.validator.sampler.base.tokenizer, trainer.saver.live.manifest.sink_token
    decoder = model.unpacked_lm().get_decoder()

    def score(pattern: str) -> float:
        def embed(texts: list[str]) -> torch.Tensor:
            return masked_vectors(decoder, tokenizer([(token or "") + text for text in texts]).input_ids, pattern)

        return ndcg_of(embed, read_rows(PRESETS / "quickstart" / "heldout_pairs.jsonl"))

    own = score("causal" if model.embeds_causally else "bidirectional")
    kept = [change.b.clone() for change in changes.values()]
    for change in changes.values():
        change.b.zero_()
    patterns = {pattern: score(pattern) for pattern in _PATTERNS}
    for change, values in zip(changes.values(), kept, strict=True):
        change.b.copy_(values)
    return Untrained(token, len(changes), own, patterns)


def measure_untrained(model: str, init: str) -> Untrained:
    # The run's own lines say which fast paths are on, and how each sink token fared.
    logging.basicConfig(format="%(message)s")
    for name in ("adaptgrit.model.sink.search", "adaptgrit.model.fastpaths"):
        logging.getLogger(name).setLevel(logging.DEBUG)
    device = pick_device()
    with tempfile.TemporaryDirectory() as folder, backend_of(device).training(device):
        flags = {"model": model, "init": init, "dtype": "bf16", "output_dir": folder}
        return score_untrained(set_up_trainer(resolve_train_config("quickstart", flags)))


def run_main_job(model: str, data: Path, folder: Path) -> dict[str, Any]:
    """Train with a stop half way, resume, and merge, each by the command line.

    Returns what `train --json` prints, with the forecast of `plan` as "forecast_bytes".
    """
    command, run = [sys.executable, "-m", "adaptgrit"], folder / "run"
    sources = [data / "banking77", data / "taskmaster"]
    flags = ["--json", "--model", model, "--init", "pissa", "--bits", "4", "--dtype", "bf16", "--output_dir", run]
    flags += ["--train_data", *(source / "train.jsonl" for source in sources), "--source_max_rows", *_NUM_ROWS]
    flags += ["--eval_data", *(source / "test.jsonl" for source in sources)]
    with subprocess.Popen([*command, "train", *flags], stderr=subprocess.PIPE, text=True) as first:
        assert first.stderr
        for line in first.stderr:
            sys.stderr.write(line)
            if line.startswith(f"step {_STOP_AFTER_STEP}/"):
                first.send_signal(signal.SIGTERM)
    if first.returncode != 128 + signal.SIGTERM:
        raise SystemExit("The run was not stopped half way.")
    result = json.loads(subprocess.check_output([*command, "train", *flags, "--resume"]))
    subprocess.run([*command, "merge", run, "--output_dir", folder / "merged"], check=True, stdout=sys.stderr)
    plan = json.loads(subprocess.check_output([*command, "plan", *flags, "--trial", "false"]))
    return result | {"forecast_bytes": plan["peak_bytes"]}


def score_merged(folder: Path, rows: Rows) -> float:
    encoder = SentenceTransformer(str(folder))
    return ndcg_of(lambda texts: encoder.encode(texts, convert_to_tensor=True).float(), rows)


def show_untrained(models: list[str], init: str) -> dict[str, bool]:
    print_header("Model", "Sink token", "Blocks changed", "The run's", *map(str.capitalize, _PATTERNS))
    targets = {}
    for model in models:
        found = isolated(measure_untrained, model, init)
        scores = (f"{score:.3f}" for score in (found.ndcg, *found.ndcg_of_patterns.values()))
        print_row([Path(model).name, f"`{found.sink_token}`", found.num_changed_blocks, *scores])
        shortfall = max(found.ndcg_of_patterns.values()) - found.ndcg
        targets[f"{model}: {shortfall:.3f} behind the best pattern"] = shortfall <= MAX_SHORTFALL
    return targets


def show_trained(models: list[str], data: Path, parent: Path) -> dict[str, bool]:
    print_header("Model", "nDCG@10", "Merged", "Reply loss", "Chat loss", "Peak GiB", "Forecast", "Minutes in all")
    targets = {}
    parent.mkdir(parents=True, exist_ok=True)
    for model in models:
        folder, start = Path(tempfile.mkdtemp(prefix=f"{Path(model).name}-", dir=parent)), time.monotonic()
        result = run_main_job(model, data, folder)
        minutes = (time.monotonic() - start) / 60
        ndcg, loss = (
            f"{result['before'][name]:.3f} to {result['after'][name]:.3f}" for name in ("ndcg@10", "loss_gen")
        )
        merged = isolated(score_merged, folder / "merged", read_test_rows(data, "banking77"))
        chat, verdict = result["findings"]["chat"], result["findings"]["verdict"]
        chat_rise = chat["after"]["loss"] / chat["before"]["loss"] - 1
        peak = max(line.get("peak_memory_bytes", 0) for line in read_rows(folder / "run" / "metrics.jsonl"))
        sizes = (f"{size / GIB:.2f}" for size in (peak, result["forecast_bytes"]))
        print_row([Path(model).name, ndcg, f"{merged:.3f}", loss, f"{chat_rise:+.1%}", *sizes, f"{minutes:.1f}"])
        targets[f"{model}: the verdict is {verdict!r}"] = verdict == "better"
        record = json.loads((folder / "merged" / "adaptgrit_merge.json").read_bytes())
        targets[f"{model}: the merge is verified"] = record["verdict"] == "verified"
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = parser.add_subparsers(dest="table", required=True)
    untrained, trained = tables.add_parser("untrained"), tables.add_parser("trained")
    untrained.add_argument("--init", default="pissa")
    trained.add_argument("data", type=Path, metavar="DATA")
    trained.add_argument("--output_dir", type=Path, default=Path("build/real-models"), help="for the runs and merges")
    for table in (untrained, trained):
        table.add_argument("--models", nargs="+", default=[SMOL, GRANITE])
    arguments = parser.parse_args()
    if arguments.table == "untrained":
        judge(show_untrained(arguments.models, arguments.init))
    judge(show_trained(arguments.models, arguments.data, arguments.output_dir))


if __name__ == "__main__":
    main()
