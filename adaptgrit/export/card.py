"""Writes a merged model's card, including the commands that serve it."""

import re
from pathlib import Path

import yaml

from adaptgrit.config.settings import MergeBase
from adaptgrit.export.verification import Verification
from adaptgrit.results import GgufResult
from adaptgrit.runs.checkpoint import Checkpoint

_SKILLS = {"unified": "retrieve and to answer", "embedding": "retrieve", "generative": "answer"}
_VLLM_RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)


def _escape_markup(name: str) -> str:
    """Escape `name` with character references, which neither Markdown nor HTML interprets as markup."""
    return re.sub(r"[^a-zA-Z0-9/.,() -]", lambda match: f"&#{ord(match[0])};", name)


def _describe_adapter_rank(checkpoint: Checkpoint) -> str:
    """Give the rank of RUN/adapter, which PiSSA doubles and the sink raises by one, and vLLM's limit for it."""
    rank = max(spec.rank for spec in checkpoint.adapters.values()) * (2 if checkpoint.principal else 1)
    rank += bool(checkpoint.sink_changes)
    if any(spec.use_dora for spec in checkpoint.adapters.values()):
        return f"rank {rank}; vLLM takes no DoRA adapter, so serve this folder"
    limit = next((limit for limit in _VLLM_RANK_LIMITS if limit >= rank), None)
    return f"rank {rank}; " + (
        f"vLLM needs <code>--max-lora-rank {limit}</code>" if limit else "that is more than vLLM takes"
    )


def write_card(
    folder: Path,
    checkpoint: Checkpoint,
    base: MergeBase,
    serving: str,
    verification: Verification,
    gguf: GgufResult | None,
) -> None:
    """Write the model card, README.md, with the training settings, the verification result and `serving`."""
    settings = checkpoint.manifest.settings
    objective, on_hub = settings.objective, settings.base.revision is not None
    base_name = settings.base.model if on_hub else Path(settings.base.model).name
    header = {"library_name": "transformers", "tags": ["adaptgrit"]} | ({"base_model": base_name} if on_hub else {})
    facts = {
        "Adapter": f"{settings.adapter.title} of rank {settings.adapter.lora_r}",
        "Base in training": "NF4" if settings.base.bits == 4 else settings.base.dtype,
        "Steps": checkpoint.state.step,
        "Merged into": "the base as it was trained" if base == "trained" else "the original base",
    }
    if checkpoint.manifest.embeds:
        facts["Embedding"] = (
            f"{objective.pooling_method} pooling, {'causal' if objective.embeds_causally else 'bidirectional'}"
        )
    if token := checkpoint.manifest.sink_token:
        facts["Attention sink"] = f"kept; every embedded text begins with <code>{_escape_markup(token)}</code>"
    if checkpoint.manifest.has_peft_adapter:
        facts["The run's PEFT adapter"] = _describe_adapter_rank(checkpoint)
    if objective.matryoshka_dims:
        facts["Vectors may be cut to"] = ", ".join(map(str, objective.matryoshka_dims))
    facts |= {
        f"Deviation of {name} from the trained model": f"{value:.1e}" for name, value in verification.deviation.items()
    }
    facts["Check against the trained model"] = verification.verdict
    if gguf:
        facts |= {
            f"{gguf.path.name} in llama.cpp: cosine, {kind}": f"{value:.4f}" for kind, value in gguf.cosines.items()
        }
        facts |= {f"{gguf.path.name} in llama.cpp: chat, {name}": f"{value:.3f}" for name, value in gguf.chat.items()}
    lineage = checkpoint.manifest.lineage.describe(with_paths=False)
    facts |= {title: _escape_markup(fact) for title, fact in lineage.items()}
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# A model trained to {_SKILLS[checkpoint.manifest.skills]}\n\n"
        f"Made from <code>{_escape_markup(base_name)}</code> with adaptgrit. The base model's licence applies.\n\n"
        f"| | |\n|---|---|\n{table}\n\n## Use\n\n{serving}\n",
        encoding="utf-8",
    )
