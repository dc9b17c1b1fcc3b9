"""The tokenizer as the run used it."""

import copy

from transformers import PreTrainedTokenizerBase

from adaptgrit.runs.manifest import Manifest


def as_trained(tokenizer: PreTrainedTokenizerBase, manifest: Manifest) -> PreTrainedTokenizerBase:
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = manifest.eos_token
    if manifest.chat_template is not None:
        tokenizer.chat_template = manifest.chat_template
    return tokenizer
