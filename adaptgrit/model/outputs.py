"""A model's outputs on a few fixed texts: the evidence by which a rebuilt or merged model is known to be the same."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedTokenizerBase

from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.spec import AdapterSpec
from adaptgrit.backends.devices import CPU
from adaptgrit.dataset.batching.packing import pack
from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.tokens import Tokens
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


def encode_prompted_probes(encoder: Encoder, prompts: Mapping[str, str], limits: Mapping[str, int]) -> list[Tokens]:
    """A probe text as a "query" and as a "document", each with that role's prompt and within its length limit."""
    prompted = []
    for role, text in (("query", PROBE_TEXTS[1]), ("document", PROBE_TEXTS[0])):
        # A limit may leave no room after a prompt that no row was trained with.
        with suppress(BadRow):
            prompted.append(encoder.encode_prefixed(prompts[role], text, limits[role]).tokens)
    return prompted


@dataclass(frozen=True)
class ProbeRecord:
    """What a checkpoint keeps: the probe tokens, and the outputs on them before training and now."""

    texts: list[Tokens]
    untrained: dict[str, torch.Tensor]
    trained: dict[str, torch.Tensor]
    # A query and a document with their prompts, as training encodes them. They are embedded after `texts`.
    prompted: list[Tokens] = field(default_factory=list)
    # From `compute_adapter_outputs`. Older checkpoints have none.
    adapters: torch.Tensor | None = None

    @property
    def has_diverged(self) -> bool:
        """Whether an output is not finite, or has collapsed to zero, as a norm makes it when its input overflows."""
        for name, outputs in self.trained.items():
            norms, before = outputs.norm(dim=-1), self.untrained[name].norm(dim=-1)
            if not norms.isfinite().all() or ((norms == 0) & (before != 0)).any():
                return True
        return False


@torch.no_grad()
def compute_outputs(
    model: GritModel, texts: list[Tokens], logits: bool, embeddings: bool, prompted: Sequence[Tokens] = ()
) -> dict[str, torch.Tensor]:
    """The "logits" of `texts`, for evenly spaced tokens of the vocabulary, and the "embeddings" of all texts."""
    outputs = {}
    if logits:
        with model.precise_logits():
            everything = model.stock_logits(pack(texts, model.device))
        stride = max(1, everything.shape[1] // _NUM_LOGIT_COLUMNS)
        outputs["logits"] = centred(everything[:, ::stride]).cpu().contiguous()
    if embeddings:
        outputs["embeddings"] = model(pack([*texts, *prompted], model.device), "embed").cpu()
    return outputs


@torch.no_grad()
def compute_adapter_outputs(
    factors: dict[str, Factors], principal: dict[str, Factors], specs: Mapping[str, AdapterSpec]
) -> torch.Tensor:
    """A row for each adapter, in order of name: a summary of what its training adds to its layer's output.

    In 16 bits, rounding can hide one adapter's whole effect on the model's outputs. These are exact on any device.
    """

    def waves(size: int) -> torch.Tensor:
        return torch.arange(1, 4 * size + 1, dtype=torch.float64).view(size, 4).sin()

    rows = []
    for name in sorted(factors):
        change = factors[name].to(CPU).minus(principal[name].to(CPU) if name in principal else None)
        outputs = specs[name].scale * change.b.double() @ (change.a.double() @ waves(change.a.shape[1]))
        if change.magnitude is not None:
            outputs += change.magnitude[:, None]
        rows.append((outputs * waves(len(outputs))).sum(0))
    return torch.stack(rows)


def recompute_outputs(model: GritModel, probes: ProbeRecord) -> dict[str, torch.Tensor]:
    """Another model's outputs of the kinds that `probes` holds."""
    kinds = probes.trained.keys()
    return compute_outputs(model, probes.texts, "logits" in kinds, "embeddings" in kinds, probes.prompted)


def compare_outputs(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: relative_error(found[name], expected[name]) for name in sorted(expected, reverse=True)}
