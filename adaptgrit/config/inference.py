"""The flags of the commands that run a model: `embed`, `generate`, `ask`, `mine` and `eval`."""

from dataclasses import dataclass
from typing import Any, Literal

from adaptgrit.config.data import ReadingConfig, check_encoding
from adaptgrit.config.flags import FRACTION, NOT_NEGATIVE, POSITIVE, SEED, PythonRows, Range, flag
from adaptgrit.config.settings import Pooling, Precision
from adaptgrit.errors import InputError

Role = Literal["document", "query"]
Retrieval = Literal["auto", "hybrid", "dense", "bm25"]
ReadAs = Literal["auto", "documents", "rows"]

# With an instruction before it, such a passage is within the 512 tokens that models embed by default.
PASSAGE_TOKENS = 448

MODEL_HELP = "a run folder, a checkpoint, a merged folder, or a Hub or local model"
_RETRIEVER = f"{MODEL_HELP}, a sentence-transformers encoder, or bm25"
_TRUNCATE_DIM = "truncate each embedding to this many dimensions, and normalise again"
# Below this temperature the likeliest token has all the probability, as at 0, and dividing by it may overflow fp32.
_MIN_TEMPERATURE = 1e-30
# The largest accepted multiplier on the logits. Logits of a few hundred then still fit in fp32.
_LARGEST_LOGIT_FACTOR = 1e36


CORPUS_HELP = "documents, a file that `embed` takes, or a BEIR folder"
_RETRIEVAL = "by vectors (dense), keywords (bm25) or both; auto is hybrid for documents, and dense for lines and rows"


def passage_tokens_flag(default: int) -> Any:
    limits = Range("from 16 to 32768", lambda value: 16 <= value <= 32768)
    return flag(default, help="documents are split into passages of at most this many tokens", within=limits)


def _read_as_flag() -> Any:
    return flag("auto", help="documents are split by structure; rows takes each line or row as it is")


@dataclass(frozen=True)
class LoadConfig:
    """Model (by default, everything is read from MODEL)"""

    base_model: str | None = flag(None, help="where a run's base model is now, if it has moved")
    revision: str | None = flag(None, help="the branch, tag or commit of a Hub model")
    bits: Literal[4, 16] | None = flag(None, help="4 quantises a dense model as it loads; a run keeps its own")
    dtype: Precision = flag(
        "auto", help="compute dtype; auto is bf16 where it is native, else fp16 on a GPU and fp32 on a CPU"
    )
    trust_remote_code: bool = flag(False, help="run Python code that comes with the model")
    micro_batch_tokens: int | None = flag(None, help="tokens per micro-batch", within=POSITIVE, unset="auto")
    attn: Literal["auto", "bbcc", "cccc"] = flag("auto", help="bbcc embeds bidirectionally, cccc causally")
    pooling_method: Pooling = flag("auto", help="how hidden states are pooled into one embedding")
    query_instruction: str | None = flag(None, help="put before each query that has no instruction of its own")
    passage_instruction: str | None = flag(None, help="put before each passage that has no instruction of its own")
    query_max_len: int | None = flag(None, help="queries are truncated to this many tokens", within=POSITIVE)
    passage_max_len: int | None = flag(None, help="passages are truncated to this many tokens", within=POSITIVE)


@dataclass(frozen=True)
class SamplingConfig:
    """Generation (greedy, unless a sampling flag is set)"""

    max_new_tokens: int = flag(256, help="maximum tokens in a reply", within=POSITIVE)
    temperature: float | None = flag(None, help="sample at this temperature; 0 is greedy", within=NOT_NEGATIVE)
    top_p: float | None = flag(None, help="sample from the likeliest tokens of this total probability", within=FRACTION)
    top_k: int | None = flag(None, help="sample from this many likeliest tokens", within=NOT_NEGATIVE)
    do_sample: bool | None = flag(None, help="sample, with the model's own settings for what no flag sets")
    repetition_penalty: float | None = flag(None, help="above 1 discourages repeats", within=POSITIVE)
    seed: int | None = flag(None, help="makes sampling repeatable", within=SEED)
    system: str | None = flag(None, help="a system message")
    raw: bool = flag(False, help="continue the prompt as it is, without the chat template")

    def __post_init__(self) -> None:
        if self.raw and self.system:
            raise InputError("--system needs the chat template, which --raw leaves out.\nKeep one of the two.")
        if self.samples and (penalty := self.repetition_penalty):
            # The penalty divides positive logits and multiplies negative ones, and the temperature divides both.
            temperature = self.temperature or 1.0
            too_low = penalty * min(temperature, 1.0) < 1 / _LARGEST_LOGIT_FACTOR
            if too_low or min(penalty, temperature) > _LARGEST_LOGIT_FACTOR:
                raise InputError(
                    f"--repetition_penalty {penalty:g} would overflow the logits at a temperature of {temperature:g}.\n"
                    "Give values nearer to 1."
                )

    @property
    def samples(self) -> bool:
        """Whether to sample rather than decode greedily. A temperature of about 0 is always greedy."""
        asked = any(value is not None for value in (self.temperature, self.top_p, self.top_k))
        is_greedy = self.temperature is not None and self.temperature < _MIN_TEMPERATURE
        return not is_greedy and (asked if self.do_sample is None else self.do_sample)


@dataclass(frozen=True)
class BatchingConfig:
    """Many replies at once"""

    max_running: int = flag(32, help="replies that are decoded together; the others wait", within=POSITIVE)
    kv_cache_tokens: int | None = flag(
        None,
        help="tokens that the KV cache holds, of all replies together; auto takes two fifths of the free memory",
        within=Range("from 2 to 16777216", lambda value: 2 <= value <= 2**24),
        unset="auto",
    )


@dataclass(frozen=True)
class SourcesConfig:
    """Finding sources"""

    retrieval: Retrieval = flag("auto", help=_RETRIEVAL)
    num_sources: int = flag(3, help="passages to answer from", within=POSITIVE)


@dataclass(frozen=True)
class TextReadingConfig:
    """Reading texts"""

    text_field: str | None = flag(None, help="the column that holds each row's text", metavar="COLUMN")
    data_encoding: str | None = flag(None, help="the encoding of the files that are not UTF-8, such as cp1252")
    read_as: ReadAs = _read_as_flag()
    passage_tokens: int = passage_tokens_flag(PASSAGE_TOKENS)

    def __post_init__(self) -> None:
        check_encoding(self.data_encoding)


@dataclass(frozen=True)
class CorpusConfig:
    """A corpus"""

    corpus: str | None = flag(None, help=f"the passages to search: {CORPUS_HELP}", metavar="PATH", takes_list=True)
    read_as: ReadAs = _read_as_flag()
    passage_tokens: int = passage_tokens_flag(PASSAGE_TOKENS)

    def texts(self, reading: ReadingConfig) -> TextReadingConfig:
        return TextReadingConfig(reading.text_field, reading.data_encoding, self.read_as, self.passage_tokens)


@dataclass(frozen=True, kw_only=True)
class EmbedConfig:
    model: str = flag(help=MODEL_HELP, positional=True, takes_model=True)
    input: str = flag(
        help="documents, a text file with a text per line, or a data file with one per row",
        metavar="PATH",
        takes_list=True,
    )
    output: str = flag(
        help="the .npy file to write; NAME.origin.jsonl and, for documents, NAME.ids.jsonl go beside it", metavar="FILE"
    )
    role: Role = flag("document", help="decides the prompt and the length limit")
    truncate_dim: int | None = flag(None, help=_TRUNCATE_DIM, within=POSITIVE)
    texts: TextReadingConfig
    load: LoadConfig


@dataclass(frozen=True, kw_only=True)
class GenerateConfig:
    model: str = flag(help=MODEL_HELP, positional=True, takes_model=True)
    prompt: str | None = flag(None, help="the user's message", keeps_none=True)
    input: str | None = flag(
        None,
        help="instead, a text file with a prompt per line, or a data file of them",
        metavar="PATH",
        takes_list=True,
    )
    output: str | None = flag(
        None, help="the JSONL file for the replies to --input", unset="standard output", metavar="FILE"
    )
    overwrite: bool = flag(False, help="replace the output file")
    text_field: str | None = flag(None, help="the column of --input that holds each prompt", metavar="COLUMN")
    data_encoding: str | None = flag(None, help="the encoding of the files that are not UTF-8, such as cp1252")
    sampling: SamplingConfig
    batching: BatchingConfig
    load: LoadConfig

    def __post_init__(self) -> None:
        check_encoding(self.data_encoding)
        if not (self.prompt or self.input):
            raise InputError("--prompt is missing.\nGive the user's message, or a file of prompts as --input.")
        if self.prompt and (self.input or self.output or self.text_field):
            raise InputError("--prompt is one message, and --input and --output are for a file.\nKeep one of the two.")


@dataclass(frozen=True, kw_only=True)
class AskConfig:
    model: str = flag(help=MODEL_HELP, positional=True, takes_model=True)
    corpus: str = flag(help=CORPUS_HELP, metavar="PATH", takes_list=True)
    prompt: str | None = flag(None, help="the question", keeps_none=True)
    messages: str | None = flag(
        None,
        help="a JSON list of the chat messages so far, which ends with the question unless --prompt gives it",
        metavar="FILE",
        takes_list=True,
    )
    vectors: str | None = flag(
        None, help="what `embed` wrote for this corpus and model", metavar="FILE", takes_list=True
    )
    sources: SourcesConfig
    texts: TextReadingConfig
    sampling: SamplingConfig
    load: LoadConfig

    def __post_init__(self) -> None:
        if not (self.prompt or self.messages):
            raise InputError("--prompt is missing.\nGive the question.")
        if self.vectors and self.sources.retrieval == "bm25":
            raise InputError("--retrieval bm25 does not search --vectors.\nKeep one of the two.")


@dataclass(frozen=True, kw_only=True)
class MineConfig:
    model: str = flag(help=_RETRIEVER, positional=True, takes_model=True)
    train_data: tuple[str | PythonRows, ...] = flag(
        help="one or more sources of retrieval pairs", takes_rows=True, metavar="SOURCE"
    )
    output: str = flag(help="the JSONL file to write", metavar="FILE")
    num_negatives: int = flag(5, help="hard negatives to add to each query", within=POSITIVE)
    range_min: int = flag(0, help="skip this many nearest passages, which may be false negatives", within=NOT_NEGATIVE)
    range_max: int = flag(100, help="look no further than this many nearest passages", within=POSITIVE)
    margin: float | None = flag(
        None,
        help="a negative's cosine, or BM25 score, must be at least this far below the lowest positive's",
        within=NOT_NEGATIVE,
    )
    teacher: str | None = flag(
        None,
        help="a cross-encoder or embedding model that drops false negatives and scores each row",
        metavar="MODEL",
        takes_model=True,
    )
    teacher_margin: float = flag(
        0.0, help="the teacher must score a negative more than this below the lowest positive", within=NOT_NEGATIVE
    )
    overwrite: bool = flag(False, help="replace the output file")
    search: CorpusConfig
    reading: ReadingConfig
    load: LoadConfig

    def __post_init__(self) -> None:
        if self.teacher_margin and not self.teacher:
            raise InputError("--teacher_margin is set, but there is no teacher.\nGive --teacher, or use --margin.")
        if self.range_max - self.range_min < self.num_negatives:
            raise InputError(
                f"--range_min {self.range_min} and --range_max {self.range_max} leave no room for "
                f"{self.num_negatives} negatives.\nRaise --range_max, or lower --num_negatives."
            )


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    model: tuple[str, ...] = flag(
        help=f"{_RETRIEVER}; several are compared with the first", positional=True, takes_model=True
    )
    eval_data: tuple[str | PythonRows, ...] = flag(
        help="pairs, BEIR folders or conversations", takes_rows=True, metavar="SOURCE"
    )
    mode: Literal["auto", "embedding", "generative"] = flag(
        "auto", help="evaluate only retrieval (embedding) or only generation"
    )
    match: Literal["exact", "number"] | None = flag(
        None, help="also generate each last reply, and compare its text or its final number"
    )
    max_new_tokens: int = flag(256, help="maximum tokens in a reply generated for --match or --corpus", within=POSITIVE)
    generative_max_len: int = flag(2048, help="conversations are truncated to this many tokens", within=POSITIVE)
    truncate_dim: tuple[int, ...] = flag(
        (), help=f"{_TRUNCATE_DIM}; a result row for each", within=POSITIVE, metavar="N"
    )
    output: str | None = flag(None, help="a JSONL file for each model's rank or loss on each row", metavar="FILE")
    overwrite: bool = flag(False, help="replace the output file")
    retrieval: Retrieval = flag("auto", help=f"how --corpus is searched for answers: {_RETRIEVAL}")
    num_sources: int = flag(3, help="passages of --corpus to answer from", within=POSITIVE)
    search: CorpusConfig
    reading: ReadingConfig
    load: LoadConfig

    def __post_init__(self) -> None:
        if self.search.corpus and self.mode == "generative":
            raise InputError("--corpus is searched, which --mode generative rules out.\nKeep one of the two.")
        if self.retrieval != "auto" and not self.search.corpus:
            raise InputError("--retrieval says how --corpus is searched for answers.\nGive --corpus, or leave it out.")
