"""The flags of `adaptgrit synthesize`."""

from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from adaptgrit.config.data import check_encoding
from adaptgrit.config.flags import BELOW_ONE, NOT_NEGATIVE, POSITIVE, SEED, Range, flag
from adaptgrit.config.inference import PASSAGE_TOKENS, TextReadingConfig, passage_tokens_flag
from adaptgrit.config.settings import Precision
from adaptgrit.errors import InputError

KEY_VARIABLE = "ADAPTGRIT_ENDPOINT_KEY"


def _from_one_to(highest: int) -> Range:
    return Range(f"from 1 to {highest}", lambda value: 1 <= value <= highest)


@dataclass(frozen=True)
class EndpointConfig:
    """A server as the writer (its key is read from ADAPTGRIT_ENDPOINT_KEY, or for OpenAI from OPENAI_API_KEY)"""

    endpoint: str | None = flag(
        None, help="send the passages to this OpenAI-compatible server, as in http://localhost:8080/v1", metavar="URL"
    )
    concurrency: int = flag(4, help="requests in flight at once", within=_from_one_to(256))
    max_retries: int = flag(
        5, help="further tries after a failed request", within=Range("from 0 to 20", lambda value: 0 <= value <= 20)
    )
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
    bits: Literal[4, 16] | None = flag(None, help="4 quantises a dense model as it loads; a run keeps its own")
    dtype: Precision = flag("auto", help="compute dtype; auto is bf16 from sm80, fp16 on older GPUs, fp32 on CPU")
    trust_remote_code: bool = flag(False, help="run Python code that comes with the model")
    batch_size: int = flag(16, help="passages that are written for at once", within=POSITIVE)


@dataclass(frozen=True, kw_only=True)
class SynthesizeConfig:
    model: str = flag(
        help="the chat model that writes, or its name on the --endpoint", positional=True, takes_model=True
    )
    documents: tuple[str, ...] = flag(
        help="one or more files, folders or globs of documents", metavar="PATH", takes_list=True
    )
    output: str = flag(
        help="the JSONL file to write; held-out rows go beside it, in NAME.heldout.jsonl", metavar="FILE"
    )
    eval_fraction: float = flag(0.1, help="hold out about this share of the documents", within=BELOW_ONE)
    questions_per_passage: int = flag(3, help="questions to ask for", within=_from_one_to(10))
    max_passages: int | None = flag(None, help="write for only this many passages, chosen at random", within=POSITIVE)
    passage_tokens: int = passage_tokens_flag(PASSAGE_TOKENS)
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
    data_encoding: str | None = flag(None, help="the encoding of the files that are not UTF-8, such as cp1252")
    overwrite: bool = flag(False, help="replace the output files; replies already received are used again")
    server: EndpointConfig
    local: LocalWriterConfig

    def __post_init__(self) -> None:
        check_encoding(self.data_encoding)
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
