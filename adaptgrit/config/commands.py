"""The flags of the commands other than `train` and `merge`."""

from dataclasses import dataclass
from functools import partial
from typing import Literal
from urllib.parse import urlsplit

from adaptgrit.config.flags import (
    BELOW_ONE,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    InMemory,
    LoadedModel,
    Range,
    between,
    flag,
    flags_of,
    flatten,
)
from adaptgrit.config.scoring import Match, match_flag
from adaptgrit.config.settings import Bits, Pooling, Precision, ReadingConfig, check_encoding
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.results import DEFAULT_WRONG_ABSTENTION
from adaptgrit.utils.sizes import parse_size

Role = Literal["document", "query"]
Retrieval = Literal["auto", "hybrid", "dense", "bm25"]
_ReadAs = Literal["auto", "documents", "rows"]

API_KEY_VARIABLE = "ADAPTGRIT_API_KEY"
KEY_VARIABLE = "ADAPTGRIT_ENDPOINT_KEY"
# As the MODEL of `synthesize`, this cuts queries from the passages, with no writer.
SPANS = "spans"

_MODEL_HELP = "a run folder, a checkpoint, a merged folder, or a Hub or local model"
_RETRIEVER = f"{_MODEL_HELP}, a sentence-transformers encoder, or bm25"
_CORPUS_HELP = "documents, a file that `embed` takes, or a BEIR folder"
_RETRIEVAL = "by vectors (dense), keywords (bm25) or both; auto is hybrid, or dense for short lines and rows"
_TRUNCATE_DIM = "truncate each embedding to this many dimensions, and normalise again"
# Below this temperature the likeliest token has all the probability, as at 0, and dividing by it may overflow fp32.
_MIN_TEMPERATURE = 1e-30
# The largest accepted multiplier on the logits. Logits of a few hundred then still fit in fp32.
_LARGEST_LOGIT_FACTOR = 1e36

# Flags that several commands share. A dataclass field cannot be shared itself, so each is a function that makes one.
_model = partial(flag, help=_MODEL_HELP, positional=True, takes_model=True)
_path_or_list = partial(flag, metavar="PATH", takes_list=True)
_data_encoding = partial(flag, None, help="the encoding of the files that are not UTF-8, such as cp1252")
_read_as = partial(flag, "auto", help="documents are split by structure; rows takes each line or row as it is")
# With an instruction before it, a passage of 448 tokens is within the 512 that models embed by default.
_passage_tokens = partial(
    flag, 448, help="documents are split into passages of at most this many tokens", within=between(16, 32768)
)


@dataclass(frozen=True)
class LoadConfig:
    """Model (by default, everything is read from MODEL)"""

    base_model: str | None = flag(None, help="where a run's base model is now, if it has moved")
    revision: str | None = flag(None, help="the branch, tag or commit of a Hub model")
    bits: Bits | None = flag(None, help="4 or 8 quantises a dense model as it loads; a run keeps its own")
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
        penalty = self.repetition_penalty
        if self.samples and penalty:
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
        within=between(2, 2**24),
        unset="auto",
    )


@dataclass(frozen=True)
class SourcesConfig:
    """Finding sources"""

    retrieval: Retrieval = flag("auto", help=_RETRIEVAL)
    num_sources: int = flag(3, help="passages to answer from", within=POSITIVE)
    rerank: int | None = flag(
        None,
        help="sort this many best passages again by late interaction, or 0 for none; auto is 30 where that helps",
        within=between(0, 100),
        unset="auto",
    )
    wrong_abstention: float | None = flag(
        None,
        help="share of the questions with an answer that may be refused for a low score, or 0 to refuse none; "
        f"auto is {DEFAULT_WRONG_ABSTENTION} for a calibrated model",
        within=Range("from 0 to 0.5", lambda value: 0 <= value <= 0.5),
        unset="auto",
    )


@dataclass(frozen=True)
class TextReadingConfig:
    """Reading texts"""

    text_field: str | None = flag(None, help="the column that holds each row's text", metavar="COLUMN")
    data_encoding: str | None = _data_encoding()
    read_as: _ReadAs = _read_as()
    passage_tokens: int = _passage_tokens()

    def __post_init__(self) -> None:
        check_encoding(self.data_encoding)


@dataclass(frozen=True)
class CorpusConfig:
    """A corpus"""

    corpus: str | InMemory | None = _path_or_list(None, help=f"the passages to search: {_CORPUS_HELP}")
    read_as: _ReadAs = _read_as()
    passage_tokens: int = _passage_tokens()

    def texts(self, reading: ReadingConfig) -> TextReadingConfig:
        return TextReadingConfig(reading.text_field, reading.data_encoding, self.read_as, self.passage_tokens)


@dataclass(frozen=True, kw_only=True)
class EmbedConfig:
    model: str | LoadedModel = _model()
    input: str | InMemory = _path_or_list(
        help="documents, a text file with a text per line, or a data file with one per row"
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
    model: str | LoadedModel = _model()
    prompt: str | None = flag(None, help="the user's message", keeps_none=True)
    input: str | InMemory | None = _path_or_list(
        None, help="instead, a text file with a prompt per line, or a data file of them"
    )
    output: str | None = flag(
        None, help="the JSONL file for the replies to --input", unset="standard output", metavar="FILE"
    )
    overwrite: bool = flag(False, help="replace the output file")
    text_field: str | None = flag(None, help="the column of --input that holds each prompt", metavar="COLUMN")
    data_encoding: str | None = _data_encoding()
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
    model: str | LoadedModel = _model()
    corpus: str | InMemory = _path_or_list(help=_CORPUS_HELP)
    prompt: str | None = flag(None, help="the question", keeps_none=True)
    messages: str | InMemory | None = flag(
        None,
        help="a JSON list of the chat messages so far, which ends with the question unless --prompt gives it",
        metavar="FILE",
        takes_list=True,
    )
    vectors: str | InMemory | None = flag(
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
    model: str | LoadedModel = _model(help=_RETRIEVER)
    train_data: tuple[str | InMemory, ...] = flag(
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
    teacher: str | LoadedModel | None = flag(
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
    model: tuple[str | LoadedModel, ...] = _model(help=f"{_RETRIEVER}; several are compared with the first")
    eval_data: tuple[str | InMemory, ...] = flag(
        help="pairs, BEIR folders or conversations", takes_rows=True, metavar="SOURCE"
    )
    mode: Literal["auto", "embedding", "generative"] = flag(
        "auto", help="evaluate only retrieval (embedding) or only generation"
    )
    match: Match | None = match_flag()
    max_new_tokens: int = flag(256, help="maximum tokens in a reply generated for --match or --corpus", within=POSITIVE)
    generative_max_len: int = flag(2048, help="conversations are truncated to this many tokens", within=POSITIVE)
    truncate_dim: tuple[int, ...] = flag(
        (), help=f"{_TRUNCATE_DIM}; a result row for each", within=POSITIVE, metavar="N"
    )
    output: str | None = flag(
        None, help="a JSONL file for each model's rank, loss or reply on each row", metavar="FILE"
    )
    overwrite: bool = flag(False, help="replace the output file")
    calibrate: bool = flag(False, help="fit MODEL's reranking and abstention to these rows, and store that with it")
    sources: SourcesConfig
    search: CorpusConfig
    reading: ReadingConfig
    load: LoadConfig

    def __post_init__(self) -> None:
        if self.search.corpus and self.mode == "generative":
            raise InputError("--corpus is searched, which --mode generative rules out.\nKeep one of the two.")
        if self.search.corpus and self.match == "answer":
            raise InputError(
                "--corpus scores its own answers, under the names of --match answer.\nKeep one of the two."
            )
        if self.sources.retrieval != "auto" and not self.search.corpus:
            raise InputError("--retrieval says how --corpus is searched for answers.\nGive --corpus, or leave it out.")
        if self.sources.wrong_abstention is not None and not self.search.corpus:
            raise InputError("--wrong_abstention is for answers from --corpus.\nGive --corpus, or leave it out.")
        if self.calibrate and isinstance(self.model[0], LoadedModel):
            raise InputError("calibrate writes to a model's folder.\nGive the folder, and load the model afterwards.")
        if self.calibrate and self.sources.wrong_abstention is not None:
            raise InputError("--calibrate serves any --wrong_abstention.\nGive that to `ask` or `serve` instead.")
        if self.calibrate and self.search.corpus and self.mode == "auto":
            # Answers to the very questions that the threshold is fitted on would say nothing about it.
            object.__setattr__(self, "mode", "embedding")
        if self.calibrate and (len(self.model) > 1 or self.truncate_dim):
            raise InputError("--calibrate is for one model at its full size.\nGive one MODEL, and no --truncate_dim.")


@dataclass(frozen=True)
class TimeConfig:
    """Time and cost"""

    gpu: tuple[str, ...] = flag((), help="forecast for these cards, such as T4 L4 4090 H100, and not for this machine")
    price_per_hour: tuple[float, ...] = flag(
        (), help="what one device costs an hour: one price, or one for each --gpu", within=NOT_NEGATIVE, metavar="X"
    )
    trial: bool | None = flag(
        None, help="load the model and time a few steps (default: with --train_data, if the weights are downloaded)"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "gpu", tuple(name for entry in self.gpu for name in entry.split(",") if name.strip()))
        if len(self.price_per_hour) not in (0, 1, len(self.gpu)):
            raise InputError(
                "--price_per_hour has another number of values than --gpu.\nGive one, or one for each card."
            )
        if self.gpu and self.trial:
            raise InputError("--trial times this machine, and --gpu asks about others.\nKeep one of the two.")

    def cost_of(self, seconds: float, num_devices: int, card: int = 0) -> float | None:
        """Return what this much time costs on the card at this index of --gpu, or None without a price."""
        prices = self.price_per_hour
        return prices[card % len(prices)] * num_devices * seconds / 3600 if prices else None


@dataclass(frozen=True, kw_only=True)
class CompareConfig:
    runs: tuple[str, ...] = flag(help="run folders; the others are compared with the first", positional=True)
    output: str = flag("compare.html", help="the page to write; an earlier one is replaced", metavar="FILE")

    def __post_init__(self) -> None:
        if len(self.runs) < 2:
            raise InputError("there is only one run to compare.\nGive two or more, or open its report.html.")


@dataclass(frozen=True)
class LimitsConfig:
    """Limits"""

    max_body_size: str = flag("4MiB", help="a larger request gets status 413", metavar="SIZE")
    max_batch_size: int = flag(2048, help="a request to embed or rerank more texts gets status 413", within=POSITIVE)
    max_requests: int = flag(128, help="with so many running or queued, another gets status 429", within=POSITIVE)
    max_new_tokens: int = flag(1024, help="maximum tokens in a reply whose request sets no limit", within=POSITIVE)

    def __post_init__(self) -> None:
        if not parse_size(self.max_body_size):
            raise InputError(f"--max_body_size cannot be {self.max_body_size!r}.\nGive it a size such as 4MiB.")

    @property
    def max_body_bytes(self) -> int:
        return parse_size(self.max_body_size) or 0


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    model: str | LoadedModel = _model()
    host: str = flag("127.0.0.1", help="the address to listen on; 0.0.0.0 opens the server to other machines")
    port: int = flag(8000, help="0 takes any free port", within=between(0, 65535))
    allowed_hosts: tuple[str, ...] = flag(
        (), help="other names to answer to, such as a proxy's, and of pages that may call; * is any", metavar="NAME"
    )
    api_key: str | None = flag(
        None, help=f"the key that clients must send; also read from {API_KEY_VARIABLE}", metavar="KEY", keeps_none=True
    )
    served_model_name: str | None = flag(
        None, help="the model's name in requests", unset="MODEL's last part", metavar="NAME"
    )
    corpus: str | InMemory | None = _path_or_list(None, help=f"what /v1/ask answers from: {_CORPUS_HELP}")
    sources: SourcesConfig
    texts: TextReadingConfig
    limits: LimitsConfig
    batching: BatchingConfig
    load: LoadConfig

    def __post_init__(self) -> None:
        if not self.corpus and (self.sources != SourcesConfig() or self.texts != TextReadingConfig()):
            raise InputError("a flag says how a corpus is read or searched, but there is none.\nGive --corpus.")


@dataclass(frozen=True)
class EndpointConfig:
    """A server as the writer (its key is read from ADAPTGRIT_ENDPOINT_KEY, or for OpenAI from OPENAI_API_KEY)"""

    endpoint: str | None = flag(
        None, help="send the passages to this OpenAI-compatible server, as in http://localhost:8080/v1", metavar="URL"
    )
    concurrency: int = flag(4, help="requests in flight at once", within=between(1, 256))
    max_retries: int = flag(5, help="further tries after a failed request", within=between(0, 20))
    timeout: float = flag(300.0, help="seconds to wait for a reply", within=POSITIVE)

    def __post_init__(self) -> None:
        if self.endpoint is None:
            return
        try:
            parts = urlsplit(self.endpoint)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError("--endpoint is not an address.\nGive one such as http://localhost:8080/v1.")
        if parts.username or parts.password or parts.query:
            raise InputError(
                f"--endpoint has a password or a query.\nLeave that out, and put the key in {KEY_VARIABLE}."
            )
        if parts.path.rstrip("/").endswith("/chat/completions"):
            raise InputError("--endpoint ends in /chat/completions, which is added to it.\nLeave that part out.")


@dataclass(frozen=True)
class LocalWriterConfig:
    """A local model as the writer"""

    base_model: str | None = flag(None, help="where a run's base model is now, if it has moved")
    revision: str | None = flag(None, help="the branch, tag or commit of a Hub model")
    bits: Bits | None = flag(None, help="4 or 8 quantises a dense model as it loads; a run keeps its own")
    dtype: Precision = flag(
        "auto", help="compute dtype; auto is bf16 where it is native, else fp16 on a GPU and fp32 on a CPU"
    )
    trust_remote_code: bool = flag(False, help="run Python code that comes with the model")
    batch_size: int = flag(16, help="passages that are written for at once", within=POSITIVE)


@dataclass(frozen=True, kw_only=True)
class SynthesizeConfig:
    model: str | LoadedModel = _model(
        help=f"the chat model that writes, its name on the --endpoint, or {SPANS} for queries that need no writer"
    )
    documents: tuple[str | InMemory, ...] = _path_or_list(help="one or more files, folders or globs of documents")
    output: str = flag(
        help="the JSONL file to write; held-out rows go beside it, in NAME.heldout.jsonl", metavar="FILE"
    )
    eval_fraction: float = flag(0.1, help="hold out about this share of the documents", within=BELOW_ONE)
    questions_per_passage: int = flag(3, help="questions to ask for", within=between(1, 10))
    max_passages: int | None = flag(None, help="write for only this many passages, chosen at random", within=POSITIVE)
    passage_tokens: int = _passage_tokens()
    max_new_tokens: int | None = flag(
        None,
        help="maximum tokens in a reply; auto is 64 a question, or 4,096 on a server",
        within=POSITIVE,
        unset="auto",
    )
    temperature: float | None = flag(
        None, help="sample at this temperature (default: greedy, or the server's own)", within=NOT_NEGATIVE
    )
    seed: int = flag(0, help="decides --max_passages, the held-out documents and local sampling", within=SEED)
    text_field: str | None = flag(None, help="the column with the text, in a data file", metavar="COLUMN")
    data_encoding: str | None = _data_encoding()
    overwrite: bool = flag(False, help="replace the output files; replies already received are used again")
    server: EndpointConfig
    local: LocalWriterConfig

    def __post_init__(self) -> None:
        check_encoding(self.data_encoding)
        if self.model == SPANS:
            values = flatten(self)
            for name in (
                "eval_fraction",
                "questions_per_passage",
                "max_new_tokens",
                "temperature",
                *flags_of(EndpointConfig),
                *flags_of(LocalWriterConfig),
            ):
                if values[name] != flags_of(SynthesizeConfig)[name].default:
                    raise InputError(f"--{name} is for a writer, and {SPANS} needs none.\nLeave it out.")
        unused = self.local if self.server.endpoint else self.server
        if given := [name for name, value in vars(unused).items() if value != getattr(type(unused)(), name)]:
            owner = "a local model" if self.server.endpoint else "a server"
            raise InputError(f"--{given[0]} is for {owner}.\nLeave it out, or change whether --endpoint is given.")

    @property
    def texts(self) -> TextReadingConfig:
        return TextReadingConfig(self.text_field, self.data_encoding, "documents", self.passage_tokens)

    @property
    def reply_tokens(self) -> int:
        """The limit on a reply. A server's is generous, since its model may reason first."""
        return self.max_new_tokens or (4096 if self.server.endpoint else 64 * self.questions_per_passage)
