"""Writes llama-server's presets, with which one GGUF file both chats and embeds on one port."""

import struct
from pathlib import Path

from adaptgrit.config.settings import Pooling
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.errors import RunError

PRESETS_FILE = "presets.ini"
CHAT, EMBED = "chat", "embed"
# llama.cpp's name and number for each pooling that it has.
POOLINGS: dict[Pooling, tuple[str, int]] = {"mean": ("mean", 1), "cls": ("cls", 2), "lasttoken": ("last", 3)}
_ARCHITECTURE_KEY = b"general.architecture"


def chat_preset(gguf: Path, context_length: int, has_bos: bool) -> str:
    """`has_bos` says whether our prompts begin with the BOS. llama.cpp would otherwise decide by the tokenizer."""
    overrides = {"tokenizer.ggml.add_bos_token": has_bos, "tokenizer.ggml.add_eos_token": False}
    return _section(CHAT, {"model": gguf.name, "ctx-size": context_length, "jinja": "true"}, overrides)


def embed_preset(gguf: Path, encoder: Encoder, pooling: Pooling, is_causal: bool, max_tokens: int) -> str:
    """The tokens that training put around each text become this section's BOS and EOS, so that clients need add none.

    `--attention` alone leaves llama-server causal, and a text must fit in one batch.
    """
    architecture, (pooling_name, pooling_number) = _architecture_of(gguf), POOLINGS[pooling]
    overrides: dict[str, int] = {
        f"{architecture}.attention.causal": is_causal,
        f"{architecture}.pooling_type": pooling_number,
    }
    for name, tokens in (("bos", encoder.text_leading), ("eos", encoder.trailing)):
        overrides[f"tokenizer.ggml.add_{name}_token"] = bool(tokens)
        overrides |= {f"tokenizer.ggml.{name}_token_id": token for token in tokens}
    # The server keeps a token of the context free.
    sizes = dict.fromkeys(("ctx-size", "batch-size", "ubatch-size"), max_tokens + 1)
    return _section(
        EMBED, {"model": gguf.name, "embeddings": "true", "pooling": pooling_name, "parallel": 1, **sizes}, overrides
    )


def pooling_override(gguf: Path, pooling: Pooling) -> str:
    """Return the metadata that makes a file one that embeds."""
    return f"{_architecture_of(gguf)}.pooling_type=int:{POOLINGS[pooling][1]}"


def _section(name: str, options: dict[str, object], overrides: dict[str, bool] | dict[str, int]) -> str:
    typed = (
        f"{key}=bool:{str(value).lower()}" if isinstance(value, bool) else f"{key}=int:{value}"
        for key, value in overrides.items()
    )
    return "\n".join(
        [f"[{name}]", *(f"{key} = {value}" for key, value in options.items()), f"override-kv = {','.join(typed)}\n"]
    )


def _architecture_of(gguf: Path) -> str:
    """Return the prefix of the model's metadata keys. The first entry has it: key, type, length and text."""
    with gguf.open("rb") as file:
        _, found, rest = file.read(4096).partition(_ARCHITECTURE_KEY)
    if not found:
        raise RunError(f"{gguf.name} names no architecture")
    return rest[12 : 12 + struct.unpack_from("<IQ", rest)[1]].decode()
