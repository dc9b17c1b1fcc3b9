"""A model's outputs on a few fixed texts: the evidence by which a rebuilt or merged model is known to be the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from adaptgrit.dataset.packing import pack
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.agreement import centred, relative_error
from adaptgrit.model.grit import GritModel

PROBE_TEXTS = (
    "The lighthouse keeper wrote down the time of every ship that passed.",
    "Why does bread rise?",
    "def area(r): return 3.14 * r ** 2",
)
_MAX_PROBE_TOKENS = 24
_NUM_LOGIT_COLUMNS = 1024


def encode_probes(tokenizer: PreTrainedTokenizerBase, added_tokens: Sequence[str] = ()) -> list[Tokens]:
    texts = [*PROBE_TEXTS, *([" ".join(added_tokens)] if added_tokens else [])]
    return [Tokens.masked_from(tokenizer(text)["input_ids"][:_MAX_PROBE_TOKENS], 0) for text in texts]


@dataclass(frozen=True)
class ProbeRecord:
    """What a checkpoint keeps: the probe tokens, and the outputs on them before training and now."""

    texts: list[Tokens]
    untrained: dict[str, torch.Tensor]
    trained: dict[str, torch.Tensor]


@torch.no_grad()
def compute_outputs(model: GritModel, texts: list[Tokens], logits: bool, embeddings: bool) -> dict[str, torch.Tensor]:
    """ "logits" at every position for evenly spaced tokens of the vocabulary, and "embeddings" of every text."""
    batch = pack(texts, model.device)
    outputs = {}
    if logits:
        with model.precise_logits():
            everything = model.stock_logits(batch)
        stride = max(1, everything.shape[1] // _NUM_LOGIT_COLUMNS)
        outputs["logits"] = centred(everything[:, ::stride]).cpu().contiguous()
    if embeddings:
        outputs["embeddings"] = model(batch, "embed").cpu()
    return outputs


def compare_outputs(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: relative_error(found[name], expected[name]) for name in sorted(expected, reverse=True)}
