"""Prepares the tokenizer that is saved with an exported model."""

import copy
from pathlib import Path

from transformers import AddedToken, PreTrainedTokenizerBase

from adaptgrit.pretrained.base import set_chat_template
from adaptgrit.runs.manifest import Manifest


def as_trained(tokenizer: PreTrainedTokenizerBase, manifest: Manifest) -> PreTrainedTokenizerBase:
    """Return a copy of `tokenizer` with the run's EOS token, chat template and added stop tokens."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = manifest.eos_token
    if manifest.chat_template is not None:
        set_chat_template(tokenizer, manifest.chat_template)
    # Only added stop tokens are marked special. Other added tokens stay plain text, so that decoding keeps them.
    stops = [token for token in manifest.stop_tokens if token in manifest.settings.adapter.add_tokens]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in stops], special_tokens=True)
    return tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
