"""What MODEL is, as far as it can be known, and refused, before its weights load."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from adaptgrit.backends.devices import pick_device, pick_dtype
from adaptgrit.config.filenames import MANIFEST_FILE
from adaptgrit.config.flags import flatten, from_keywords, with_values
from adaptgrit.config.inference import LoadConfig, Role
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.examples import BadRow, Conversation, Text
from adaptgrit.dataset.tokenization.encoding import Encoded, Encoder
from adaptgrit.dataset.tokenization.templates import resolve_template
from adaptgrit.errors import InputError, summarise
from adaptgrit.export.target import RECORD_FILE
from adaptgrit.export.tokenizer import as_trained
from adaptgrit.model.defaults import adapt_to_base
from adaptgrit.pretrained.base import BaseModel, open_base
from adaptgrit.pretrained.conventions import read_conventions
from adaptgrit.runs.checkpoint import Checkpoint, find_checkpoint, read_checkpoint
from adaptgrit.runs.rebuilding import open_trained_base

_CHOICES = ("attn", "pooling_method", "query_max_len", "passage_max_len", "micro_batch_tokens")
_RECORDED = (*_CHOICES[:4], "pool_instruction", "instruction_separator", "embedding_template")


@dataclass(frozen=True)
class OpenModel:
    """`settings` are those that a run on this model would have. `stored` is a run's checkpoint, with its folder."""

    base: BaseModel
    settings: TrainConfig
    # What stands before a "query" and a "document" that have no instruction of their own.
    prompts: dict[str, str]
    stored: tuple[Path, Checkpoint] | None = None

    @cached_property
    def tokenizer(self) -> Any:
        return as_trained(self.base.tokenizer, self.stored[1].manifest) if self.stored else self.base.tokenizer

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.for_objective(self.tokenizer, resolve_template(None, self.tokenizer), self.settings.objective)

    def encode_text(self, text: Text, role: Role, prompt: str | None = None) -> Encoded:
        if prompt is None:
            prompt = self.encoder.prefix(text.instruction) if text.instruction else self.prompts[role]
        limit = self.settings.batch.query_max_len if role == "query" else self.settings.batch.passage_max_len
        try:
            return self.encoder.encode_prefixed(prompt, text.text, limit, takes_any=True)
        except BadRow as fault:
            raise InputError(f"{fault.cause}.\n{fault.remedy}.") from None

    def encode_prompt(self, prompt: str | Conversation) -> list[int]:
        try:
            ids = self.encoder.encode_prompt(prompt) or [self.encoder.eos]
        except BadRow as fault:
            raise InputError(f"{fault.cause}.\nCheck the messages against the model's chat template.") from None
        if (limit := self.base.max_positions) and len(ids) >= limit:
            raise InputError(f"the prompt has {len(ids):,} tokens, and the model takes {limit:,} in all.\nShorten it.")
        return ids


def open_model(name: str, flags: LoadConfig, embeds: bool = True) -> OpenModel:
    """A model that `embeds` has to pass the probes for its way of attending."""
    dtype, stored = pick_dtype(flags.dtype, pick_device()), None
    chosen = {key: value for key, value in flatten(flags).items() if key in _CHOICES and value not in (None, "auto")}
    if (Path(name).expanduser() / MANIFEST_FILE).is_file():
        stored = (folder := find_checkpoint(name)), read_checkpoint(folder)
        manifest = stored[1].manifest
        if flags.bits not in (None, manifest.settings.base.bits):
            raise InputError(
                f"{name} was trained with --bits {manifest.settings.base.bits}, and would be another model with "
                f"{flags.bits}.\nLeave --bits out, or merge it first."
            )
        base = open_trained_base(manifest, flags.base_model, flags.trust_remote_code)
        settings, prompts = with_values(manifest.settings, **{"micro_batch_tokens": None} | chosen), manifest.prompts
    else:
        base = open_base(name, flags.revision, flags.trust_remote_code)
        recorded, prompts = _read_record(base)
        settings = from_keywords(TrainConfig, model=name, output_dir=".", bits=flags.bits, **recorded | chosen)
    mode = "embedding" if embeds else "generative"
    settings = adapt_to_base(
        with_values(settings, dtype=dtype, mode=mode, matryoshka_dims=(), neftune_noise_alpha=0.0), base
    )
    opened = OpenModel(base, settings, dict(prompts), stored)
    defaults = {"query": settings.objective.query_instruction, "document": settings.objective.passage_instruction}
    for role, instruction in (("query", flags.query_instruction), ("document", flags.passage_instruction)):
        if instruction is not None or role not in prompts:
            opened.prompts[role] = opened.encoder.prefix((defaults[role] if instruction is None else instruction) or "")
    return opened


def _read_record(base: BaseModel) -> tuple[dict[str, Any], dict[str, str]]:
    """The flags and prompts that a merge left. Of another model, only its length limits are not yet defaults."""
    if not (path := base.files.folder / RECORD_FILE).is_file():
        found = read_conventions(base.files.folder)
        return {key: found.get(key) for key in ("query_max_len", "passage_max_len")}, {}
    try:
        record = json.loads(path.read_bytes())
        # Its prompts are whole, so no instruction is wanted beside them.
        flags = {key: record[key] for key in _RECORDED} | {"query_instruction": "", "passage_instruction": ""}
        return flags, {role: record["prompts"][role] for role in ("query", "document")}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({summarise(error)}).\nMerge again, or remove the file.") from None
