"""Writes a merged model's GGUF and Ollama's Modelfile. Ollama reads no Jinja, so its template is written anew."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from adaptgrit.config.settings import EmbeddingSpec
from adaptgrit.dataset.examples import BadRow, Conversation
from adaptgrit.dataset.tokenization.chat import resolve_template
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.export.llama_cpp import (
    POOLINGS,
    PRESETS_FILE,
    LlamaCpp,
    Reference,
    chat_preset,
    compare_chat,
    compare_vectors,
    embed_preset,
    pooling_override,
    running_llama_server,
)
from adaptgrit.export.side_files import TEI_FLAG, write_json
from adaptgrit.export.verification import load_stock_model
from adaptgrit.model.base.pretrained import open_base
from adaptgrit.model.grit import GritModel
from adaptgrit.runs.manifest import Manifest
from adaptgrit.utils.errors import RunError
from adaptgrit.utils.files import scratch_folder
from adaptgrit.utils.results import GgufResult

logger = logging.getLogger(__name__)

MODELFILE, EMBEDDING_MODELFILE = "Modelfile", "Modelfile.embed"
# Stands for a message's text, to show what the chat template puts around it.
_MARKER = "adaptgritslot"

GGUF_FOLDER = "gguf"
# What a file must reach before quantisation. One that misses it has been converted or served wrongly.
_LEAST_COSINE, _MOST_DIVERGENCE = 0.999, 0.02
_MAX_CHAT_CONTEXT, _LEAST_TEXT_ROOM = 8192, 2048
_UNQUANTISED = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


@dataclass(frozen=True)
class GgufWriter:
    """`folder` is a verified merge that is to become `target`. `chats` and `embeds` say which skills are served."""

    tools: LlamaCpp
    folder: Path
    target: Path
    manifest: Manifest
    chats: bool
    embeds: bool
    trust_remote_code: bool

    def write(self, kind: str, dtype: torch.dtype) -> GgufResult:
        """Write a file of this type from weights in `dtype`. Raise `RunError` if llama.cpp gives other results."""
        with (
            scratch_folder(self.target) as scratch,
            scratch_folder(self.target.with_name(f"{self.target.name}.gguf")) as offload,
        ):
            staging = scratch / GGUF_FOLDER
            staging.mkdir(parents=True)
            whole, gguf = scratch / "unquantised.gguf", staging / f"model-{kind}.gguf"
            logger.info("Converting to GGUF with %s.", self.tools.converter)
            self.tools.convert(self._as_chat_model(scratch / "input"), whole, _UNQUANTISED[dtype], self.target.name)
            self.tools.quantise(whole, gguf, kind)
            reference = self._load_reference(offload)
            logger.info("Checking %s in llama-server.", gguf.name)
            cosines, chat = self._measure(gguf, reference)
            if cost := _misses(cosines, chat):
                logger.info("Checking the unquantised file too, to tell quantisation from a fault.")
                if fault := _misses(*self._measure(whole, reference)):
                    raise RunError(f"even unquantised, {fault} in llama.cpp")
                logger.warning("Quantised to %s, %s. For less error, merge with a wider type, up to F16.", kind, cost)
            has_modelfile = self.chats and self._write_modelfile(gguf, reference)
            if self.embeds and suits_ollama(self.manifest):
                # Ollama embeds only with a file that names its pooling, and cannot chat with that one.
                embedder = gguf.with_name(f"embed-{kind}.gguf")
                self.tools.quantise(whole, embedder, kind, pooling_override(whole, "lasttoken"))
                gguf.with_name(EMBEDDING_MODELFILE).write_text(f"FROM ./{embedder.name}\n", encoding="utf-8")
                has_modelfile |= not self.chats
            size = gguf.stat().st_size
            staging.rename(self.folder / GGUF_FOLDER)
        path = Path(GGUF_FOLDER, gguf.name)
        return GgufResult(path=path, num_bytes=size, cosines=cosines, chat=chat, has_modelfile=has_modelfile)

    def _as_chat_model(self, view: Path) -> Path:
        """Link the merge's files, less those from which the converter would make a model that only embeds."""
        view.mkdir()
        for path in self.folder.iterdir():
            if path.name not in ("modules.json", "config.json", "README.md"):
                (view / path.name).symlink_to(path.absolute())
        config = json.loads((self.folder / "config.json").read_bytes())
        write_json(view / "config.json", {key: value for key, value in config.items() if (key, value) != TEI_FLAG})
        return view

    def _load_reference(self, offload: Path) -> Reference:
        manifest = self.manifest
        merged = open_base(str(self.folder), None, self.trust_remote_code).as_loaded_by(manifest.base_record)
        embedding = EmbeddingSpec.of(manifest.settings, manifest.sink_token)
        lm = load_stock_model(merged, offload).lm
        model = GritModel(lm, embedding.pooling_method, embedding.is_causal, torch.float32)
        template = resolve_template(None, merged.tokenizer)
        encoder = Encoder.for_objective(merged.tokenizer, template, embedding, manifest.sink_token)
        return Reference(model, encoder, embedding, manifest.prompts)

    def _measure(self, gguf: Path, reference: Reference) -> tuple[dict[str, float], dict[str, float]]:
        """Write the presets beside the file, and return the comparisons of its vectors and of its chat."""
        sections, encoder, embedding = ["version = 1\n"], reference.encoder, reference.embedding
        if self.chats:
            opening = reference.chat_prompts()[0][: len(encoder.leading)]
            has_bos = bool(opening) and opening == encoder.leading
            sections.append(chat_preset(gguf, _context_of(reference, _MAX_CHAT_CONTEXT), has_bos))
        if self.embeds:
            room = _context_of(reference, max(_LEAST_TEXT_ROOM, embedding.passage_max_len, embedding.query_max_len))
            sections.append(embed_preset(gguf, encoder, embedding.pooling_method, embedding.is_causal, room))
        presets = gguf.with_name(PRESETS_FILE)
        presets.write_text("\n".join(sections))
        with running_llama_server(self.tools.server, presets) as post:
            cosines = compare_vectors(post, reference) if self.embeds else {}
            return cosines, compare_chat(post, reference) if self.chats else {}

    def _write_modelfile(self, gguf: Path, reference: Reference) -> bool:
        stops = json.loads((self.folder / "generation_config.json").read_bytes()).get("eos_token_id", [])
        tokens = list(filter(None, map(reference.encoder.backend.id_to_token, stops)))
        text = modelfile(gguf.name, reference.encoder, tokens, _context_of(reference, _MAX_CHAT_CONTEXT))
        if text is None:
            logger.warning("There is no Modelfile, because Ollama cannot be made to give the chat template's tokens.")
        else:
            gguf.with_name(MODELFILE).write_text(text, encoding="utf-8")
        return text is not None


def vector_obstacle(manifest: Manifest) -> str | None:
    """Return why a tool that pools every token that it is given cannot reproduce the vectors, or None if it can."""
    objective = manifest.settings.objective
    if objective.pooling_method not in POOLINGS:
        return f"it has no {objective.pooling_method} pooling"
    if any(manifest.prompts.values()) and not objective.pool_instruction and objective.pooling_method != "lasttoken":
        return "it would pool the instruction, which training left out (train with --pool_instruction)"
    return None


def suits_ollama(manifest: Manifest) -> bool:
    """Whether Ollama, which embeds causally and from the last token, gives the trained vectors."""
    objective = manifest.settings.objective
    return manifest.embeds and objective.embeds_causally and objective.pooling_method == "lasttoken"


def _context_of(reference: Reference, wanted: int) -> int:
    return min(wanted, getattr(reference.model.config, "max_position_embeddings", None) or wanted)


def _misses(cosines: dict[str, float], chat: dict[str, float]) -> str | None:
    """Say how llama.cpp's results fall short of the limits, or return None if they meet them."""
    lowest = min(cosines.values(), default=1.0)
    if lowest < _LEAST_COSINE:
        return f"its vectors have a cosine of {lowest:.4f} with the trained ones"
    if chat and not chat["KL divergence"] <= _MOST_DIVERGENCE:
        return f"its replies have a KL divergence of {chat['KL divergence']:.3f} from the trained model's"
    return None


@dataclass(frozen=True)
class _Pieces:
    """A template's fixed text, in the order in which a conversation meets it."""

    before_system: str
    after_system: str
    # Stands for the two above and the text between them, in a conversation without a system message.
    opening: str
    before_reply: str
    after_reply: str
    generation_prompt: str

    def render(self, system: str | None, turns: Sequence[str]) -> str:
        """Do in Python what `go_template` does."""
        text = self.before_system + system + self.after_system if system else self.opening
        text += "".join(turn + (self.after_reply if n % 2 else self.before_reply) for n, turn in enumerate(turns[:-1]))
        return text + turns[-1] + self.generation_prompt

    @property
    def default_system(self) -> str | None:
        pattern = f"{re.escape(self.before_system)}(.+){re.escape(self.after_system)}"
        found = re.fullmatch(pattern, self.opening, re.DOTALL)
        return found[1] if found else None

    def go_template(self) -> str:
        piece = {name: _go_literal(text) for name, text in vars(self).items()}
        lines = [
            "{{- if .System }}" + piece["before_system"] + "{{ .System }}" + piece["after_system"],
            "{{- else }}" + piece["opening"] + "{{ end }}",
            "{{- range $i, $message := .Messages }}",
            "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{- if eq .Role "user" }}{{ .Content }}',
            "{{- if $last }}" + piece["generation_prompt"] + "{{ else }}" + piece["before_reply"] + "{{ end }}",
            '{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + piece["after_reply"] + "{{ end }}",
            "{{- end }}",
            "{{- end }}",
        ]
        return "\n".join(lines)


def modelfile(gguf_name: str, encoder: Encoder, stop_tokens: Sequence[str], context_length: int) -> str | None:
    """Return the Modelfile's text, or None if the chat template does more than put fixed text around each turn."""
    try:
        pieces = _find_pieces(encoder)
        turns = ["One?", "Two.", "Three?", "Four.", "Five?"]
        chats = [(system, turns[:count]) for system in ("Be brief.", None) for count in (1, 5)]
        if any(pieces.render(*chat) != _render(encoder, *chat) for chat in chats):
            return None
    except (BadRow, ValueError):
        return None
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{pieces.go_template()}"""']
    # The template has the default too, for a text that a Modelfile cannot quote.
    system = pieces.default_system
    if system and system == system.strip().strip('"') and '"""' not in system:
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens if re.fullmatch(r'[^"\n]+', token)]
    return "\n".join([*lines, f"PARAMETER num_ctx {context_length}\n"])


def _find_pieces(encoder: Encoder) -> _Pieces:
    before_system, after_system, before_reply, after_reply, prompt = _render(encoder, _MARKER, [_MARKER] * 3).split(
        _MARKER
    )
    opening, _ = _render(encoder, None, [_MARKER]).split(_MARKER)
    return _Pieces(before_system, after_system, opening, before_reply, after_reply, prompt)


def _render(encoder: Encoder, system: str | None, turns: Sequence[str]) -> str:
    """Return our prompt, less any BOS, which Ollama's tokenizer adds. Raise ValueError if ours has no such BOS."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "assistant" if n % 2 else "user", "content": turn} for n, turn in enumerate(turns)]
    bos = encoder.backend.decode(encoder.leading, skip_special_tokens=False)
    prompt = encoder.chat.prompt(Conversation(tuple(messages)))
    if not prompt.startswith(bos):
        raise ValueError("the chat template writes no BOS")
    return prompt.removeprefix(bos)


def _go_literal(text: str) -> str:
    """Return an action that prints `text`, escaped so that it ends neither Go's braces nor the Modelfile's quotes."""
    return "{{ " + json.dumps(text.replace('"', "\0"), ensure_ascii=False).replace("\\u0000", "\\x22") + " }}"
