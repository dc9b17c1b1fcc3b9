"""The tokenizer as the run used it."""

import copy
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from adaptgrit.runs.manifest import Manifest


def write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase, manifest: Manifest) -> None:
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = manifest.eos_token
    if manifest.chat_template is not None:
        tokenizer.chat_template = manifest.chat_template
    tokenizer.save_pretrained(folder)
