"""Records a model's outputs on a few fixed probe texts, to verify that a rebuilt or merged model is the same."""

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


def encode_probes(
    tokenizer: PreTrainedTokenizerBase, added_tokens: Sequence[str] = (), sink_token: str | None = None
) -> list[Tokens]:
    """Return the tokenised probe texts, followed by a text made of `added_tokens` if there are any."""
    texts = [*PROBE_TEXTS, *([" ".join(added_tokens)] if added_tokens else [])]
    sink = [tokenizer.convert_tokens_to_ids(sink_token)] if sink_token else []
    sequences = (tokenizer(text)["input_ids"][:_MAX_PROBE_TOKENS] for text in texts)
    return [Tokens.masked_from(ids if ids[:1] == sink else sink + ids, 0) for ids in sequences]


def encode_prompted_probes(encoder: Encoder, prompts: Mapping[str, str], limits: Mapping[str, int]) -> list[Tokens]:
    """Return one probe encoded as a "query" and one as a "document", with that role's prompt and length limit."""
    prompted = []
    for role, text in (("query", PROBE_TEXTS[1]), ("document", PROBE_TEXTS[0])):
        # Skip a role whose prompt fills its length limit. That can happen if no training row used the prompt.
        with suppress(BadRow):
            prompted.append(encoder.encode_prefixed(prompts[role], text, limits[role]).tokens)
    return prompted


@dataclass(frozen=True)
class ProbeRecord:
    """The probe tokens, and the model's outputs on them before training and at the checkpoint that stores them."""

    texts: list[Tokens]
    untrained: dict[str, torch.Tensor]
    trained: dict[str, torch.Tensor]
    # A query and a document with their prompts, as training encodes them. They are embedded after `texts`.
    prompted: list[Tokens] = field(default_factory=list)
    # The result of `compute_adapter_outputs`. None in older checkpoints.
    adapters: torch.Tensor | None = None

    @property
    def has_diverged(self) -> bool:
        """Whether an output is not finite or has collapsed to zero, as when a norm layer's input overflows."""
        for name, outputs in self.trained.items():
            norms, before = outputs.norm(dim=-1), self.untrained[name].norm(dim=-1)
            if not norms.isfinite().all() or ((norms == 0) & (before != 0)).any():
                return True
        return False


@torch.no_grad()
def compute_outputs(
    model: GritModel, texts: list[Tokens], logits: bool, embeddings: bool, prompted: Sequence[Tokens] = ()
) -> dict[str, torch.Tensor]:
    """Return the model's "logits", its "embeddings" or both, on the CPU.

    The logits are those of `texts`, centred, for an evenly spaced sample of the vocabulary. The embeddings are those of
    `texts` followed by `prompted`.
    """
    outputs = {}
    if logits:
        with model.precise_logits():
            all_logits = model.stock_logits(pack(texts, model.device))
        stride = max(1, all_logits.shape[1] // _NUM_LOGIT_COLUMNS)
        outputs["logits"] = centred(all_logits[:, ::stride]).cpu().contiguous()
    if embeddings:
        outputs["embeddings"] = model(pack([*texts, *prompted], model.device), "embed").cpu()
    return outputs


@torch.no_grad()
def compute_adapter_outputs(
    factors: dict[str, Factors], principal: dict[str, Factors], specs: Mapping[str, AdapterSpec]
) -> torch.Tensor:
    """Return one row per adapter, sorted by name, that summarises what training added to its layer's output.

    In a 16-bit dtype, rounding can hide one adapter's whole effect on the model's outputs. These summaries are computed
    in fp64 on the CPU, so they are exact whichever device holds the model.
    """

    def sinusoids(size: int) -> torch.Tensor:
        return torch.arange(1, 4 * size + 1, dtype=torch.float64).view(size, 4).sin()

    rows = []
    for name in sorted(factors):
        change = factors[name].to(CPU).minus(principal[name].to(CPU) if name in principal else None)
        outputs = specs[name].scale * change.b.double() @ (change.a.double() @ sinusoids(change.a.shape[-1]))
        outputs = outputs.flatten(0, -2)
        if change.magnitude is not None:
            outputs += change.magnitude[:, None]
        rows.append((outputs * sinusoids(len(outputs))).sum(0))
    return torch.stack(rows)


def recompute_outputs(model: GritModel, probes: ProbeRecord) -> dict[str, torch.Tensor]:
    """Return `model`'s outputs on the recorded probe tokens, for the kinds of output that `probes` holds."""
    kinds = probes.trained.keys()
    return compute_outputs(model, probes.texts, "logits" in kinds, "embeddings" in kinds, probes.prompted)


def compare_outputs(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> dict[str, float]:
    """Return the relative error of each kind of output, logits first."""
    return {name: relative_error(found[name], expected[name]) for name in sorted(expected, reverse=True)}
