"""The functions' keywords, for editors to show and check. docs/write_keywords.py generates this."""

from collections.abc import Iterable
from os import PathLike
from typing import Any, Literal, TypedDict


class LoadFlags(TypedDict, total=False):
    base_model: str | PathLike[str] | None
    revision: str | PathLike[str] | None
    bits: Literal[4, 8, 16] | None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] | None
    trust_remote_code: bool | None
    micro_batch_tokens: int | Literal["auto"] | None
    attn: Literal["auto", "bbcc", "cccc"] | None
    pooling_method: Literal["auto", "mean", "weightedmean", "lasttoken", "cls"] | None
    query_instruction: str | PathLike[str] | None
    passage_instruction: str | PathLike[str] | None
    query_max_len: int | None
    passage_max_len: int | None


class ModelFlags(TypedDict, total=False):
    model: str | PathLike[str] | None
    revision: str | PathLike[str] | None
    bits: Literal[4, 8, 16] | None
    matmul: Literal["auto", "dense", "int8"] | None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] | None
    tf32: bool | None
    trust_remote_code: bool | None


class DataFlags(TypedDict, total=False):
    train_data: Any
    eval_data: Any
    eval_fraction: float | None
    chat_template: str | PathLike[str] | None
    system: str | PathLike[str] | None
    source_weights: float | Iterable[float] | None
    source_max_rows: int | Iterable[int] | None
    mix_sources: bool | None
    distractor_fraction: float | None
    abstain_fraction: float | None
    count_unanswerable: bool | None
    num_sources: int | None


class ReadingFlags(TypedDict, total=False):
    dataset_field: str | PathLike[str] | Iterable[str | PathLike[str]] | None
    retrieval_field: str | PathLike[str] | Iterable[str | PathLike[str]] | None
    text_field: str | PathLike[str] | None
    column_names: str | PathLike[str] | Iterable[str | PathLike[str]] | None
    ignore_columns: str | PathLike[str] | Iterable[str | PathLike[str]] | None
    score_threshold: float | None
    data_encoding: str | PathLike[str] | None
    skip_bad_rows: bool | None


class AdapterFlags(TypedDict, total=False):
    init: Literal["lora", "pissa", "gaussian"] | None
    init_from: str | PathLike[str] | None
    pissa_iters: int | None
    lora_r: int | None
    expert_lora_r: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    target_modules: str | PathLike[str] | Iterable[str | PathLike[str]] | None
    use_rslora: bool | None
    use_dora: bool | None
    add_tokens: str | PathLike[str] | Iterable[str | PathLike[str]] | None


class ObjectiveFlags(TypedDict, total=False):
    mode: Literal["auto", "unified", "embedding", "generative"] | None
    attn: Literal["auto", "bbcc", "cccc"] | None
    pooling_method: Literal["auto", "mean", "weightedmean", "lasttoken", "cls"] | None
    attention_sink: Literal["auto", "keep", "off"] | None
    temperature: float | None
    train_group_size: int | None
    spans_per_passage: int | Literal["auto"] | None
    distill_weight: float | None
    teacher_temperature: float | None
    loss_gen_factor: float | Literal["auto"] | None
    loss_gen_type: Literal["mixed", "token"] | None
    neftune_noise_alpha: float | None
    query_instruction: str | PathLike[str] | None
    passage_instruction: str | PathLike[str] | None
    instruction_separator: str | PathLike[str] | None
    embedding_template: Literal["plain", "gritlm"] | None
    pool_instruction: bool | None
    split_special_tokens: bool | None
    matryoshka_dims: int | Iterable[int] | None


class RetentionFlags(TypedDict, total=False):
    retention_weight: float | Literal["auto"] | None
    retention_data: Any
    retention_batch_size: int | Literal["auto"] | None


class BatchFlags(TypedDict, total=False):
    batch_size: int | Literal["auto"] | None
    generative_batch_size: int | None
    dataloader_drop_last: bool | None
    query_max_len: int | None
    passage_max_len: int | None
    generative_max_len: int | None


class MemoryFlags(TypedDict, total=False):
    max_memory: str | PathLike[str] | None
    micro_batch_tokens: int | Literal["auto"] | None
    num_processes: int | None
    parallel: Literal["auto", "replicate", "shard"] | None


class OptimizerFlags(TypedDict, total=False):
    optim: Literal["auto", "paged_adamw_32bit", "paged_adamw_8bit", "adamw_8bit", "adamw_torch"] | None
    learning_rate: float | Literal["auto"] | None
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] | None
    warmup_ratio: float | None
    warmup_steps: int | None
    loraplus_lr_ratio: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_epsilon: float | None
    weight_decay: float | None
    max_grad_norm: float | None
    max_steps: int | None
    num_train_epochs: float | Literal["auto"] | None
    seed: int | None


class RunFlags(TypedDict, total=False):
    output_dir: str | PathLike[str] | None
    resume: bool | None
    repeat_of: str | PathLike[str] | None
    save_steps: int | None
    save_minutes: float | None
    save_each_epoch: bool | None
    save_total_limit: int | None
    eval_steps: int | None
    eval_each_epoch: bool | None
    match: Any
    max_new_tokens: int | Literal["auto"] | None
    metric_for_best_model: str | PathLike[str] | None
    greater_is_better: bool | None
    load_best_model_at_end: bool | None
    early_stopping_patience: int | None
    logging_steps: int | None
    merge_and_save: bool | None
    report_to: str | PathLike[str] | Iterable[str | PathLike[str]] | None


class TrainFlags(ModelFlags, DataFlags, ReadingFlags, AdapterFlags, ObjectiveFlags, RetentionFlags, BatchFlags, MemoryFlags, OptimizerFlags, RunFlags, total=False): ...


class CompareFlags(TypedDict, total=False):
    output: str | PathLike[str] | None


class MergeFlags(TypedDict, total=False):
    base: Literal["trained", "original"] | None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] | None
    chat_only: bool | None
    embed_only: bool | None
    gguf: str | PathLike[str] | None
    llama_cpp: str | PathLike[str] | None
    overwrite: bool | None
    push_to_hub: str | PathLike[str] | None
    public: bool | None
    base_model: str | PathLike[str] | None
    trust_remote_code: bool | None


class SourcesFlags(TypedDict, total=False):
    retrieval: Literal["auto", "hybrid", "dense", "bm25"] | None
    num_sources: int | None
    rerank: int | Literal["auto"] | None
    wrong_abstention: float | Literal["auto"] | None


class CorpusFlags(TypedDict, total=False):
    corpus: Any
    read_as: Literal["auto", "documents", "rows"] | None
    passage_tokens: int | None


class EvalFlags(SourcesFlags, CorpusFlags, ReadingFlags, LoadFlags, total=False):
    mode: Literal["auto", "embedding", "generative"] | None
    match: Any
    max_new_tokens: int | None
    generative_max_len: int | None
    truncate_dim: int | Iterable[int] | None
    output: str | PathLike[str] | None
    overwrite: bool | None
    calibrate: bool | None


class TextReadingFlags(TypedDict, total=False):
    text_field: str | PathLike[str] | None
    data_encoding: str | PathLike[str] | None
    read_as: Literal["auto", "documents", "rows"] | None
    passage_tokens: int | None


class EmbedFlags(TextReadingFlags, LoadFlags, total=False):
    role: Literal["document", "query"] | None
    truncate_dim: int | None


class SamplingFlags(TypedDict, total=False):
    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    do_sample: bool | None
    repetition_penalty: float | None
    seed: int | None
    system: str | PathLike[str] | None
    raw: bool | None


class BatchingFlags(TypedDict, total=False):
    max_running: int | None
    kv_cache_tokens: int | Literal["auto"] | None


class GenerateFlags(SamplingFlags, BatchingFlags, LoadFlags, total=False):
    input: Any
    output: str | PathLike[str] | Literal["standard output"] | None
    overwrite: bool | None
    text_field: str | PathLike[str] | None
    data_encoding: str | PathLike[str] | None


class AskFlags(SourcesFlags, TextReadingFlags, SamplingFlags, LoadFlags, total=False):
    messages: Any
    vectors: Any


class LimitsFlags(TypedDict, total=False):
    max_body_size: str | PathLike[str] | None
    max_batch_size: int | None
    max_requests: int | None
    max_new_tokens: int | None


class ServeFlags(SourcesFlags, TextReadingFlags, LimitsFlags, BatchingFlags, LoadFlags, total=False):
    host: str | PathLike[str] | None
    port: int | None
    allowed_hosts: str | PathLike[str] | Iterable[str | PathLike[str]] | None
    api_key: str | PathLike[str] | None
    served_model_name: str | PathLike[str] | Literal["MODEL's last part"] | None
    corpus: Any


class MineFlags(CorpusFlags, ReadingFlags, LoadFlags, total=False):
    num_negatives: int | None
    range_min: int | None
    range_max: int | None
    margin: float | None
    teacher: Any
    teacher_margin: float | None
    overwrite: bool | None


class EndpointFlags(TypedDict, total=False):
    endpoint: str | PathLike[str] | None
    concurrency: int | None
    max_retries: int | None
    timeout: float | None


class LocalWriterFlags(TypedDict, total=False):
    base_model: str | PathLike[str] | None
    revision: str | PathLike[str] | None
    bits: Literal[4, 8, 16] | None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] | None
    trust_remote_code: bool | None
    batch_size: int | None


class SynthesizeFlags(EndpointFlags, LocalWriterFlags, total=False):
    eval_fraction: float | None
    questions_per_passage: int | None
    max_passages: int | None
    passage_tokens: int | None
    max_new_tokens: int | Literal["auto"] | None
    temperature: float | None
    seed: int | None
    text_field: str | PathLike[str] | None
    data_encoding: str | PathLike[str] | None
    overwrite: bool | None
