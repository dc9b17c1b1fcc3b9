"""A base model as far as it can be known without its weights."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from transformers import (
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError, summarise
from adaptgrit.pretrained.empty_weights import empty_weights
from adaptgrit.pretrained.hub import ModelFiles, locate_model
from adaptgrit.shared_state import TORCH_STATE_LOCK


@dataclass(frozen=True)
class BaseModel:
    """The files, config and tokenizer of the pretrained model that adapters are put on."""

    files: ModelFiles
    config: Any
    trust_remote_code: bool
    # Whether bitsandbytes has already quantised it to 4 bits. `config` describes it without that.
    is_quantised: bool = False
    # --add_tokens, each with the ids that used to spell it. `config` and `tokenizer` have room for them.
    added_tokens: dict[str, list[int]] = field(default_factory=dict)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = _load_tokenizer(self.files, self.trust_remote_code)
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in self.added_tokens])
        return tokenizer

    @property
    def added_ids(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(list(self.added_tokens)) if self.added_tokens else []

    def with_tokens(self, tokens: Sequence[str]) -> "BaseModel":
        """Return this base with new tokens in its tokenizer, and room for them in its config."""
        if not tokens:
            return self
        if known := sorted(self.tokenizer.get_vocab().keys() & set(tokens)):
            raise InputError(f"{known[0]} is already a token of {self.files.name}.\nLeave it out of --add_tokens.")
        spellings = {token: self.tokenizer.encode(token, add_special_tokens=False) or [0] for token in tokens}
        grown = replace(self, config=copy.deepcopy(self.config), added_tokens=spellings)
        sizes = grown.config.get_text_config()
        sizes.vocab_size = max(sizes.vocab_size, max(grown.added_ids) + 1)
        return grown

    @property
    def has_tokenizer(self) -> bool:
        return any(self.files.folder.glob("tokenizer*")) or any(self.files.folder.glob("vocab*"))

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype of the stored weights, as the config declares it."""
        return self.config.dtype or self.config.get_text_config().dtype or torch.bfloat16

    @property
    def max_positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vector_width(self) -> int:
        # OPT-350m projects its states to a narrower size.
        config = self.config.get_text_config()
        return getattr(config, "word_embed_proj_dim", config.hidden_size)

    def check_vector_sizes(self, sizes: Iterable[int], flag: str) -> None:
        """Refuse embedding sizes that this model cannot be truncated to, naming the `flag` that gave them."""
        if wrong := [size for size in sizes if not 0 < size <= self.vector_width]:
            raise InputError(
                f"{flag} is {wrong[0]}, and the vectors of {self.files.name} have {self.vector_width} values.\n"
                f"Give a size from 1 to {self.vector_width}."
            )

    def not_the_trained_one(self, flag: str) -> InputError:
        """Return the error for a base that differs from the one that a run was trained on."""
        return InputError(
            f"the weights of {self.files.name} are not those that the run was trained on.\n"
            f"Point {flag} at the same base."
        )

    @property
    def skeleton(self) -> PreTrainedModel:
        """A shared model without weights, for looking up names and shapes. Nothing may change it."""
        # Python 3.11's cached_property has a lock of its own, which would deadlock if it were taken before this one.
        with TORCH_STATE_LOCK:
            return self._skeleton

    @cached_property
    def _skeleton(self) -> PreTrainedModel:
        return self.build_skeleton(torch.float32)

    def build_skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        """Build the stock model with its parameters on the meta device. Buffers, such as RoPE's, are real."""
        config = copy.deepcopy(self.config)
        try:
            # transformers changes torch's default dtype while it builds.
            with TORCH_STATE_LOCK, empty_weights():
                return AutoModelForCausalLM.from_config(
                    config, dtype=dtype, trust_remote_code=self.trust_remote_code, **attention_options(config)
                )
        except (ValueError, KeyError, TypeError, ImportError) as error:
            raise InputError(
                f"{self.files.name} ({config.model_type}) cannot be built as a causal language model: "
                f"{summarise(error)}.\nChoose a decoder-only base model, such as a Llama, Mistral or Qwen."
            ) from error


def open_base(name: str, revision: str | None = None, trust_remote_code: bool = False) -> BaseModel:
    """Locate a Hub or local model and read its config. No weights are downloaded yet."""
    files = locate_model(name, revision, with_code=trust_remote_code)
    config = _read_config(files, trust_remote_code)
    if config.is_encoder_decoder:
        raise InputError(f"{name} ({config.model_type}) is an encoder-decoder model.\nChoose a decoder-only one.")
    quantisation = vars(config).pop("quantization_config", None)
    if quantisation and not (quantisation.get("load_in_4bit") or quantisation.get("_load_in_4bit")):
        raise InputError(
            f"{name} is stored quantised, and not in the 4 bits of bitsandbytes.\n"
            "Give its 16-bit original; --bits 4 quantises while loading."
        )
    return BaseModel(files, config, trust_remote_code, is_quantised=bool(quantisation))


def open_base_of(config: TrainConfig) -> BaseModel:
    base = open_base(config.base.model, config.base.revision, config.base.trust_remote_code)
    return base.with_tokens(config.adapter.add_tokens)


def _read_config(files: ModelFiles, trust_remote_code: bool) -> Any:
    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{files.name} needs Python code that comes with it.\nRead that code, then pass --trust_remote_code."
            ) from None
        raise InputError(
            f"the config.json of {files.name} cannot be used: {summarise(error)}.\n"
            "Check the file, or upgrade transformers if the model is new."
        ) from error
    # Some embedding models say false here, which would let a generating model see its future.
    config.is_causal = config.get_text_config().is_causal = True
    if not trust_remote_code:
        vars(config).pop("auto_map", None)
        # A config may name a kernel on the Hub here, which transformers would download and import.
        config._attn_implementation = config._experts_implementation = None
    return config


def attention_options(config: Any) -> dict[str, str]:
    """Return the options that make stock transformers exact for this model. Its SDPA cannot cap attention scores."""
    return {"attn_implementation": "eager"} if getattr(config.get_text_config(), "attn_logit_softcapping", None) else {}


def _load_tokenizer(files: ModelFiles, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    remedy = "Give a model that has a tokenizer.json with an end-of-sequence token."
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise InputError(f"the tokenizer of {files.name} cannot be loaded: {summarise(error)}.\n{remedy}") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not tokenizer.is_fast or tokenizer.eos_token is None or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise InputError(f"{files.name} has no usable tokenizer.\n{remedy}")
    if not trust_remote_code:
        tokenizer.init_kwargs.pop("auto_map", None)
    return tokenizer
