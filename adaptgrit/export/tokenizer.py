"""The tokenizer as the run used it."""

import copy

from transformers import AddedToken, PreTrainedTokenizerBase

from adaptgrit.runs.manifest import Manifest


def as_trained(tokenizer: PreTrainedTokenizerBase, manifest: Manifest) -> PreTrainedTokenizerBase:
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = manifest.eos_token
    if manifest.chat_template is not None:
        tokenizer.chat_template = manifest.chat_template
    # A new token is plain text, which decoding keeps, unless it ends replies.
    ends = [token for token in manifest.stop_tokens if token in manifest.settings.adapter.add_tokens]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in ends], special_tokens=True)
    return tokenizer
