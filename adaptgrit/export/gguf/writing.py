"""Writes the gguf/ folder of a merge: the model, llama-server's presets and Ollama's Modelfile."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from adaptgrit.atomic import scratch_folder
from adaptgrit.config.embedding import EmbeddingSpec
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.templates import resolve_template
from adaptgrit.errors import RunError
from adaptgrit.export.gguf.comparison import Reference, compare_chat, compare_vectors
from adaptgrit.export.gguf.llama_server import running_llama_server
from adaptgrit.export.gguf.modelfile import EMBEDDING_MODELFILE, MODELFILE, modelfile
from adaptgrit.export.gguf.presets import POOLINGS, PRESETS_FILE, chat_preset, embed_preset, pooling_override
from adaptgrit.export.gguf.tools import LlamaCpp
from adaptgrit.export.side_files import TEI_FLAG, write_json
from adaptgrit.export.stock_model import load_stock_model
from adaptgrit.model.grit import GritModel
from adaptgrit.pretrained.base import open_base
from adaptgrit.results import GgufResult
from adaptgrit.runs.manifest import Manifest

logger = logging.getLogger(__name__)

GGUF_FOLDER = "gguf"
# What a file must reach before quantisation. One that misses it has been converted or served wrongly.
_LEAST_COSINE, _MOST_DIVERGENCE = 0.999, 0.02
_MAX_CHAT_CONTEXT, _LEAST_TEXT_ROOM = 8192, 2048
_UNQUANTISED = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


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
            (staging := scratch / GGUF_FOLDER).mkdir(parents=True)
            whole, gguf = scratch / "unquantised.gguf", staging / f"model-{kind}.gguf"
            logger.info("Converting to GGUF with %s.", self.tools.converter)
            self.tools.convert(self._as_chat_model(scratch / "input"), whole, _UNQUANTISED[dtype], self.target.name)
            self.tools.quantise(whole, gguf, kind)
            reference = self._load_reference(offload)
            logger.info("Checking %s in llama-server.", gguf.name)
            if cost := _misses(*(found := self._measure(gguf, reference))):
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
        return GgufResult(
            path=Path(GGUF_FOLDER, gguf.name),
            num_bytes=size,
            cosines=found[0],
            chat=found[1],
            has_modelfile=has_modelfile,
        )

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
        merged = open_base(str(self.folder), trust_remote_code=self.trust_remote_code).as_loaded_by(
            manifest.base_record
        )
        embedding, template = (
            EmbeddingSpec.of(manifest.settings, manifest.sink_token),
            resolve_template(None, merged.tokenizer),
        )
        model = GritModel(
            load_stock_model(merged, offload).lm, embedding.pooling_method, embedding.is_causal, torch.float32
        )
        return Reference(
            model,
            Encoder.for_objective(merged.tokenizer, template, embedding, manifest.sink_token),
            embedding,
            manifest.prompts,
        )

    def _measure(self, gguf: Path, reference: Reference) -> tuple[dict[str, float], dict[str, float]]:
        """Write the presets beside the file, and return the comparisons of its vectors and of its chat."""
        sections, encoder, embedding = ["version = 1\n"], reference.encoder, reference.embedding
        if self.chats:
            opening = reference.chat_prompts()[0][: len(encoder.leading)]
            sections.append(
                chat_preset(
                    gguf, _context_of(reference, _MAX_CHAT_CONTEXT), bool(opening) and opening == encoder.leading
                )
            )
        if self.embeds:
            room = _context_of(reference, max(_LEAST_TEXT_ROOM, embedding.passage_max_len, embedding.query_max_len))
            sections.append(embed_preset(gguf, encoder, embedding.pooling_method, embedding.is_causal, room))
        (presets := gguf.with_name(PRESETS_FILE)).write_text("\n".join(sections))
        with running_llama_server(self.tools.server, presets) as post:
            return compare_vectors(post, reference) if self.embeds else {}, compare_chat(
                post, reference
            ) if self.chats else {}

    def _write_modelfile(self, gguf: Path, reference: Reference) -> bool:
        stops = json.loads((self.folder / "generation_config.json").read_bytes()).get("eos_token_id", [])
        tokens = [reference.encoder.backend.id_to_token(number) for number in stops]
        text = modelfile(
            gguf.name, reference.encoder, [*filter(None, tokens)], _context_of(reference, _MAX_CHAT_CONTEXT)
        )
        if text is None:
            logger.warning("There is no Modelfile, because Ollama cannot be made to give the chat template's tokens.")
        else:
            gguf.with_name(MODELFILE).write_text(text, encoding="utf-8")
        return text is not None


def _context_of(reference: Reference, wanted: int) -> int:
    return min(wanted, getattr(reference.model.config, "max_position_embeddings", None) or wanted)


def _misses(cosines: dict[str, float], chat: dict[str, float]) -> str | None:
    if cosines and (lowest := min(cosines.values())) < _LEAST_COSINE:
        return f"its vectors have a cosine of {lowest:.4f} with the trained ones"
    if chat and not chat["KL divergence"] <= _MOST_DIVERGENCE:
        return f"its replies have a KL divergence of {chat['KL divergence']:.3f} from the trained model's"
    return None
