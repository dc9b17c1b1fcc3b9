"""The table of commands, with each one's settings class and `--help` text."""

from dataclasses import dataclass

from adaptgrit.config.inference import AskConfig, EmbedConfig, EvalConfig, GenerateConfig, MineConfig
from adaptgrit.config.serving import ServeConfig
from adaptgrit.config.settings import MergeConfig, TrainConfig
from adaptgrit.config.synthesis import SynthesizeConfig


@dataclass(frozen=True)
class Command:
    """A subcommand. `settings` is the dataclass that declares its flags, and `has_json` gives it a `--json` flag."""

    summary: str
    usage: str
    settings: type
    examples: tuple[str, ...]
    has_json: bool = False


# The flags of `train`, `plan` and `data` that --help lists first.
COMMON_TRAIN_FLAGS = (
    *("model", "train_data", "output_dir", "eval_data", "eval_fraction", "bits", "batch_size", "num_train_epochs"),
    *("learning_rate", "init_from", "resume"),
)


@dataclass(frozen=True)
class _NoFlags:
    pass


COMMANDS = {
    "train": Command(
        "train adapters",
        "[--config FILE] [flags]",
        TrainConfig,
        (
            "--config quickstart",
            "--model MODEL --bits 4 --init pissa --train_data pairs.jsonl chats.jsonl --output_dir run",
            "--output_dir run --resume",
        ),
        has_json=True,
    ),
    "merge": Command(
        "merge adapters into dense weights, and verify them",
        "RUN --output_dir DIR [flags]",
        MergeConfig,
        ("run --output_dir merged", "run --output_dir merged --gguf Q8_0 --llama_cpp ~/llama.cpp"),
    ),
    "plan": Command(
        "forecast memory, from config.json alone",
        "[train's flags]",
        TrainConfig,
        ("--config mistral-7b-unified --dtype bf16 --max_memory 24GiB",),
        has_json=True,
    ),
    "data": Command("show what would be trained on", "[train's flags]", TrainConfig, ("--config quickstart",), True),
    "eval": Command(
        "evaluate models side by side, with confidence intervals and a BM25 baseline",
        "MODEL [MODEL ...] --eval_data SOURCE [flags]",
        EvalConfig,
        ("base run --eval_data heldout.jsonl", "run --eval_data gsm8k.jsonl --mode generative --match number"),
        has_json=True,
    ),
    "embed": Command(
        "write an embedding for each line, row or passage of a document",
        "MODEL --input PATH --output FILE.npy [flags]",
        EmbedConfig,
        ("merged --input passages.txt --output passages.npy",),
    ),
    "generate": Command(
        "answer a prompt, or a file of them",
        "MODEL (--prompt TEXT | --input PATH [--output FILE]) [flags]",
        GenerateConfig,
        ('merged --prompt "Why does bread rise?"', "merged --input prompts.txt --output replies.jsonl"),
    ),
    "ask": Command(
        "retrieve passages, and answer from them",
        "MODEL --corpus PATH --prompt TEXT [flags]",
        AskConfig,
        ('merged --corpus passages.txt --prompt "Why does bread rise?"',),
        has_json=True,
    ),
    "serve": Command(
        "serve chat, embeddings and answers with sources, in OpenAI's API",
        "MODEL [--host ADDRESS] [--port N] [--api_key KEY] [--corpus PATH] [flags]",
        ServeConfig,
        ("merged", "run --corpus manuals --port 8080"),
    ),
    "mine": Command(
        "add hard negatives to pairs",
        "MODEL --train_data SOURCE --output FILE [flags]",
        MineConfig,
        ("merged --train_data pairs.jsonl --output mined.jsonl --margin 0.02",),
    ),
    "synthesize": Command(
        "write questions and answers from documents",
        "MODEL --documents PATH [PATH ...] --output FILE [flags]",
        SynthesizeConfig,
        (
            "HuggingFaceTB/SmolLM2-1.7B-Instruct --documents manuals --output rows.jsonl",
            "NAME --endpoint http://localhost:8080/v1 --documents manuals --output rows.jsonl",
        ),
        has_json=True,
    ),
    "env": Command("show versions and devices, for a bug report", "[--json]", _NoFlags, ("",), has_json=True),
}
