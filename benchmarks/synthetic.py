"""Models of published dimensions with random weights, and rows for them. Nothing is downloaded."""

import math
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from adaptgrit.atomic import writing_folder
from adaptgrit.backends.devices import pick_device
from adaptgrit.export.shards import write_shards

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# The family, the sizes above, the vocabulary, and whether the head is tied.
SHAPES = {
    "toy": ("llama", (64, 128, 2, 4, 2), 512, False),
    "qwen2-40m": ("qwen2", (512, 4096, 4, 8, 2), 12000, False),
    "qwen3-moe-120m": ("qwen3_moe", (512, 1024, 8, 8, 2), 12000, False),
    "smollm2-135m": ("llama", (576, 1536, 30, 9, 3), 49152, True),
    "smollm2-360m": ("llama", (960, 2560, 32, 15, 5), 49152, True),
    "tinyllama-1.1b": ("llama", (2048, 5632, 22, 32, 4), 32000, False),
    "mistral-7b": ("mistral", (4096, 14336, 32, 32, 8), 32000, False),
    "qwen3-8b": ("qwen3", (4096, 12288, 36, 32, 8), 151936, False),
    "llama-3.1-8b": ("llama", (4096, 14336, 32, 32, 8), 128256, False),
    "llama-3.1-70b": ("llama", (8192, 28672, 80, 64, 8), 128256, False),
}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }} {{ message['content'] }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def config_of(name: str, **overrides: int) -> Any:
    family, sizes, vocabulary, tied = SHAPES[name]
    options = {"vocab_size": vocabulary, "tie_word_embeddings": tied, "max_position_embeddings": 131072}
    options |= dict(zip(_SIZES, sizes, strict=True)) | {"eos_token_id": 1, "dtype": "bfloat16"} | overrides
    return transformers.AutoConfig.for_model(family, **(_EXPERTS if family == "qwen3_moe" else {}) | options)


def random_model(name: str, parent: Path, **overrides: int) -> Path:
    """Its folder, in bf16. One that is already there is used again."""
    folder = parent / "-".join([name, *map(str, overrides.values())])
    if folder.exists():
        return folder
    config = config_of(name, **overrides)
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator(pick_device()).manual_seed(0)

    def draw(key: str, shape: torch.Size) -> torch.Tensor:
        values = torch.ones(shape, dtype=torch.bfloat16, device=generator.device)
        return (values if "norm" in key else values.normal_(std=0.02, generator=generator)).cpu()

    with writing_folder(folder) as staging:
        write_shards(staging, ((key, draw(key, tensor.shape)) for key, tensor in skeleton.named_parameters()))
        config.save_pretrained(staging)
        byte_tokenizer().save_pretrained(staging)
    return folder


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
