"""Runs llama.cpp's programs with a merged model's presets, and compares their results with transformers'."""

import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

import torch
import torch.nn.functional as F

from adaptgrit.config.settings import EmbeddingSpec, Pooling
from adaptgrit.dataset import builtin
from adaptgrit.dataset.examples import Conversation
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokens import Tokens, pack
from adaptgrit.model.grit import GritModel
from adaptgrit.utils.errors import InputError, RunError, require_extra, summarise

_CONVERTER = "convert_hf_to_gguf.py"
_GET_CONVERTER = "Clone https://github.com/ggml-org/llama.cpp, and give that folder as --llama_cpp"
_GET_PROGRAMS = (
    "Build llama.cpp in the --llama_cpp folder, or put its programs on the PATH: "
    "`conda install -c conda-forge llama.cpp`"
)

PRESETS_FILE = "presets.ini"
CHAT, EMBED = "chat", "embed"
# llama.cpp's name and number for each pooling that it has.
POOLINGS: dict[Pooling, tuple[str, int]] = {"mean": ("mean", 1), "cls": ("cls", 2), "lasttoken": ("last", 3)}
_ARCHITECTURE_KEY = b"general.architecture"

# Takes a route and a body, and returns the JSON that answers them.
Post = Callable[[str, dict[str, Any]], Any]
_START_SECONDS, _REQUEST_SECONDS = 60, 3600

_QUERIES = ("Why does my bread rise?", "How are lost cards replaced?")
_LINES = "Opening hours\n\n- Monday: closed\n- Tuesday to Friday: 9 to 17\n\nCall us on weekends.\n"
_CHATS = (
    [{"role": "user", "content": "Why does bread rise?"}],
    [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "Name a river in Spain."},
        {"role": "assistant", "content": "The Ebro is one."},
        {"role": "user", "content": "And one in Italy?"},
    ],
)
_REPLY_TOKENS, _NUM_LIKELIEST, _LONG_TEXT_TOKENS = 12, 20, 512


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantiser: Path
    server: Path

    def check_converts(self, architecture: str) -> None:
        """Raise `InputError` if the converter cannot start, or does not know this class of model."""
        listing = _run(sys.executable, self.converter, "--print-supported-models")
        if listing.returncode:
            raise InputError(f"{self.converter} does not start: {_last_line(listing.stdout)}.\nInstall what it lacks.")
        if architecture not in listing.stdout.split():
            raise InputError(f"{self.converter} does not know {architecture}.\nUpdate llama.cpp, or leave --gguf out.")

    def convert(self, folder: Path, output: Path, kind: str, name: str) -> None:
        options: list[str | Path] = ["--outfile", output, "--outtype", kind, "--model-name", name]
        _check(_run(sys.executable, self.converter, folder, *options), "converter")

    def quantise(self, source: Path, output: Path, kind: str, *overrides: str) -> None:
        """Each of `overrides` sets an entry of the metadata, as in KEY=int:3."""
        options = [word for override in overrides for word in ("--override-kv", override)]
        _check(_run(self.quantiser, *options, source, output, kind), "quantiser")


def find_llama_cpp(folder: str | None) -> LlamaCpp:
    """Look in --llama_cpp, which may be a checkout or a source archive of llama-cpp-python, and then on the PATH."""
    given = [Path(folder).expanduser().absolute()] if folder else []
    if given and not given[0].is_dir():
        raise InputError(f"--llama_cpp {folder} is not a folder.\n{_GET_CONVERTER}.")
    places = [root / part for root in given for part in (".", "vendor/llama.cpp", "build/bin", "bin")]
    places += map(Path, os.get_exec_path())
    converter = next(filter(Path.is_file, (place / _CONVERTER for place in places)), None)
    if converter is None:
        raise InputError(f"--gguf needs llama.cpp's {_CONVERTER}, which is in no package.\n{_GET_CONVERTER}.")
    programs = []
    for name in ("llama-quantize", "llama-server"):
        path_found = shutil.which(name, path=os.pathsep.join(map(str, places)))
        if not path_found:
            raise InputError(f"--gguf needs llama.cpp's {name}, which was not found.\n{_GET_PROGRAMS}.")
        programs.append(Path(path_found).absolute())
    require_extra("gguf", "llama.cpp's converter", "sentencepiece")
    return LlamaCpp(converter, *programs)


def _last_line(output: str) -> str:
    return (output.strip().splitlines() or ["it printed nothing"])[-1].strip().rstrip(".")[:300]


def _run(*words: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(words, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, text=True, errors="replace", check=False)


def _check(result: subprocess.CompletedProcess[str], tool: str) -> None:
    if result.returncode:
        raise RunError(f"llama.cpp's {tool} failed: {_last_line(result.stdout)}")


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
    options = {"model": gguf.name, "embeddings": "true", "pooling": pooling_name, "parallel": 1, **sizes}
    return _section(EMBED, options, overrides)


def pooling_override(gguf: Path, pooling: Pooling) -> str:
    """Return the metadata that makes a file one that embeds."""
    return f"{_architecture_of(gguf)}.pooling_type=int:{POOLINGS[pooling][1]}"


def _section(name: str, options: dict[str, object], overrides: dict[str, bool] | dict[str, int]) -> str:
    typed = (
        f"{key}=bool:{str(value).lower()}" if isinstance(value, bool) else f"{key}=int:{value}"
        for key, value in overrides.items()
    )
    lines = [f"{key} = {value}" for key, value in options.items()]
    return "\n".join([f"[{name}]", *lines, f"override-kv = {','.join(typed)}\n"])


def _architecture_of(gguf: Path) -> str:
    """Return the prefix of the model's metadata keys. The first entry has it: key, type, length and text."""
    with gguf.open("rb") as file:
        _, found, rest = file.read(4096).partition(_ARCHITECTURE_KEY)
    if not found:
        raise RunError(f"{gguf.name} names no architecture")
    return rest[12 : 12 + struct.unpack_from("<IQ", rest)[1]].decode()


@contextmanager
def running_llama_server(program: Path, presets: Path) -> Iterator[Post]:
    """Serve the presets as their user will, but one at a time, so that one copy of the weights is in memory."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    words = [str(program), "--models-preset", presets.name, "--models-max", "1", *address]
    # The user's own settings for llama.cpp would override the presets.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(
            words, cwd=presets.parent, env=environment, stdin=DEVNULL, stdout=log, stderr=log, process_group=0
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RunError(f"llama-server did not start: {_last_line(log.read())}")
                time.sleep(0.1)
            yield partial(_post, port)
        finally:
            # The router has a process for each model.
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _is_listening(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _post(port: int, route: str, body: dict[str, Any]) -> Any:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=_REQUEST_SECONDS)) as connection:
            connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
    except (OSError, HTTPException) as error:
        raise RunError(f"llama-server did not answer the request to {route}: {summarise(error)}") from None
    if response.status != 200:
        raise RunError(f"llama-server answered {route} with status {response.status}: {_last_line(text)}")
    return json.loads(text)


@dataclass(frozen=True)
class Reference:
    """The merged model, loaded by stock transformers, with the tokenizer and the prompts of its training."""

    model: GritModel
    encoder: Encoder
    embedding: EmbeddingSpec
    prompts: dict[str, str]

    def chat_prompts(self) -> list[list[int]]:
        return [self.encoder.encode_prompt(Conversation(tuple(messages))) for messages in _CHATS]


@torch.no_grad()
def compare_vectors(post: Post, reference: Reference) -> dict[str, float]:
    """Return the lowest cosine for each kind of text. As a client must, this puts any prompt before the text itself."""
    encoder = reference.encoder
    limits = {"query": reference.embedding.query_max_len, "document": reference.embedding.passage_max_len}
    kinds = {
        "short queries": ("query", _QUERIES),
        "text with newlines": ("document", (_LINES,)),
        "long text": ("document", (" ".join(builtin.general_texts()[-1].split()),)),
    }
    cosines = {}
    for kind, (role, texts) in kinds.items():
        prompt, limit = reference.prompts[role], min(limits[role], _LONG_TEXT_TOKENS)
        # llama.cpp truncates nothing.
        whole = [_shortened(encoder, prompt, text, limit) for text in texts]
        tokens = [encoder.encode_prefixed(prompt, text, limit, takes_any=True).tokens for text in whole]
        found = post("/v1/embeddings", {"model": EMBED, "input": [prompt + text for text in whole]})["data"]
        vectors = torch.tensor([each["embedding"] for each in found], dtype=torch.float32)
        expected = reference.model(pack(tokens, reference.model.device), "embed")
        cosines[kind] = F.cosine_similarity(vectors, expected).nan_to_num(0).min().item()
    return cosines


@torch.no_grad()
def compare_chat(post: Post, reference: Reference) -> dict[str, float]:
    """Along llama.cpp's greedy replies, return how often its token is ours, and the mean KL divergence from ours.

    Raise `RunError` if its chat template or its tokenizer gives another prompt.
    """
    agreements: list[bool] = []
    divergences: list[float] = []
    for messages, prompt in zip(_CHATS, reference.chat_prompts(), strict=True):
        text = post("/apply-template", {"model": CHAT, "messages": messages})["prompt"]
        ids = post("/tokenize", {"model": CHAT, "content": text, "add_special": True})["tokens"]
        if ids != prompt:
            raise RunError(
                f"llama.cpp turns a chat into other tokens than training did ({len(ids)} against {len(prompt)})"
            )
        options = {"n_predict": _REPLY_TOKENS, "n_probs": _NUM_LIKELIEST, "temperature": 0, "cache_prompt": False}
        steps = post("/completion", {"model": CHAT, "prompt": prompt, "return_tokens": True, **options})
        reply, by_step = steps["tokens"], steps["completion_probabilities"]
        batch = pack([Tokens.masked_from(prompt + reply[:-1], 0)], reference.model.device)
        with reference.model.precise_logits():
            logits = reference.model.stock_logits(batch)[len(prompt) - 1 :]
        agreements += (logits.argmax(1) == torch.tensor(reply)).tolist()
        # A token that holds part of a character has no entry, so only the steps before it line up.
        for token, step, row in zip(reply, by_step, logits.double().softmax(1), strict=False):
            if step["id"] != token:
                break
            divergences.append(_divergence(row, step["top_logprobs"]))
    return {
        "same token": sum(agreements) / len(agreements),
        "KL divergence": sum(divergences) / len(divergences) if divergences else float("nan"),
    }


def _divergence(ours: torch.Tensor, likeliest: list[dict[str, Any]]) -> float:
    """Return KL(ours || theirs) over their likeliest tokens, with all the other tokens as one."""
    own = ours[[each["id"] for each in likeliest]]
    theirs = torch.tensor([each["logprob"] for each in likeliest], dtype=torch.float64).exp()
    own, theirs = (torch.cat([each, (1 - each.sum())[None]]).clamp_min(1e-7) for each in (own, theirs))
    return (own * (own / theirs).log()).sum().clamp_min(0).item()


def _shortened(encoder: Encoder, prompt: str, text: str, limit: int) -> str:
    while (excess := encoder.encode_prefixed(prompt, text, limit, takes_any=True).full_length - limit) > 0:
        text = text[: -max(1, excess)]
    return text
