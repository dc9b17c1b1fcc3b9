"""The flags of `adaptgrit serve`."""

from dataclasses import dataclass

from adaptgrit.config.flags import POSITIVE, Range, flag
from adaptgrit.config.inference import (
    CORPUS_HELP,
    MODEL_HELP,
    BatchingConfig,
    LoadConfig,
    SourcesConfig,
    TextReadingConfig,
)
from adaptgrit.errors import InputError
from adaptgrit.sizes import parse_size

API_KEY_VARIABLE = "ADAPTGRIT_API_KEY"


@dataclass(frozen=True)
class LimitsConfig:
    """Limits"""

    max_body_size: str = flag("4MiB", help="a larger request gets status 413", metavar="SIZE")
    max_batch_size: int = flag(2048, help="an embedding request with more texts gets status 413", within=POSITIVE)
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
    model: str = flag(help=MODEL_HELP, positional=True, takes_model=True)
    host: str = flag("127.0.0.1", help="the address to listen on; 0.0.0.0 opens the server to other machines")
    port: int = flag(
        8000, help="0 takes any free port", within=Range("from 0 to 65535", lambda port: 0 <= port < 2**16)
    )
    allowed_hosts: tuple[str, ...] = flag(
        (), help="other names to answer to, such as a proxy's, and of pages that may call; * is any", metavar="NAME"
    )
    api_key: str | None = flag(
        None, help=f"the key that clients must send; also read from {API_KEY_VARIABLE}", metavar="KEY", keeps_none=True
    )
    served_model_name: str | None = flag(
        None, help="the model's name in requests", unset="MODEL's last part", metavar="NAME"
    )
    corpus: str | None = flag(None, help=f"what /v1/ask answers from: {CORPUS_HELP}", metavar="PATH", takes_list=True)
    sources: SourcesConfig
    texts: TextReadingConfig
    limits: LimitsConfig
    batching: BatchingConfig
    load: LoadConfig

    def __post_init__(self) -> None:
        if not self.corpus and (self.sources != SourcesConfig() or self.texts != TextReadingConfig()):
            raise InputError("a flag says how a corpus is read or searched, but there is none.\nGive --corpus.")
