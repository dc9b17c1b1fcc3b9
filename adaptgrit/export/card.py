"""A merged model's card, with the commands that serve it in each tool."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import yaml

from adaptgrit.config.settings import QUANTISED_FORMATS, MergeBase
from adaptgrit.dataset.tokenization.default_system import default_system_of
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.export.gguf import EMBEDDING_MODELFILE, GGUF_FOLDER, suits_ollama, vector_obstacle
from adaptgrit.export.llama_cpp import CHAT, EMBED, PRESETS_FILE
from adaptgrit.export.side_files import BIDIRECTIONAL_IN_TEI
from adaptgrit.export.verification import Verification
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.objectives.registry import metric_titles
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.peft_adapter import as_trained
from adaptgrit.utils.results import GgufResult

# A title, and the code under it. A remark has no code.
_Block = tuple[str, list[str]]

# By their source. Each of vLLM's model files has to opt in to `is_causal`, and any other stays causal without a word.
_BIDIRECTIONAL_IN_VLLM = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
# TEI's Llama and Mistral load only weights that were saved without an LM head's "model." prefix.
_LOADED_BY_TEI = ("qwen2", "qwen3")
_MAX_VLLM_CONTEXT = 32768

_SKILLS = {"unified": "retrieve and to answer", "embedding": "retrieve", "generative": "answer"}
_VLLM_RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)

_QUOTED_TOKENS_CAVEAT = (
    "If a message contains the chat template's special tokens, other tools read them as the start or end of a turn. "
    "Remove them from untrusted text."
)
_DEFAULT_SYSTEM_CAVEAT = (
    "A chat without a system message gets the one that the model was trained with. For general chat, send another."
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
        "Base in training": QUANTISED_FORMATS.get(settings.base.bits, settings.base.dtype),
        # Only `save_run` writes a checkpoint at step 0.
        "Steps": checkpoint.state.step or "taken in another trainer",
        "Merged into": "the base as it was trained" if base == "trained" else "the original base",
    }
    if checkpoint.manifest.embeds:
        direction = "causal" if objective.embeds_causally else "bidirectional"
        facts["Embedding"] = f"{objective.pooling_method} pooling, {direction}"
    if token := checkpoint.manifest.sink_token:
        facts["Attention sink"] = f"kept; every embedded text begins with <code>{_escape_markup(token)}</code>"
    system = default_system_of(checkpoint.manifest.chat_template)
    if system:
        facts["Default system message"] = f"<code>{_escape_markup(system)}</code>"
    if checkpoint.manifest.has_peft_adapter:
        facts["The run's PEFT adapter"] = _describe_adapter_rank(checkpoint)
    if objective.matryoshka_dims:
        facts["Vectors may be cut to"] = ", ".join(map(str, objective.matryoshka_dims))
    for name, value in verification.deviation.items():
        facts[f"Deviation of {name} from the trained model"] = f"{value:.1e}"
    for name, value in checkpoint.reference_outputs.int8_gap.items():
        facts[f"Deviation of {name} under training's int8 matmuls"] = f"{value:.1e}"
    facts["Check against the trained model"] = verification.verdict
    if gguf:
        for kind, value in gguf.cosines.items():
            facts[f"{gguf.path.name} in llama.cpp: cosine, {kind}"] = f"{value:.4f}"
        for name, value in gguf.chat.items():
            facts[f"{gguf.path.name} in llama.cpp: chat, {name}"] = f"{value:.3f}"
    lineage = checkpoint.manifest.lineage.describe(with_paths=False)
    facts |= {title: _escape_markup(fact) for title, fact in lineage.items()}
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"# A model trained to {_SKILLS[checkpoint.manifest.skills]}\n\n"
        f"Made from <code>{_escape_markup(base_name)}</code> with adaptgrit. The base model's licence applies.\n\n"
        f"| | |\n|---|---|\n{table}\n\n{_held_out_section(checkpoint)}## Use\n\n{serving}\n",
        encoding="utf-8",
    )


def _held_out_section(checkpoint: Checkpoint) -> str:
    """Return the held-out scores of the checkpoint's step beside those of step 0, if it was evaluated."""
    before, after = checkpoint.state.initial_scores, checkpoint.state.scores
    if not after:
        return ""
    lines = ["| Metric | Before training | After |", "|---|---|---|"]
    for name, value in after.items():
        earlier = f"{before[name]:.3f}" if name in before else ""
        lines.append(f"| {_escape_markup(metric_titles().get(name, name))} | {earlier} | {value:.3f} |")
    caveat = "These are the scores of the model as it was trained, on the run's held-out rows."
    if "ndcg@10" in after:
        caveat += " Retrieval is by the single vector, without reranking."
    return "## Held-out scores\n\n" + "\n".join(lines) + f"\n\n{caveat}\n\n"


class Usage:
    """The commands that serve a merged folder. `embeds` says whether it has sentence-transformers' files."""

    def __init__(self, manifest: Manifest, base: BaseModel, embeds: bool, embed_only: bool) -> None:
        objective, tokenizer = manifest.settings.objective, as_trained(base.tokenizer, manifest)
        self.manifest, self.embeds, self.is_causal = manifest, embeds, objective.embeds_causally
        self.chats = not embed_only and (manifest.generates or (manifest.has_head and not embeds))
        self.family, self.context_length = base.config.get_text_config().model_type, base.max_positions
        self.has_template = bool(tokenizer.chat_template)
        self.has_tei_flag = embeds and not self.chats and not self.is_causal and self.family in BIDIRECTIONAL_IN_TEI
        rope = getattr(base.config, "rope_parameters", None) or {}
        self.scales_rope = rope.get("rope_type", "default") != "default"
        # The special tokens, as text, that training put before and after a text, and that the tokenizer does not add.
        plain = Encoder(tokenizer, "", pools_eos=False)
        trained = Encoder.for_objective(tokenizer, "", objective, manifest.sink_token)
        self.before_text = "".join(tokenizer.convert_ids_to_tokens(trained.text_leading[len(plain.leading) :]))
        self.after_text = "".join(tokenizer.convert_ids_to_tokens(trained.trailing[len(plain.trailing) :]))
        # Set once a GGUF has been written.
        self.gguf: GgufResult | None = None

    def markdown(self, path: str, is_on_hub: bool = False) -> str:
        """Return Markdown for the model at `path`. Its indented code also reads well in a terminal."""
        blocks = [*self._in_python(path), *self._in_vllm(shlex.quote(path)), *self._in_tei(shlex.quote(path))]
        if is_on_hub and self.gguf:
            blocks.append(("Fetch the GGUF:", [f"hf download {path} --include 'gguf/*' --local-dir {path}"]))
        blocks += self._as_gguf(path)
        if self.chats and self.has_template:
            blocks.append((_QUOTED_TOKENS_CAVEAT, []))
        if self.chats and default_system_of(self.manifest.chat_template):
            blocks.append((_DEFAULT_SYSTEM_CAVEAT, []))
        paragraphs = (text for title, lines in blocks for text in (title, _indent_as_code(lines)) if text)
        return "\n\n".join(paragraphs)

    def _in_python(self, path: str) -> Iterator[_Block]:
        skills = " and ".join(name for name, is_on in (("chat", self.chats), ("embeddings", self.embeds)) if is_on)
        corpus = " (add --corpus FOLDER to answer from documents)" if self.chats and self.embeds else ""
        yield f"Serve {skills or 'it'} in OpenAI's API{corpus}:", [f"adaptgrit serve {shlex.quote(path)}"]
        if self.chats:
            prompt = '[{"role": "user", "content": "Hello"}]' if self.has_template else '"Hello"'
            code = ["from transformers import pipeline", f'print(pipeline("text-generation", {path!r})({prompt}))']
            yield "Answer with transformers:", code
        if self.embeds:
            code = [
                "from sentence_transformers import SentenceTransformer",
                f"model = SentenceTransformer({path!r})",
                'print(model.similarity(model.encode_query("A question"), model.encode_document("A passage")))',
            ]
            yield "Embed with sentence-transformers:", code

    def _in_vllm(self, path: str) -> Iterator[_Block]:
        if self.chats:
            # sentence-transformers' files would make vLLM serve embeddings, and cap the context at a passage's length.
            length = f" --max-model-len {min(self.context_length, _MAX_VLLM_CONTEXT)}" if self.context_length else ""
            yield "Answer with vLLM:", [f"vllm serve {path}" + (f" --runner generate{length}" if self.embeds else "")]
        if not self.embeds:
            return
        obstacle = vector_obstacle(self.manifest)
        # The override does not reach the text model within a multimodal one.
        if not self.is_causal and (self.family not in _BIDIRECTIONAL_IN_VLLM or self.manifest.is_wrapper):
            obstacle = f"it runs {self.family} causally only"
        if obstacle:
            yield f"vLLM cannot reproduce the vectors: {obstacle}.", []
        else:
            override = "" if self.is_causal else """ --hf-overrides '{"is_causal": false}'"""
            yield "Embed with vLLM:", [f"vllm serve {path} --runner pooling{override}", *self._how_to_send()]

    def _in_tei(self, path: str) -> Iterator[_Block]:
        if not self.embeds:
            return
        obstacle = vector_obstacle(self.manifest)
        if self.family not in _LOADED_BY_TEI or self.manifest.is_wrapper:
            obstacle = f"it does not load a merged {self.family} model"
        elif self.scales_rope:
            obstacle = "it does not scale RoPE as this model does"
        if obstacle:
            yield f"TEI cannot reproduce the vectors: {obstacle}.", []
        elif self.is_causal or self.has_tei_flag:
            yield "Embed with TEI:", [f"text-embeddings-router --model-id {path}", *self._how_to_send()]
        else:
            remedy = "merge with --embed_only"
            if self.family not in BIDIRECTIONAL_IN_TEI:
                remedy = 'set "is_causal" to false in the config.json of a copy'
            yield f"TEI would embed this folder causally, which gives other vectors. For TEI, {remedy}.", []

    def _as_gguf(self, path: str) -> Iterator[_Block]:
        if not self.gguf:
            caveat = " Their own defaults give other vectors." if self.embeds else ""
            yield f"For llama.cpp and Ollama, merge with --gguf Q8_0.{caveat}", []
            return
        folder = shlex.quote(f"{path}/{GGUF_FOLDER}")
        names = [f'"{name}"' for name, is_served in ((CHAT, self.gguf.chat), (EMBED, self.gguf.cosines)) if is_served]
        sending = self._how_to_send(adds_tokens=True) if self.gguf.cosines else []
        command = f"cd {folder} && llama-server --models-preset {PRESETS_FILE}"
        yield f"Serve with llama.cpp, and ask for the model {' or '.join(names)}:", [command, *sending]
        if self.embeds and not self.gguf.cosines:
            yield f"llama.cpp cannot reproduce the vectors: {vector_obstacle(self.manifest)}.", []
        if self.gguf.has_modelfile and self.chats:
            yield "Answer with Ollama:", [f"cd {folder} && ollama create my-model"]
        if self.embeds and suits_ollama(self.manifest):
            command = f"cd {folder} && ollama create my-embedder -f {EMBEDDING_MODELFILE}"
            yield "Embed with Ollama:", [command, *self._how_to_send()]
        elif self.embeds:
            reason = "it embeds causally, from the last token"
            yield f"Ollama cannot reproduce the vectors: {reason}. `train --config ollama` suits it.", []

    def _how_to_send(self, adds_tokens: bool = False) -> list[str]:
        """Return comments that say what a client must put around a text, in a tool that adds no prompt."""
        before, after = ("", "") if adds_tokens else (self.before_text, self.after_text)
        forms = {}
        for role, prompt in self.manifest.prompts.items():
            prefix = f"{before + prompt!r} + " if before + prompt else ""
            forms[role] = f"{prefix}text + {after!r}" if after else f"{prefix}text"
        if len(set(forms.values())) > 1:
            return [f"# Send each {role} as {form}" for role, form in forms.items()]
        return [f"# Send each text to embed as {form}" for form in set(forms.values()) - {"text"}]


def _indent_as_code(lines: list[str]) -> str:
    return "\n".join(f"    {piece}" for line in lines for piece in line.splitlines())


def _escape_markup(name: str) -> str:
    """Escape `name` with character references, which neither Markdown nor HTML interprets as markup."""
    return re.sub(r"[^a-zA-Z0-9/.,() -]", lambda match: f"&#{ord(match[0])};", name)


def _describe_adapter_rank(checkpoint: Checkpoint) -> str:
    """Give the rank of RUN/adapter, which PiSSA doubles and the sink raises by one, and vLLM's limit for it."""
    rank = max(spec.rank for spec in checkpoint.adapters.values()) * (2 if checkpoint.pissa_init else 1)
    rank += bool(checkpoint.sink_changes)
    if any(spec.use_dora for spec in checkpoint.adapters.values()):
        return f"rank {rank}; vLLM takes no DoRA adapter, so serve this folder"
    limit = next((limit for limit in _VLLM_RANK_LIMITS if limit >= rank), None)
    if limit is None:
        return f"rank {rank}; that is more than vLLM takes"
    return f"rank {rank}; vLLM needs <code>--max-lora-rank {limit}</code>"
