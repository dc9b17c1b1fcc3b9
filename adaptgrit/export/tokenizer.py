"""Prepares the tokenizer that is saved with an exported model."""

import copy
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from adaptgrit.dataset.tokenization.added_tokens import can_be_taken_for_bytes
from adaptgrit.errors import InputError
from adaptgrit.pretrained.base import BaseModel, set_chat_template
from adaptgrit.runs.manifest import Manifest


def as_trained(tokenizer: PreTrainedTokenizerBase, manifest: Manifest) -> PreTrainedTokenizerBase:
    """Return a copy of `tokenizer` with the run's EOS token, chat template and added stop tokens."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = manifest.eos_token
    if manifest.chat_template is not None:
        set_chat_template(tokenizer, manifest.chat_template, manifest.named_templates)
    # Only added stop tokens are marked special. Other added tokens stay plain text, so that decoding keeps them.
    stops = [token for token in manifest.stop_tokens if token in manifest.settings.adapter.add_tokens]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in stops], special_tokens=True)
    return tokenizer


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, added_tokens: Iterable[str], folder: Path) -> None:
    """Save the tokenizer, under the generic class if its decoder respells added tokens. A family's would not."""
    tokenizer.save_pretrained(folder)
    if any(map(can_be_taken_for_bytes, added_tokens)):
        path = folder / "tokenizer_config.json"
        config = json.loads(path.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        path.write_text(json.dumps(config, indent=2) + "\n")


def check_added_tokens_decode(base: BaseModel) -> None:
    """Refuse a token that an export would garble: transformers loads some families with their own class regardless."""
    if not (at_risk := [token for token in base.added_tokens if can_be_taken_for_bytes(token)]):
        return
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(base.tokenizer, at_risk, Path(folder))
        reloaded: Any = AutoTokenizer.from_pretrained(folder, config=base.config, trust_remote_code=False)
    for token in at_risk:
        if (decoded := reloaded.decode([reloaded.convert_tokens_to_ids(token)])) != token:
            raise InputError(
                f"--add_tokens {token} would decode as {decoded}, since transformers reads its letters as bytes in a "
                f"{base.config.model_type} model.\nLeave it out, or spell it in ASCII."
            )
