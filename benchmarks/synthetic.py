"""Models of published dimensions with random weights, and rows for them. Nothing is downloaded."""

import math
import random
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from adaptgrit.export.weights import write_shards
from adaptgrit.system.devices import pick_device

_Shapes = dict[str, torch.Size]
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# The family, the sizes above, the vocabulary, and whether the head is tied.
SHAPES = {
    "toy": ("llama", (64, 128, 2, 4, 2), 512, False),
    "mistral-7b": ("mistral", (4096, 14336, 32, 32, 8), 32000, False),
    "qwen3-8b": ("qwen3", (4096, 12288, 36, 32, 8), 151936, False),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 6144, 48, 32, 4), 151936, False),
    "llama-3.1-8b": ("llama", (4096, 14336, 32, 32, 8), 128256, False),
}
_EXPERTS = {
    "qwen3-30b-a3b": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128},
}
_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }} {{ message['content'] }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def config_of(name: str, **overrides: int) -> Any:
    family, sizes, vocabulary, tied = SHAPES[name]
    options = {"vocab_size": vocabulary, "tie_word_embeddings": tied, "max_position_embeddings": 131072}
    options |= dict(zip(_SIZES, sizes, strict=True)) | {"eos_token_id": 1, "dtype": "bfloat16"} | overrides
    return transformers.AutoConfig.for_model(family, **_EXPERTS.get(name, {}) | options)


def random_model(name: str, parent: Path, **overrides: int) -> Path:
    """Its folder, in bf16. One that is already there is used again."""
    folder = parent / "-".join([name, *map(str, overrides.values())])
    return _write_model(folder, config_of(name, **overrides), _write_every_block)


def repeated_block_model(name: str, parent: Path) -> Path:
    """The folder of a model of full depth whose blocks all have the same values, so that it stores only one.

    Llama-3.1-8B takes 2.5 GB instead of 16. adaptgrit loads a copy for each block, so a step does the same arithmetic
    and moves the same bytes as with distinct blocks.
    """
    return _write_model(parent / f"{name}-repeated-block", config_of(name), _write_one_block)


def _write_model(folder: Path, config: Any, write_weights: Callable[[Path, _Shapes], None]) -> Path:
    if folder.exists():
        return folder
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # There is no fsync, which would wait for gigabytes that are read straight back from the page cache.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staging = Path(scratch) / folder.name
        config.save_pretrained(staging)
        byte_tokenizer().save_pretrained(staging)
        write_weights(staging, {key: tensor.shape for key, tensor in skeleton.named_parameters()})
        staging.rename(folder)
    return folder


def _write_every_block(folder: Path, shapes: _Shapes) -> None:
    write_shards(folder, _random_weights(shapes))


def _write_one_block(folder: Path, shapes: _Shapes) -> None:
    """torch.save stores a tensor once however many keys it has, which safetensors cannot do."""
    sources = {key: re.sub(r"\.layers\.\d+\.", ".layers.0.", key) for key in shapes}
    weights = dict(_random_weights({source: shapes[source] for source in sources.values()}))
    torch.save({key: weights[source] for key, source in sources.items()}, folder / "pytorch_model.bin")


def _random_weights(shapes: _Shapes) -> Iterator[tuple[str, torch.Tensor]]:
    """Draw on the GPU if there is one, and yield each tensor on the host."""
    generator = torch.Generator(pick_device()).manual_seed(0)
    for key, shape in shapes.items():
        values = torch.ones(shape, dtype=torch.bfloat16, device=generator.device)
        if "norm" not in key:
            values.normal_(std=0.02, generator=generator)
        yield key, values.cpu()


def byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """A token for each byte of text, so that a row's length is exact under any family's tokenizer class."""
    tokens = ["<unk>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="</s>", chat_template=_TEMPLATE
    )


def _text(generator: random.Random, median: int, spread: float) -> str:
    length = max(2, round(generator.lognormvariate(math.log(median), spread)))
    return "".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=length))


def pair_rows(count: int, passage_tokens: int, spread: float = 0.4) -> list[dict[str, Any]]:
    """Lengths are log-normal around the given median, as those of real text are."""
    generator = random.Random(0)
    return [
        {"query": _text(generator, 20, spread), "pos": [_text(generator, passage_tokens, spread)]} for _ in range(count)
    ]


def chat_rows(count: int, num_tokens: int, spread: float = 0.8) -> list[dict[str, Any]]:
    generator, roles = random.Random(1), ("user", "assistant")
    return [
        {"messages": [{"role": role, "content": _text(generator, num_tokens // 2, spread)} for role in roles]}
        for _ in range(count)
    ]
