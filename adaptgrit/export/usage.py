"""The commands that serve one merged model in each tool, and where a tool cannot reproduce its vectors."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.export.gguf.modelfile import EMBEDDING_MODELFILE
from adaptgrit.export.gguf.presets import CHAT, EMBED, PRESETS_FILE
from adaptgrit.export.gguf.writing import GGUF_FOLDER, suits_ollama, vector_obstacle
from adaptgrit.export.side_files import BIDIRECTIONAL_IN_TEI
from adaptgrit.export.tokenizer import as_trained
from adaptgrit.pretrained.base import BaseModel
from adaptgrit.results import GgufResult
from adaptgrit.runs.manifest import Manifest

# A title, and the code under it. A remark has no code.
Block = tuple[str, list[str]]

# By their source. Each of vLLM's model files has to opt in to `is_causal`, and any other stays causal without a word.
_BIDIRECTIONAL_IN_VLLM = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
# TEI's Llama and Mistral load only weights that were saved without an LM head's "model." prefix.
_LOADED_BY_TEI = ("qwen2", "qwen3")
_MAX_VLLM_CONTEXT = 32768


@dataclass(frozen=True)
class Usage:
    """What decides the commands. `embeds` says whether the folder has sentence-transformers' files."""

    manifest: Manifest
    family: str
    context_length: int | None
    chats: bool
    embeds: bool
    has_template: bool
    has_tei_flag: bool
    scales_rope: bool
    # The special tokens, as text, that training put before and after a text, and that the tokenizer does not add.
    before_text: str
    after_text: str
    gguf: GgufResult | None = None

    @classmethod
    def of(cls, manifest: Manifest, base: BaseModel, embeds: bool, embed_only: bool) -> Self:
        objective, tokenizer = manifest.settings.objective, as_trained(base.tokenizer, manifest)
        family = base.config.get_text_config().model_type
        chats = not embed_only and (manifest.generates or (manifest.has_head and not embeds))
        plain, trained = (
            Encoder(tokenizer, "", False),
            Encoder.for_objective(tokenizer, "", objective, manifest.sink_token),
        )
        before, after = (
            "".join(tokenizer.convert_ids_to_tokens(ours[len(own) :]))
            for ours, own in ((trained.text_leading, plain.leading), (trained.trailing, plain.trailing))
        )
        has_tei_flag = embeds and not chats and not objective.embeds_causally and family in BIDIRECTIONAL_IN_TEI
        return cls(
            manifest,
            family,
            base.max_positions,
            chats,
            embeds,
            bool(tokenizer.chat_template),
            has_tei_flag,
            (getattr(base.config, "rope_parameters", None) or {}).get("rope_type", "default") != "default",
            before,
            after,
        )

    def markdown(self, path: str, is_on_hub: bool = False) -> str:
        """Return Markdown for the model at `path`. Its indented code also reads well in a terminal."""
        needs_download = is_on_hub and self.gguf is not None
        blocks = [
            *self._in_python(path),
            *self._in_vllm(shlex.quote(path)),
            *self._in_tei(shlex.quote(path)),
            *([("Fetch the GGUF:", [f"hf download {path} --include 'gguf/*' --local-dir {path}"])] * needs_download),
            *self._as_gguf(path),
            *self._on_quoted_tokens(),
        ]
        return "\n\n".join(
            "\n\n".join([title, _indent_as_code(lines)] if lines else [title]) for title, lines in blocks
        )

    @property
    def _is_causal(self) -> bool:
        return self.manifest.settings.objective.embeds_causally

    def _in_python(self, path: str) -> Iterator[Block]:
        skills = " and ".join(name for name, is_on in (("chat", self.chats), ("embeddings", self.embeds)) if is_on)
        corpus = " (add --corpus FOLDER to answer from documents)" * (self.chats and self.embeds)
        yield f"Serve {skills or 'it'} in OpenAI's API{corpus}:", [f"adaptgrit serve {shlex.quote(path)}"]
        if self.chats:
            prompt = '[{"role": "user", "content": "Hello"}]' if self.has_template else '"Hello"'
            yield (
                "Answer with transformers:",
                ["from transformers import pipeline", f'print(pipeline("text-generation", {path!r})({prompt}))'],
            )
        if self.embeds:
            yield (
                "Embed with sentence-transformers:",
                [
                    "from sentence_transformers import SentenceTransformer",
                    f"model = SentenceTransformer({path!r})",
                    'print(model.similarity(model.encode_query("A question"), model.encode_document("A passage")))',
                ],
            )

    def _in_vllm(self, path: str) -> Iterator[Block]:
        if self.chats:
            # sentence-transformers' files would make vLLM serve embeddings, and cap the context at a passage's length.
            length = f" --max-model-len {min(self.context_length, _MAX_VLLM_CONTEXT)}" if self.context_length else ""
            yield "Answer with vLLM:", [f"vllm serve {path}" + (f" --runner generate{length}" if self.embeds else "")]
        if not self.embeds:
            return
        # The override does not reach the text model within a multimodal one.
        is_stuck = not self._is_causal and (self.family not in _BIDIRECTIONAL_IN_VLLM or self.manifest.is_wrapper)
        if obstacle := f"it runs {self.family} causally only" if is_stuck else vector_obstacle(self.manifest):
            yield f"vLLM cannot reproduce the vectors: {obstacle}.", []
        else:
            override = "" if self._is_causal else """ --hf-overrides '{"is_causal": false}'"""
            yield "Embed with vLLM:", [f"vllm serve {path} --runner pooling{override}", *self._how_to_send()]

    def _in_tei(self, path: str) -> Iterator[Block]:
        if not self.embeds:
            return
        obstacle = vector_obstacle(self.manifest)
        if self.family not in _LOADED_BY_TEI or self.manifest.is_wrapper:
            obstacle = f"it does not load a merged {self.family} model"
        elif self.scales_rope:
            obstacle = "it does not scale RoPE as this model does"
        if obstacle:
            yield f"TEI cannot reproduce the vectors: {obstacle}.", []
        elif self._is_causal or self.has_tei_flag:
            yield "Embed with TEI:", [f"text-embeddings-router --model-id {path}", *self._how_to_send()]
        else:
            remedy = "merge with --embed_only"
            if self.family not in BIDIRECTIONAL_IN_TEI:
                remedy = 'set "is_causal" to false in the config.json of a copy'
            yield f"TEI would embed this folder causally, which gives other vectors. For TEI, {remedy}.", []

    def _as_gguf(self, path: str) -> Iterator[Block]:
        if not self.gguf:
            caveat = " Their own defaults give other vectors." if self.embeds else ""
            yield f"For llama.cpp and Ollama, merge with --gguf Q8_0.{caveat}", []
            return
        folder = shlex.quote(f"{path}/{GGUF_FOLDER}")
        names = " or ".join(
            f'"{name}"' for name, served in ((CHAT, self.gguf.chat), (EMBED, self.gguf.cosines)) if served
        )
        sending = self._how_to_send(adds_tokens=True) if self.gguf.cosines else []
        yield (
            f"Serve with llama.cpp, and ask for the model {names}:",
            [f"cd {folder} && llama-server --models-preset {PRESETS_FILE}", *sending],
        )
        if self.embeds and not self.gguf.cosines:
            yield f"llama.cpp cannot reproduce the vectors: {vector_obstacle(self.manifest)}.", []
        embeds = self.embeds and suits_ollama(self.manifest)
        if self.gguf.has_modelfile and self.chats:
            yield "Answer with Ollama:", [f"cd {folder} && ollama create my-model"]
        if embeds:
            command = f"cd {folder} && ollama create my-embedder -f {EMBEDDING_MODELFILE}"
            yield "Embed with Ollama:", [command, *self._how_to_send()]
        if self.embeds and not embeds:
            reason = "it embeds causally, from the last token"
            yield f"Ollama cannot reproduce the vectors: {reason}. `train --config ollama` suits it.", []

    def _on_quoted_tokens(self) -> Iterator[Block]:
        if self.chats and self.has_template:
            yield "Tools other than adaptgrit take a turn marker that a message quotes for a real one.", []

    def _how_to_send(self, adds_tokens: bool = False) -> list[str]:
        """Return comments that say what a client must put around a text, in a tool that adds no prompt."""
        before, after = ("", "") if adds_tokens else (self.before_text, self.after_text)
        forms = {
            role: " + ".join(
                [*([repr(before + prompt)] if before + prompt else []), "text", *([repr(after)] if after else [])]
            )
            for role, prompt in self.manifest.prompts.items()
        }
        if len(set(forms.values())) > 1:
            return [f"# Send each {role} as {form}" for role, form in forms.items()]
        return [f"# Send each text to embed as {form}" for form in set(forms.values()) - {"text"}]


def _indent_as_code(lines: list[str]) -> str:
    return "\n".join(f"    {piece}" for line in lines for piece in line.splitlines())
