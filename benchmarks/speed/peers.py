"""TRL and sentence-transformers with PEFT, each through its own trainer."""

import statistics
import tempfile
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub import is_offline_mode
from peft import LoraConfig, get_peft_model
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PrinterCallback,
    TrainerCallback,
)

from adaptgrit.kernels.attention import Visibility, flash
from adaptgrit.system.devices import peak_memory_bytes, pick_device
from benchmarks.speed.work import (
    LEARNING_RATE,
    NUM_WARM_UP_ROWS,
    PACKED_FLASH,
    RANK,
    TEMPERATURE,
    Timing,
    Work,
    compute_dtype,
    matmul_rate,
    now,
)


def _attend_within_rows(
    _module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: None, **options: Any
) -> tuple[torch.Tensor, None]:
    """Stands in for the flash-attn package, which has to be compiled, with torch's build of the same kernel."""
    states = (each[0].transpose(0, 1) for each in (query, key, value))
    return flash(*states, _rows_in(options["position_ids"]), options["scaling"])[None], None


@lru_cache(1)
def _rows_in(position_ids: torch.Tensor) -> Visibility:
    edges = torch.nn.functional.pad(position_ids[0], (0, 1)).eq(0).nonzero()[:, 0].int()
    return Visibility(tuple(edges.diff().tolist()), edges, causal=True)


AttentionInterface.register(PACKED_FLASH, _attend_within_rows)


def time_trl(work: Work, labelled: list[dict[str, list[int]]], attention: str = "sdpa", **options: Any) -> Timing:
    """`options` are those of SFTConfig."""
    base = AutoModelForCausalLM.from_pretrained(work.model, **_loading(work), attn_implementation=attention)
    return _time_sft_trainer(get_peft_model(base, _lora("CAUSAL_LM", base.config)), work, labelled, options)


def time_unsloth(work: Work, labelled: list[dict[str, list[int]]], **options: Any) -> Timing:
    """Unsloth patches TRL and transformers for the rest of the process."""
    from unsloth import FastLanguageModel

    base, _ = FastLanguageModel.from_pretrained(
        work.model, max_seq_length=work.max_length, dtype=compute_dtype(), load_in_4bit=work.bits == 4
    )
    model = FastLanguageModel.get_peft_model(base, r=RANK, lora_alpha=RANK, use_gradient_checkpointing=False)
    return _time_sft_trainer(model, work, labelled, options)


def _time_sft_trainer(model: Any, work: Work, labelled: list[Any], options: dict[str, Any]) -> Timing:
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(work.model)

    def build(rows: list[Any], common: dict[str, Any]) -> Any:
        settings = SFTConfig(**common | {"max_length": work.max_length} | options)
        trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
        # One step takes all the rows, however they were packed.
        num_batches = -(-len(trainer.train_dataset) // settings.per_device_train_batch_size)
        trainer.args.gradient_accumulation_steps = num_batches
        return trainer

    return _time_trainer(build, labelled, work, model.config)


def time_sentence_transformers(work: Work, gradient_checkpointing: bool = False, **caching: Any) -> Timing:
    """`caching` holds the options of the cached loss. Without any, the plain loss is used."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    transformer = modules.Transformer(
        work.model,
        max_seq_length=work.max_length,
        model_kwargs=_loading(work),
        processor_kwargs={"pad_token": AutoTokenizer.from_pretrained(work.model).eos_token, "chat_template": None},
    )
    config = transformer.auto_model.config
    config.is_causal = config.use_cache = False
    model = st.SentenceTransformer(modules=[transformer, modules.Pooling(config.hidden_size, "mean")])
    model.add_adapter(_lora("FEATURE_EXTRACTION", config))
    kind = losses.CachedMultipleNegativesRankingLoss if caching else losses.MultipleNegativesRankingLoss

    def build(rows: list[Any], common: dict[str, Any]) -> Any:
        settings = st.SentenceTransformerTrainingArguments(
            **common, per_device_train_batch_size=len(rows), gradient_checkpointing=gradient_checkpointing
        )
        dataset = Dataset.from_list([{"anchor": row["query"], "positive": row["pos"][0]} for row in rows])
        return st.SentenceTransformerTrainer(model, settings, dataset, loss=kind(model, 1 / TEMPERATURE, **caching))

    return _time_trainer(build, work.pairs, work, config)


def _loading(work: Work) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": compute_dtype(), "device_map": pick_device()}
    if is_offline_mode():
        # On a GPU, transformers would fetch kernels from the Hub, and raise when it cannot.
        options["use_kernels"] = False
    if work.bits == 4:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=compute_dtype(),
        )
    return options


def _lora(task: str, config: Any) -> LoraConfig:
    """Return adaptgrit's default adapters, in which the active experts share the rank."""
    options: dict[str, Any] = {"target_modules": "all-linear"}
    if num_active := getattr(config, "num_experts_per_tok", None):
        ranks = dict.fromkeys(("experts.gate_up_proj", "experts.down_proj"), RANK // num_active)
        options = {"target_modules": r".*self_attn\.._proj", "target_parameters": list(ranks)}
        options |= {"rank_pattern": ranks, "alpha_pattern": ranks}
    return LoraConfig(task_type=task, r=RANK, lora_alpha=RANK, **options)


class _Stopwatch(TrainerCallback):
    def __init__(self, config: Any, synchronise: Callable[[], object] | None) -> None:
        self._config, self._start, self._synchronise = config, 0.0, synchronise or (lambda: None)
        self.seconds: list[float] = []
        self.rates = [matmul_rate(config)]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._synchronise()
        self._start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self._start)
        self._synchronise()
        self.rates.append(matmul_rate(self._config))


def _time_trainer(build: Callable[..., Any], rows: list[Any], work: Work, config: Any) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "output_dir": folder,
            "use_cpu": pick_device().type == "cpu",
            "bf16": compute_dtype() == torch.bfloat16,
            "fp16": compute_dtype() == torch.float16,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        for part, num_steps, rate in ((rows[:NUM_WARM_UP_ROWS], 1, 0.0), (rows, work.num_steps, LEARNING_RATE)):
            trainer = build(part, common | {"max_steps": num_steps, "learning_rate": rate})
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(watch := _Stopwatch(config, work.synchronise))
            trainer.train()
    loss = trainer.state.log_history[0]["loss"]
    return Timing(watch.seconds, loss, peak_memory_bytes(pick_device()), statistics.mean(watch.rates))
