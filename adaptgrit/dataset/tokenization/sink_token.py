"""Chooses the token that begins every embedded text, and so becomes the attention sink."""

import re
from collections.abc import Collection

from transformers import PreTrainedTokenizerBase

from adaptgrit.dataset import builtin
from adaptgrit.dataset.tokenization.encoding import Encoder

# Some tokenizers reserve thousands, which are all alike.
_MAX_OTHER_TOKENS = 64
# A marker, unless a model may write it while it reasons or calls a tool, or it stands in for an image or a sound.
_FREE_MARKER = re.compile(
    r"<(?!.*(think|thought|reason|tool|function|image|img|vision|video|audio))\S+>", re.IGNORECASE
)


def choose_sink_token(tokenizer: PreTrainedTokenizerBase, template: str, pools_eos: bool = False) -> str | None:
    """Return the tokenizer's BOS if it adds one, and otherwise the special token that chats hold least.

    The change that keeps the sink also acts on this token within a chat. A token that opens chats opens every turn too,
    as ChatML's does, and is never chosen. A BOS sees only itself there in any case. Nor is the token that ends a text
    chosen if that one is pooled, since it would attend to itself too and give every text the same vector.
    """
    encoder = Encoder(tokenizer, template, pools_eos)
    pooled = encoder.trailing[-1] if pools_eos else None
    if encoder.leading:
        bos = encoder.leading[0]
        return None if bos == pooled else tokenizer.convert_ids_to_tokens(bos)
    chats = builtin.calibration_chats(encoder, max_length=2**16)
    ends_of_text = sorted(token for token in tokenizer.get_added_vocab() if "endoftext" in token.replace("_", ""))
    named = [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token]
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in [*ends_of_text, *named] if token}
    taken = {pooled, *(int(chat.ids[0]) for chat in chats)}
    candidates = [token for token, number in ids.items() if number not in taken]
    return min(candidates, key=lambda token: sum((chat.ids == ids[token]).sum() for chat in chats), default=None)


def other_sink_tokens(tokenizer: PreTrainedTokenizerBase, encoder: Encoder, taken: Collection[int]) -> list[int]:
    """Return the other markers, such as <reponame>, that could begin each text. A tokenizer's BOS leaves none.

    Args:
        tokenizer: The base's tokenizer.
        encoder: The run's encoder, with the token of `choose_sink_token`.
        taken: Tokens that the run uses. Those that end a text, and those of the chat template, are left out too.
    """
    if encoder.leading:
        return []
    used = {*taken, *encoder.text_leading, *encoder.trailing, encoder.eos}
    markers = {token: number for token, number in tokenizer.get_added_vocab().items() if _FREE_MARKER.fullmatch(token)}
    free = sorted(number for token, number in markers.items() if number not in used and token not in encoder.template)
    return free[:_MAX_OTHER_TOKENS]
