"""The flags of `train` and `merge`. The parser, the YAML reader and the Python functions all read these classes.

A section class's docstring is its title in --help and docs/flags.md. A required flag's help text also completes the
error message "Give ...".
"""

import re
from dataclasses import InitVar, dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, cast

from adaptgrit.config.flags import (
    BELOW_ONE,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    InMemory,
    Range,
    between,
    build,
    convert_values,
    flag,
    flatten,
)
from adaptgrit.config.scoring import FUNCTION_METRIC, Criterion, Match, is_code, match_flag, metrics_of
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.sizes import parse_size

if TYPE_CHECKING:
    from adaptgrit.config.keywords import TrainFlags

Bits = Literal[4, 8, 16]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Pooling = Literal["auto", "mean", "weightedmean", "lasttoken", "cls"]
MergeBase = Literal["trained", "original"]
Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup"]
OptimizerName = Literal["auto", "paged_adamw_32bit", "paged_adamw_8bit", "adamw_8bit", "adamw_torch"]
QUANTISED_FORMATS = {4: "NF4", 8: "int8"}
# The batch size of a run that is given none, unless its data is small.
FULL_BATCH_SIZE = 32
# A checkpoint saved only because of --save_minutes is kept while it is among this many newest checkpoints.
NUM_TIMED_KEPT = 2
# llama-quantize's types that need no importance matrix.
_GGUF_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
_LARGEST_FP32 = 3.4e38
# The largest accepted multiplier on the gradient. Computing a norm overflows fp32 from 2e19, and with a smaller
# multiplier than this it depends on the model whether the gradient norm gets there.
_LARGEST_GRADIENT_FACTOR = 1e24
# Stands in for an automatic rate, which is not known until the weights are.
_USUAL_RATE = 3e-3
_MAX_PISSA_ITERS = 100_000


@dataclass(frozen=True)
class ReadingConfig:
    """Reading rows"""

    dataset_field: tuple[str, ...] = flag((), help="columns to read as PROMPT RESPONSE", metavar="COLUMN")
    retrieval_field: tuple[str, ...] = flag(
        (), help="columns to read as QUERY POSITIVE [NEGATIVE ...]", metavar="COLUMN"
    )
    text_field: str | None = flag(None, help="a column to read as plain text", metavar="COLUMN")
    column_names: tuple[str, ...] = flag((), help="the header of a CSV, TSV or text file that has none", metavar="NAME")
    ignore_columns: tuple[str, ...] = flag(
        (), help="columns to leave out on purpose, or keys within one, such as messages.name", metavar="NAME"
    )
    score_threshold: float | None = flag(None, help="the least graded score or label of a pair that matches")
    data_encoding: str | None = flag(None, help="the encoding of the files that are not UTF-8, such as cp1252")
    skip_bad_rows: bool = flag(False, help="leave out and count rows that cannot be used, instead of stopping")

    def __post_init__(self) -> None:
        if len(self.dataset_field) not in (0, 2):
            raise InputError("--dataset_field takes two columns.\nName the prompt's, then the response's.")
        if len(self.retrieval_field) == 1:
            raise InputError("--retrieval_field takes two columns or more.\nName the query's, then the positive's.")
        if len({name.casefold() for name in self.column_names}) < len(self.column_names):
            raise InputError("--column_names has a name twice.\nGive each column its own, as in negative_1 negative_2.")
        check_encoding(self.data_encoding)


def check_encoding(name: str | None) -> None:
    """Raise `InputError` unless `name` is None or a text encoding that Python knows."""
    try:
        b"a".decode(name or "utf-8", "ignore")
    except LookupError:
        raise InputError(
            f"--data_encoding {name} is no known encoding.\nGive one such as cp1250, cp1251 or gbk."
        ) from None


def _check_system(text: str) -> None:
    """Raise `InputError` unless `text` is a message that a chat template can hold in every tool."""
    if not text.strip():
        raise InputError("--system is empty.\nGive it the message, or none, or leave it out.", "system")
    # ms-swift reads such a value as a file.
    if re.fullmatch(r"\S+\.txt", text):
        raise InputError(f'--system takes the message, and not a file.\nPass --system "$(cat {text})".', "system")
    unwritable = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufdd0]", text)
    if unwritable:
        raise InputError(
            f"--system has a broken or control character at position {unwritable.start() + 1}.\n"
            "Remove it, and give the text as UTF-8.",
            "system",
        )


@dataclass(frozen=True)
class DataConfig:
    """Data"""

    train_data: tuple[str | InMemory, ...] = flag(
        (), help="one or more files, folders, globs or Hub data sets", takes_rows=True, metavar="SOURCE"
    )
    eval_data: tuple[str | InMemory, ...] = flag(
        (), help="held-out sources, evaluated before and after training", takes_rows=True, metavar="SOURCE"
    )
    eval_fraction: float = flag(
        0.0, help="hold out this fraction of --train_data instead, sharing no query or passage", within=BELOW_ONE
    )
    chat_template: str | None = flag(
        None, help="a Jinja file or a built-in name, such as plain, gritlm or alpaca (default: the model's)"
    )
    system: str | None = flag(
        None,
        help="a system message for each conversation that has none, which the trained model then uses by default; "
        "none drops an earlier run's",
        metavar="TEXT",
        keeps_none=True,
    )
    source_weights: tuple[float, ...] = flag(
        (), help="times each entry of --train_data is seen per epoch", within=POSITIVE, metavar="X"
    )
    source_max_rows: tuple[int, ...] = flag(
        (),
        help="random rows to keep per source: one number, or one per entry; 0 is all",
        within=NOT_NEGATIVE,
        metavar="N",
    )
    mix_sources: bool = flag(False, help="let a contrastive batch hold pairs of several sources")
    distractor_fraction: float = flag(
        0.5, help="share of grounded rows whose prompt also has other passages, and whose reply cites", within=FRACTION
    )
    abstain_fraction: float = flag(
        0.0,
        help="share of grounded rows whose prompt has only other passages, and whose reply says so",
        within=FRACTION,
    )
    count_unanswerable: bool = flag(
        True, help="count your own unanswerable rows towards that share, and show them distractors too"
    )
    num_sources: int = flag(
        3, help="most passages in such a prompt", within=Range("from 1 to 32", lambda value: 1 <= value <= 32)
    )

    def __post_init__(self) -> None:
        if round(self.distractor_fraction + self.abstain_fraction, 9) > 1:
            raise InputError(
                f"--distractor_fraction {self.distractor_fraction:g} and --abstain_fraction {self.abstain_fraction:g} "
                "add up to more than 1.\nLower one of them."
            )
        if self.eval_data and self.eval_fraction:
            raise InputError("--eval_data and --eval_fraction are both set.\nKeep one of the two.")
        if self.system is not None:
            _check_system(self.system)
        num_entries = len(self.train_data)
        for name, counts in (("source_weights", {0, num_entries}), ("source_max_rows", {0, 1, num_entries})):
            if (count := len(getattr(self, name))) not in counts:
                raise InputError(
                    f"--{name} has {count} values, but --train_data has {num_entries}.\n"
                    "Give one for each entry, in order; put quotes around a glob to make it one entry."
                )

    @property
    def default_system(self) -> str | None:
        """The message of --system. The word none is kept in `system`, where None means that a message is inherited."""
        return None if str(self.system).strip().lower() == "none" else self.system

    def weight_of(self, entry: int) -> float:
        """Return how many times per epoch the --train_data entry at this index is seen."""
        return self.source_weights[entry] if self.source_weights else 1.0

    def max_rows_of(self, entry: int) -> int | None:
        """Return the row limit for the --train_data entry at this index, or None for no limit."""
        if not self.source_max_rows:
            return None
        # A single value applies to every entry.
        return self.source_max_rows[entry % len(self.source_max_rows)] or None


@dataclass(frozen=True)
class ModelConfig:
    """Model"""

    model: str = flag(help="the base model, as a Hub name or a local folder", aliases=("model_name_or_path",))
    revision: str | None = flag(None, help="the Hub branch, tag or commit; the run records the commit")
    bits: Bits = flag(16, help="4 quantises the projections to NF4, and 8 to rotated int8; 16 leaves them unquantised")
    matmul: Literal["auto", "dense", "int8"] = flag(
        "auto", help="how steps multiply a quantised base; auto is int8 at 8 bits, and at 4 where that has been faster"
    )
    dtype: Precision = flag(
        "auto", help="compute dtype; auto is bf16 where it is native, else fp16 on a GPU and fp32 on a CPU"
    )
    tf32: bool = flag(False, help="allow TF32 for a training step's fp32 matmuls, on GPUs from sm80")
    trust_remote_code: bool = flag(False, help="run Python code that comes with the model")


@dataclass(frozen=True)
class AdapterConfig:
    """Adapter"""

    init: Literal["lora", "pissa", "gaussian"] = flag(
        "lora", help="pissa starts from each weight's principal components; gaussian is LoRA with a normal A"
    )
    init_from: str | None = flag(
        None,
        help="start from the adapters of an earlier run, a checkpoint or a PEFT folder",
        metavar="FOLDER",
    )
    pissa_iters: int = flag(1, help="alternating SVD and quantisation rounds, with --bits 4", within=POSITIVE)
    lora_r: int = flag(16, help="adapter rank", within=POSITIVE)
    expert_lora_r: int | None = flag(
        None,
        help="rank of each expert's adapter, or 0 for none (default: rank / active experts)",
        within=NOT_NEGATIVE,
    )
    lora_alpha: float | None = flag(None, help="the adapter is scaled by alpha / rank (default: rank)", within=POSITIVE)
    lora_dropout: float = flag(0.0, help="dropout on the adapter's input", within=BELOW_ONE)
    target_modules: tuple[str, ...] = flag(
        (), help="modules to adapt, which may include the LM head and the embedding (default: all projections)"
    )
    use_rslora: bool = flag(False, help="rsLoRA: scale the adapter by alpha / sqrt(rank) instead")
    use_dora: bool = flag(False, help="DoRA: also train the norm of each row of the adapted weights")
    add_tokens: tuple[str, ...] = flag((), help="new tokens, whose embedding rows are fully trained", metavar="TOKEN")

    def __post_init__(self) -> None:
        if self.lora_alpha is None:
            object.__setattr__(self, "lora_alpha", float(self.lora_r))
        if self.target_modules == ("all-linear",):
            object.__setattr__(self, "target_modules", ())
        if self.use_dora and self.expert_lora_r:
            raise InputError("--use_dora does not cover fused experts.\nLeave it out, or --expert_lora_r.")
        if len({token for token in self.add_tokens if token.strip()}) < len(self.add_tokens):
            raise InputError("--add_tokens has a blank token, or one twice.\nGive each once.")

    @property
    def title(self) -> str:
        """The method's display name, such as "LoRA" or "PiSSA with DoRA"."""
        names = []
        if self.init == "pissa":
            names.append("PiSSA")
        if self.use_dora:
            names.append("DoRA")
        if self.use_rslora:
            names.append("rsLoRA")
        return " with ".join(names) or "LoRA"

    @property
    def scale(self) -> float:
        """The multiplier on the adapter's output: alpha / rank, or alpha / sqrt(rank) with rsLoRA."""
        return (self.lora_alpha or self.lora_r) / (self.lora_r**0.5 if self.use_rslora else self.lora_r)


@dataclass(frozen=True)
class ObjectiveConfig:
    """Objective (* for a base with sentence-transformers files, those files set the default)"""

    mode: Literal["auto", "unified", "embedding", "generative"] = flag("auto", help="auto trains on all the data")
    attn: Literal["auto", "bbcc", "cccc"] = flag(
        "auto", help="bbcc embeds bidirectionally, cccc causally; auto is bbcc*"
    )
    pooling_method: Pooling = flag("auto", help="how hidden states are pooled into one embedding; auto is mean*")
    attention_sink: Literal["auto", "keep", "off"] = flag(
        "auto", help="keep the first token's attention sink under bbcc; auto does so where the base would lose one"
    )
    temperature: float = flag(0.05, help="divides the cosine similarities in the contrastive loss", within=POSITIVE)
    train_group_size: int = flag(2, help="passages per query: one positive, the rest hard negatives", within=POSITIVE)
    spans_per_passage: int | None = flag(
        None,
        help="further queries that each step cuts from each long passage; auto is 4, or 0 for large data",
        within=between(0, 64),
        unset="auto",
    )
    distill_weight: float = flag(
        0.0, help="weight of the KL loss against a teacher's pos_scores and neg_scores", within=NOT_NEGATIVE
    )
    teacher_temperature: float = flag(
        1.0, help="divides the teacher's scores; 1 suits logits, and about 0.05 cosines", within=POSITIVE
    )
    loss_gen_factor: float | None = flag(
        None,
        help="weight of the SFT loss; auto is 1, or more if the contrastive gradient has the larger norm",
        within=NOT_NEGATIVE,
        unset="auto",
    )
    loss_gen_type: Literal["mixed", "token"] = flag(
        "mixed", help="divide the summed SFT loss by the step's supervised tokens, or (token) by its conversations"
    )
    neftune_noise_alpha: float = flag(
        0.0, help="NEFTune noise on the input embeddings of conversations", within=NOT_NEGATIVE
    )
    query_instruction: str | None = flag(None, help="put before each query that has no instruction of its own*")
    passage_instruction: str | None = flag(None, help="put before each passage that has no instruction of its own*")
    instruction_separator: str | None = flag(None, help="put between instruction and text (default: a newline*)")
    embedding_template: Literal["plain", "gritlm"] | None = flag(
        None, help="gritlm wraps texts in <|user|> and <|embed|> (default: gritlm under --chat_template gritlm)"
    )
    pool_instruction: bool | None = flag(None, help="pool the instruction's tokens too, as vLLM and llama.cpp do*")
    split_special_tokens: bool = flag(
        True, help="tokenise a special token that a message or a passage quotes as plain text"
    )
    matryoshka_dims: tuple[int, ...] = flag(
        (), help="also train embeddings truncated to these dimensions", within=POSITIVE, metavar="N"
    )

    def __post_init__(self) -> None:
        check_pooling(self.pooling_method, self.attn)
        if self.distill_weight and not self.embeds:
            raise InputError("--distill_weight is set, but no retrieval pairs are trained on.\nLeave it out.")
        if self.spans_per_passage and not self.embeds:
            raise InputError("--spans_per_passage is set, but no retrieval pairs are trained on.\nLeave it out.")
        if self.distill_weight and self.train_group_size == 1:
            raise InputError(
                "--distill_weight compares a query's own passages, and --train_group_size 1 takes only one.\n"
                "Raise --train_group_size."
            )
        if self.neftune_noise_alpha and not self.generates:
            raise InputError("--neftune_noise_alpha is set, but no conversations are trained on.\nLeave it out.")

    @property
    def embeds(self) -> bool:
        """Whether the contrastive objective is trained."""
        return self.mode != "generative"

    @property
    def generates(self) -> bool:
        """Whether the SFT objective is trained."""
        return self.mode != "embedding"

    @property
    def gen_weight(self) -> float:
        """The weight of the SFT loss, before any gradient balancing."""
        return 1.0 if self.loss_gen_factor is None else self.loss_gen_factor

    @property
    def balances(self) -> bool:
        """Whether the SFT gradient is scaled up to the contrastive gradient's norm (--loss_gen_factor auto)."""
        return self.embeds and self.generates and self.loss_gen_factor is None

    @property
    def embeds_causally(self) -> bool:
        return self.attn == "cccc"


def check_pooling(pooling_method: str, attn: str) -> None:
    if pooling_method == "cls" and attn == "cccc":
        raise InputError(
            "--pooling_method cls takes the first token, which under --attn cccc sees none of the text after it.\n"
            "Use --attn bbcc, or --pooling_method lasttoken."
        )


@dataclass(frozen=True)
class BatchConfig:
    """Batch"""

    batch_size: int | None = flag(
        None,
        help=f"examples per optimizer step, for each objective; auto is {FULL_BATCH_SIZE}, or less for small data",
        within=POSITIVE,
        unset="auto",
    )
    generative_batch_size: int | None = flag(None, help="overrides --batch_size for conversations", within=POSITIVE)
    dataloader_drop_last: bool = flag(False, help="leave out an epoch's last batch if it is smaller")
    query_max_len: int = flag(256, help="queries are truncated to this many tokens", within=POSITIVE)
    passage_max_len: int = flag(512, help="passages are truncated to this many tokens", within=POSITIVE)
    generative_max_len: int = flag(2048, help="conversations are truncated to this many tokens", within=POSITIVE)

    @property
    def pairs_per_step(self) -> int:
        return self.batch_size or FULL_BATCH_SIZE

    @property
    def conversations_per_step(self) -> int:
        return self.generative_batch_size or self.pairs_per_step


@dataclass(frozen=True)
class RetentionConfig:
    """Retention (keeps the model able to chat)"""

    retention_weight: float | None = flag(
        None,
        help="weight of the KL loss towards the starting model on general chats, or 0 for none; "
        "auto is on for a base that chats",
        within=NOT_NEGATIVE,
        unset="auto",
    )
    retention_data: tuple[str | InMemory, ...] = flag(
        (), help="your own chats for that loss (default: built-in ones)", takes_rows=True, metavar="SOURCE"
    )
    retention_batch_size: int | None = flag(
        None, help="chats per step; auto is a small share of the step's tokens", within=POSITIVE, unset="auto"
    )

    def __post_init__(self) -> None:
        if self.retention_data and self.retention_weight == 0:
            raise InputError("--retention_data is set, but --retention_weight is 0.\nLeave one of the two out.")


@dataclass(frozen=True)
class MemoryConfig:
    """Memory (changes the result by rounding only)"""

    max_memory: str | None = flag(
        None,
        help="per device, such as 24GiB; on a CPU, the process's resident memory (default: what is free)",
        metavar="SIZE",
    )
    micro_batch_tokens: int | None = flag(
        None, help="tokens per micro-batch; a longer sequence runs alone, untruncated", within=POSITIVE, unset="auto"
    )
    num_processes: int | None = flag(
        None, help="processes to start on this machine (default: one per GPU)", within=POSITIVE
    )
    parallel: Literal["auto", "replicate", "shard"] = flag(
        "auto", help="replicate the base on each device, or shard it across them; auto replicates if that fits"
    )

    def __post_init__(self) -> None:
        if self.max_memory is not None and not self.max_bytes:
            raise InputError(f"--max_memory cannot be {self.max_memory!r}.\nGive it a size with a unit, such as 24GiB.")

    @property
    def max_bytes(self) -> int | None:
        return None if self.max_memory is None else parse_size(self.max_memory)


@dataclass(frozen=True)
class OptimizerConfig:
    """Optimizer"""

    optim: OptimizerName = flag("auto", help="auto is paged_adamw_32bit on CUDA and adamw_torch on CPU")
    learning_rate: float | None = flag(
        None,
        help="peak learning rate; auto follows from the base's weights, the adapter, the batch and the number of steps",
        within=NOT_NEGATIVE,
        unset="auto",
    )
    lr_scheduler_type: Schedule = flag("linear", help="learning rate schedule; constant has no warm-up")
    warmup_ratio: float = flag(0.03, help="fraction of the steps used for warm-up, rounded up", within=FRACTION)
    warmup_steps: int | None = flag(None, help="overrides --warmup_ratio", within=NOT_NEGATIVE)
    loraplus_lr_ratio: float = flag(1.0, help="LoRA+: B's learning rate is this many times A's", within=POSITIVE)
    adam_beta1: float = flag(0.9, help="AdamW's decay rate for the mean of the gradient", within=BELOW_ONE)
    adam_beta2: float = flag(0.999, help="AdamW's decay rate for the mean of its square", within=BELOW_ONE)
    adam_epsilon: float = flag(1e-8, help="added to AdamW's denominator", within=POSITIVE)
    weight_decay: float = flag(0.0, help="AdamW's decoupled weight decay", within=NOT_NEGATIVE)
    max_grad_norm: float = flag(1.0, help="gradients are clipped to this norm; 0 turns it off", within=NOT_NEGATIVE)
    max_steps: int | None = flag(None, help="number of steps; overrides --num_train_epochs", within=POSITIVE)
    num_train_epochs: float | None = flag(
        None,
        help="epochs, counted on the objective that needs more steps; "
        "auto is 1, or up to 3 for small data with no --batch_size",
        within=POSITIVE,
        unset="auto",
    )
    seed: int = flag(42, help="decides data order, initial adapters and dropout", within=SEED)

    @property
    def peak_rate(self) -> float:
        """The learning rate, which is known once the base's weights are at hand."""
        assert self.learning_rate is not None
        return self.learning_rate


@dataclass(frozen=True)
class RunConfig:
    """Run"""

    output_dir: str = flag(help="the folder to write the run to")
    resume: bool = flag(False, help="continue from the newest checkpoint in the folder, if there is one")
    repeat_of: str | None = flag(
        None, help="name what has changed since this run; --config RUN/config.yaml implies it", metavar="RUN"
    )
    save_steps: int = flag(500, help="steps between checkpoints; the last step always has one", within=POSITIVE)
    save_minutes: float = flag(
        15.0, help="also save when this many minutes have passed without a checkpoint; 0 is never", within=NOT_NEGATIVE
    )
    save_each_epoch: bool = flag(False, help="also save at the end of each epoch")
    save_total_limit: int | None = flag(
        None, help="keep this many checkpoints, and the best (default: all)", within=POSITIVE
    )
    eval_steps: int | None = flag(
        None, help="also evaluate on the held-out rows every this many steps", within=POSITIVE
    )
    eval_each_epoch: bool = flag(False, help="also evaluate at the end of each epoch")
    match: Match | None = match_flag()
    max_new_tokens: int | None = flag(
        None,
        help="maximum tokens in a reply generated for --match; auto is twice the longest held-out reply",
        within=POSITIVE,
        unset="auto",
    )
    metric_for_best_model: str | None = flag(
        None,
        help="the held-out metric that picks the best checkpoint (default: that of --match, or else all objectives')",
        metavar="NAME",
    )
    greater_is_better: bool | None = flag(None, help="false if the function of --match returns an error or a cost")
    load_best_model_at_end: bool = flag(
        False, help="make the run folder and its adapter stand for the best checkpoint, and not the newest"
    )
    early_stopping_patience: int | None = flag(
        None, help="stop after this many evaluations without a new best", within=POSITIVE
    )
    logging_steps: int = flag(1, help="steps between progress lines where no bar can be drawn", within=POSITIVE)
    merge_and_save: bool = flag(False, help="merge into OUTPUT_DIR/merged after training")
    report_to: tuple[str, ...] = flag((), help="also send metrics to tensorboard, wandb or both")

    def __post_init__(self) -> None:
        if unknown := [name for name in self.report_to if name not in ("tensorboard", "wandb", "none")]:
            raise InputError(f"--report_to cannot be {unknown[0]!r}.\nGive it tensorboard, wandb or none.")
        if self.early_stopping_patience and not (self.eval_steps or self.eval_each_epoch):
            raise InputError("--early_stopping_patience counts evaluations during the run.\nGive --eval_steps too.")
        if self.max_new_tokens and not self.match:
            raise InputError("--max_new_tokens limits the replies that --match scores.\nGive --match, or leave it out.")
        criterion = self.criterion
        if criterion.metric and self.greater_is_better not in (None, criterion.sign > 0):
            raise InputError(
                f"--greater_is_better would pick the checkpoint with the worst {criterion.metric}.\nLeave it out."
            )
        if is_code(self.match) and self.greater_is_better is False and criterion.metric != FUNCTION_METRIC:
            raise InputError(
                f"--greater_is_better could be about {criterion.metric} or about the function of --match.\n"
                "Leave it out, and have the function return minus its cost if it has one."
            )

    @property
    def criterion(self) -> Criterion:
        """What picks the best checkpoint. As in transformers, a metric's name may begin with eval_."""
        named = (self.metric_for_best_model or "").strip().lower().removeprefix("eval_")
        metric = "loss_gen" if named == "loss" else named or next(iter(metrics_of(self.match)), None)
        is_cost = self.greater_is_better is False if metric == FUNCTION_METRIC else "loss" in (metric or "")
        return Criterion(metric, -1 if is_cost else 1)


@dataclass(frozen=True, init=False)
class TrainConfig:
    """The settings of `train`, `plan` and `data`, checked as they are made, and held by section.

    It takes their flags as keywords, and each of the three takes it as `config`:

        config = TrainConfig(model="MODEL", train_data="rows.jsonl", output_dir="run", lora_r=32)
        assert config.adapter.lora_r == 32
        adaptgrit.train(config=config)
    """

    base: ModelConfig
    data: DataConfig
    reading: ReadingConfig
    adapter: AdapterConfig
    objective: ObjectiveConfig
    retention: RetentionConfig
    batch: BatchConfig
    memory: MemoryConfig
    optimizer: OptimizerConfig
    run: RunConfig
    # The flags that it was made from. `dataclasses.replace` passes an InitVar on, and `fields` does not list it.
    _given: InitVar[dict[str, Any] | None] = None

    def __init__(self, **flags: "Unpack[TrainFlags]") -> None:
        values: dict[str, Any] = dict(flags)
        # `dataclasses.replace` passes the earlier flags and the sections, beside any flags that it changes.
        earlier = values.pop("_given", {})
        kept = dict(earlier)
        for field in fields(self):
            if field.name in values:
                kept |= _changed_flags(values.pop(field.name), earlier)
        given = {name: value for name, value in kept.items() if name not in values}
        given |= convert_values(values, TrainConfig)
        for field in fields(self):
            object.__setattr__(self, field.name, build(cast(type, field.type), given))
        object.__setattr__(self, "_given", given)
        self._check()

    def given_flags(self) -> dict[str, Any]:
        """Return the flags that it was made from. The others may still come from --init_from or --resume."""
        # As a keyword, None would mean that the flag was not given.
        values = {name: "none" if value is None else value for name, value in vars(self)["_given"].items()}
        for name in values.keys() & {"train_data", "eval_data", "retention_data"}:
            values[name] = [entry.value if isinstance(entry, InMemory) else entry for entry in values[name]]
        return values

    def _check(self) -> None:
        # A continued run keeps the sizes of its parent, for its export.
        if self.objective.matryoshka_dims and not (self.objective.embeds or self.adapter.init_from):
            raise InputError("--matryoshka_dims is set, but no retrieval pairs are trained on.\nLeave it out.")
        if (self.run.eval_steps or self.run.eval_each_epoch) and not (self.data.eval_data or self.data.eval_fraction):
            raise InputError("there is nothing to score during the run.\nGive --eval_data or --eval_fraction.")
        for name in ("match", "metric_for_best_model", "load_best_model_at_end"):
            if getattr(self.run, name) and not (self.data.eval_data or self.data.eval_fraction):
                raise InputError(
                    f"--{name} needs held-out rows.\nGive --eval_data or --eval_fraction, or leave it out."
                )

    @property
    def draws_noise(self) -> bool:
        """Whether training draws random numbers in the forward pass, for LoRA dropout or NEFTune."""
        return bool(self.adapter.lora_dropout or self.objective.neftune_noise_alpha)


def _changed_flags(section: Any, earlier: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that make `section` when they are added to the `earlier` ones."""
    if not earlier:
        return vars(section)
    before = vars(build(type(section), earlier))
    changed = {name: value for name, value in vars(section).items() if value != before[name]}
    if "lora_r" in changed:
        # Otherwise the default would follow the new rank.
        changed["lora_alpha"] = section.lora_alpha
    return changed


@dataclass(frozen=True, kw_only=True)
class MergeConfig:
    run: str = flag(help="a run folder, or one of its checkpoints", positional=True)
    output_dir: str = flag(help="the folder to write the merged model to")
    base: MergeBase = flag(
        "trained", help="merge into the base as it was trained, or add the learned change to the original"
    )
    dtype: Precision = flag("auto", help="dtype of the written weights; auto keeps the base's stored dtype")
    chat_only: bool = flag(False, help="leave out the sentence-transformers files")
    embed_only: bool = flag(
        False, help="mark the attention as bidirectional for TEI; some tools then cannot chat with it"
    )
    gguf: str | None = flag(
        None, help="also write and verify a GGUF of this type, such as Q8_0 or Q4_K_M", metavar="TYPE"
    )
    llama_cpp: str | None = flag(
        None, help="a checkout of llama.cpp, for its converter and any built programs", metavar="DIR"
    )
    overwrite: bool = flag(False, help="replace an earlier merge in OUTPUT_DIR, or on the Hub")
    push_to_hub: str | None = flag(None, help="also upload the folder to this repository", metavar="OWNER/NAME")
    public: bool = flag(False, help="let that repository be public; it is private otherwise")
    base_model: str | None = flag(
        None, help="where the base model is now, if it has moved", aliases=("model", "model_name_or_path")
    )
    trust_remote_code: bool = flag(False, help="run Python code that comes with the base model")

    def __post_init__(self) -> None:
        if self.chat_only and self.embed_only:
            raise InputError("--chat_only and --embed_only rule each other out.\nKeep one of the two.")
        if self.llama_cpp and not self.gguf:
            raise InputError("--llama_cpp is for writing a GGUF.\nGive --gguf Q8_0 too, or leave it out.")
        if self.gguf is not None and self.gguf.upper() not in _GGUF_TYPES:
            raise InputError(f"--gguf cannot be {self.gguf!r}.\nGive it one of {', '.join(_GGUF_TYPES)}.")


@dataclass(frozen=True)
class EmbeddingSpec:
    """The resolved values of the flags of the same names. None of them is "auto"."""

    attn: Literal["bbcc", "cccc"]
    pooling_method: Pooling
    query_instruction: str
    passage_instruction: str
    instruction_separator: str
    embedding_template: Literal["plain", "gritlm"] | None
    pool_instruction: bool
    query_max_len: int
    passage_max_len: int
    split_special_tokens: bool = True
    # Not a flag: the token that begins every text, where the attention sink is kept.
    sink_token: str | None = None

    def __post_init__(self) -> None:
        check_pooling(self.pooling_method, self.attn)
        if self.sink_token and self.pooling_method == "cls":
            raise InputError(
                "--pooling_method cls would pool this model's attention sink, which is the same for every text.\n"
                "Use another --pooling_method."
            )

    @classmethod
    def of(cls, config: TrainConfig, sink_token: str | None = None) -> Self:
        """Take them from the settings of a run, once these are adapted to its base."""
        flags: dict[str, Any] = flatten(config) | {"sink_token": sink_token}
        return cls(**{field.name: flags[field.name] for field in fields(cls)})

    @property
    def is_causal(self) -> bool:
        return self.attn == "cccc"

    def search_settings(self, prompts: dict[str, str], extra_bits: int | None = None) -> dict[str, Any]:
        """Return the settings that late-interaction scores depend on, by their names in messages.

        `extra_bits` is set for a trained model that is quantised as it loads.
        """
        return {
            "quantisation": extra_bits,
            "attention": self.attn,
            "prompt for queries": prompts["query"],
            "prompt for passages": prompts["document"],
            "length limit for queries": self.query_max_len,
            "length limit for passages": self.passage_max_len,
        }


def check_magnitudes(config: TrainConfig) -> None:
    """Raise `InputError` for a value that would overflow fp32, or for an excessive --pissa_iters.

    Only the flags that this run uses are checked, so call it after the mode is resolved.
    """
    adapter, objective, optimizer = config.adapter, config.objective, config.optimizer
    lr = _USUAL_RATE if optimizer.learning_rate is None else optimizer.learning_rate
    alpha = adapter.lora_alpha or adapter.lora_r
    _refuse_overflow("learning_rate", lr, lr, "Lower")
    _refuse_overflow("loraplus_lr_ratio", optimizer.loraplus_lr_ratio, lr * optimizer.loraplus_lr_ratio, "Lower")
    _refuse_overflow("weight_decay", optimizer.weight_decay, lr * optimizer.weight_decay, "Lower")
    _refuse_overflow("neftune_noise_alpha", objective.neftune_noise_alpha, objective.neftune_noise_alpha, "Lower")
    _refuse_overflow("adam_epsilon", optimizer.adam_epsilon, 1 / optimizer.adam_epsilon, "Raise")
    if objective.distill_weight:
        weight, temperature = objective.distill_weight, objective.teacher_temperature
        _refuse_overflow("distill_weight", weight, weight, "Lower", _LARGEST_GRADIENT_FACTOR)
        _refuse_overflow("teacher_temperature", temperature, 1 / temperature, "Raise")
        _refuse_overflow("teacher_temperature", temperature, temperature, "Lower")
    if objective.embeds:
        temperature = objective.temperature
        _refuse_overflow("temperature", temperature, 1 / temperature, "Raise", _LARGEST_GRADIENT_FACTOR)
    if objective.generates:
        weight = objective.gen_weight
        _refuse_overflow("loss_gen_factor", weight, weight, "Lower", _LARGEST_GRADIENT_FACTOR)
    weight = config.retention.retention_weight or 0.0
    _refuse_overflow("retention_weight", weight, weight, "Lower", _LARGEST_GRADIENT_FACTOR)
    if adapter.init != "pissa":
        _refuse_overflow("lora_alpha", alpha, adapter.scale, "Lower", _LARGEST_GRADIENT_FACTOR)
        return
    # PiSSA divides the singular values by the scale, so the gradient grows only with the scale's square root.
    _refuse_overflow("lora_alpha", alpha, adapter.scale, "Lower")
    _refuse_overflow("lora_alpha", alpha, 1 / (adapter.scale or alpha), "Raise")
    if config.base.bits == 4 and adapter.pissa_iters > _MAX_PISSA_ITERS:
        raise InputError(
            f"--pissa_iters is {adapter.pissa_iters:g}, and each round takes an SVD of every adapted layer.\n"
            f"Give a handful, and at most {_MAX_PISSA_ITERS:,}."
        )


def _refuse_overflow(name: str, value: float, factor: float, direction: str, largest: float = _LARGEST_FP32) -> None:
    """Raise `InputError` if `factor`, the multiplier that the flag's `value` leads to, exceeds `largest`."""
    if factor > largest:
        raise InputError(f"--{name} {value:g} would overflow fp32 in training.\n{direction} it, or leave it out.")
