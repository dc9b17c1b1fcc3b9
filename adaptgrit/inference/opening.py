"""Opens MODEL for inference: all that can be known about it, and refused, before its weights load."""

import json
import threading
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from adaptgrit.config.commands import LoadConfig, Role
from adaptgrit.config.flags import LoadedModel, convert_values, flatten
from adaptgrit.config.inheritance import embedding_settings_of_merge
from adaptgrit.config.run_format import CALIBRATION_FILE, MANIFEST_FILE, RECORD_FILE
from adaptgrit.config.settings import EmbeddingSpec, TrainConfig
from adaptgrit.dataset.answer_prompt import AnswerPrompt
from adaptgrit.dataset.examples import BadRow, Conversation, Text
from adaptgrit.dataset.splits import KnownRows
from adaptgrit.dataset.tokenization.chat import resolve_template
from adaptgrit.dataset.tokenization.default_system import system_prefix, without_default_system
from adaptgrit.dataset.tokenization.encoding import Encoded, Encoder
from adaptgrit.kernels.int8 import has_cpu_kernel
from adaptgrit.model.base.hub import read_conventions
from adaptgrit.model.base.pretrained import BaseModel, open_base
from adaptgrit.model.build import ModelSpec
from adaptgrit.model.defaults import fill_embedding_flags, lengths_past_context
from adaptgrit.model.grit import GritModel
from adaptgrit.retrieval.calibration import Calibration
from adaptgrit.runs.checkpoint import Checkpoint, adapters_digest, read_checkpoint
from adaptgrit.runs.history import find_checkpoint
from adaptgrit.runs.merged_folders import rows_of_merge
from adaptgrit.runs.peft_adapter import as_trained
from adaptgrit.runs.rebuilding import open_trained_base
from adaptgrit.system.devices import DTYPES, backend_of, pick_device, pick_dtype
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.sizes import GIB

# The embedding settings that a flag can override, and those that a merged folder records.
_OVERRIDABLE = ("attn", "pooling_method", "query_max_len", "passage_max_len")
_RECORDED = (*_OVERRIDABLE, "pool_instruction", "instruction_separator", "embedding_template")
# For a model that does not say how it embeds. These are fixed apart from training's defaults, since a change would
# give other vectors than those that users have already indexed.
_STOCK_EMBEDDING = {
    "attn": "bbcc",
    "pooling_method": "mean",
    "query_instruction": "",
    "passage_instruction": "",
    "instruction_separator": "\n",
    "pool_instruction": False,
    "embedding_template": None,
    "query_max_len": 256,
    "passage_max_len": 512,
}
_MAX_BYTES_OF_STATES = GIB


class PromptTooLong(InputError):
    """A prompt leaves no room for a reply."""


@dataclass(frozen=True)
class LoadedWeights:
    """What all the engines of one loaded model share. Whoever runs `model` holds `lock`."""

    model: GritModel
    has_head: bool
    base_fingerprint: str
    config_digest: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    # The token states of passages that are in no file, for reranking. Whoever uses them holds `lock` too.
    kept_states: LRUCache = field(default_factory=lambda: LRUCache(_MAX_BYTES_OF_STATES, lambda each: each.nbytes))


@dataclass(frozen=True)
class OpenModel:
    """A model's settings, tokenizer and prompts, from which an `Engine` is made."""

    spec: ModelSpec
    # What stands before a "query" and a "document" that have no instruction of their own.
    prompts: dict[str, str]
    micro_batch_tokens: int | None
    # Only a run has these.
    checkpoint: Checkpoint | None = None
    checkpoint_folder: Path | None = None
    # The base's sentence-transformers modules that its vectors depend on, and that adaptgrit does not run.
    missing_modules: tuple[str, ...] = ()
    answer_prompt: AnswerPrompt = field(default_factory=AnswerPrompt)
    # Its weights, if a loaded model was given.
    loaded: LoadedWeights | None = None
    # The `adapters_digest` of the checkpoint that the model is, or that it was merged from.
    checkpoint_digest: str | None = None
    is_merge: bool = False
    known_rows: KnownRows | None = None
    # Whether adaptgrit trained it on retrieval pairs.
    has_learned_to_embed: bool = False
    calibration: Calibration | None = None
    # Given to each conversation that has no system message, in place of the template's own default.
    default_system: str | None = None

    @property
    def is_trained(self) -> bool:
        """Whether adaptgrit trained it."""
        return bool(self.checkpoint or self.is_merge)

    def vector_settings(self, role: Role) -> dict[str, Any]:
        """Return all but the weights and the tokenizer that decides the vector of a text in this role."""
        embedding = self.spec.embedding
        return {
            "attention": embedding.attn,
            "pooling method": embedding.pooling_method,
            "pooling of instructions": bool(embedding.pool_instruction),
            "sink token": embedding.sink_token,
            "prompt": self.prompts[role],
            "length limit": self._length_limit(role),
        }

    @property
    def search_settings(self) -> dict[str, Any]:
        is_as_stored = self.checkpoint or self.spec.bits == 16
        return self.spec.embedding.search_settings(self.prompts, None if is_as_stored else self.spec.bits)

    def _length_limit(self, role: Role) -> int:
        return self.spec.embedding.query_max_len if role == "query" else self.spec.embedding.passage_max_len

    def check_embeds(self) -> None:
        """Refuse to give vectors that would differ from those of sentence-transformers."""
        if self.missing_modules:
            raise InputError(
                f"{self.base.files.name} has a {' and a '.join(self.missing_modules)} module after pooling, which "
                "adaptgrit does not run.\nEmbed with sentence-transformers, or give --pooling_method for the vectors "
                "before that module."
            )

    @property
    def base(self) -> BaseModel:
        return self.spec.base

    @cached_property
    def tokenizer(self) -> Any:
        return as_trained(self.base.tokenizer, self.checkpoint.manifest) if self.checkpoint else self.base.tokenizer

    @cached_property
    def encoder(self) -> Encoder:
        template, embedding = resolve_template(None, self.tokenizer), self.spec.embedding
        if self.default_system:
            template = system_prefix(self.default_system, True) + without_default_system(template)
        return Encoder.for_objective(self.tokenizer, template, embedding, embedding.sink_token)

    def encode_text(self, text: Text, role: Role, prompt: str | None = None) -> Encoded:
        """Tokenise a text for embedding, after `prompt`, or else its own instruction, or else its role's prompt."""
        self.check_embeds()
        if prompt is None:
            prompt = self.encoder.prefix(text.instruction) if text.instruction else self.prompts[role]
        try:
            return self.encoder.encode_after(prompt, text, self._length_limit(role), takes_any=True)
        except BadRow as fault:
            raise InputError(f"{fault.cause}.\n{fault.remedy}.") from None

    def encode_prompt(self, prompt: str | Conversation) -> list[int]:
        """Tokenise a prompt for generation, and refuse one that leaves no room for a reply."""
        try:
            ids = self.encoder.encode_prompt(prompt) or [self.encoder.eos]
        except BadRow as fault:
            raise InputError(f"{fault.cause}.\nCheck the messages against the model's chat template.") from None
        limit = self.base.max_positions
        if limit and len(ids) >= limit:
            raise PromptTooLong(
                f"the prompt has {len(ids):,} tokens, and the model takes {limit:,} in all.\nShorten it."
            )
        return ids


def open_model(name: str | LoadedModel, flags: LoadConfig, embeds: bool = True) -> OpenModel:
    """Open a run, a checkpoint, a merged folder or a stock model. `embeds` says whether it will be asked to embed."""
    if isinstance(name, LoadedModel):
        opened = _reopen(name, flags)
    elif (Path(name).expanduser() / MANIFEST_FILE).is_file():
        opened = _open_run(name, flags, embeds)
    else:
        opened = _open_pretrained(name, flags, embeds)
    # The encoder refuses a pooling that does not suit the model's sink token.
    encoder, embedding = opened.encoder, opened.spec.embedding
    for role, given, default in (
        ("query", flags.query_instruction, embedding.query_instruction),
        ("document", flags.passage_instruction, embedding.passage_instruction),
    ):
        if given is not None:
            opened.prompts[role] = encoder.prefix(given)
        elif role not in opened.prompts:
            opened.prompts[role] = encoder.prefix(default or "")
    return opened


def _reopen(model: LoadedModel, flags: LoadConfig) -> OpenModel:
    """Open a loaded model with other flags, and refuse those that would need it to be loaded again."""
    engine = model._engine
    own: OpenModel = engine.opened
    differs = {
        "base_model": flags.base_model,
        "revision": flags.revision,
        "bits": flags.bits not in (None, own.spec.bits),
        "dtype": DTYPES.get(flags.dtype, own.spec.dtype) != own.spec.dtype,
        "attn": flags.attn not in ("auto", own.spec.embedding.attn),
    }
    flag = next(filter(differs.get, differs), None)
    if flag:
        raise InputError(f"{model} is loaded already, so --{flag} cannot apply to it.\nGive {flag} to `load` instead.")
    embedding = _within_context(asdict(own.spec.embedding) | _overrides(flags), own.base)
    return replace(
        own,
        spec=replace(own.spec, embedding=embedding),
        prompts=dict(own.prompts),
        micro_batch_tokens=flags.micro_batch_tokens or engine.max_tokens,
        missing_modules=own.missing_modules if flags.pooling_method == "auto" else (),
        loaded=engine.weights,
    )


def _open_run(name: str, flags: LoadConfig, embeds: bool) -> OpenModel:
    """Open a run folder, or one of its checkpoints."""
    dtype, folder = DTYPES[pick_dtype(flags.dtype, pick_device())], find_checkpoint(name)
    checkpoint = read_checkpoint(folder)
    manifest = checkpoint.manifest
    if flags.bits not in (None, manifest.settings.base.bits):
        raise InputError(
            f"{name} was trained with --bits {manifest.settings.base.bits}, and would be another model with "
            f"{flags.bits}.\nLeave --bits out, or merge it first."
        )
    base = open_trained_base(manifest, flags.base_model, flags.trust_remote_code)
    trained = ModelSpec.of_run(manifest.settings, base, checkpoint.adapters, manifest.sink_token)
    embedding = _within_context(asdict(trained.embedding) | _overrides(flags), base)
    return OpenModel(
        # A run gives the vectors of its merge, which multiplies densely.
        replace(trained, dtype=dtype, embedding=embedding, embeds=embeds, uses_int8=False),
        dict(manifest.prompts),
        flags.micro_batch_tokens,
        checkpoint=checkpoint,
        checkpoint_folder=folder,
        answer_prompt=manifest.answer_prompt,
        checkpoint_digest=adapters_digest(folder),
        known_rows=checkpoint.known_rows,
        has_learned_to_embed=manifest.embeds,
        calibration=checkpoint.calibration,
    )


def _open_pretrained(name: str, flags: LoadConfig, embeds: bool) -> OpenModel:
    """Open a model in transformers' format: a stock model, or a merged folder, which has a record of its run."""
    dtype = DTYPES[pick_dtype(flags.dtype, pick_device())]
    base = open_base(name, flags.revision, flags.trust_remote_code)
    base.check_holds_no_adapter()
    folder = base.files.folder
    recorded, prompts, answer_prompt, digest = _read_record(folder)
    given = recorded | _overrides(flags)
    missing_modules = () if "pooling_method" in given else read_conventions(folder).get("unsupported", ())
    embedding = _within_context(given | fill_embedding_flags(given, _STOCK_EMBEDDING, base, embeds), base)
    bits = 4 if base.is_quantised else flags.bits or 16
    uses_int8 = bits == 8 and (backend_of(pick_device()).is_gpu or has_cpu_kernel())
    return OpenModel(
        ModelSpec(base, bits, dtype, embedding, embeds, uses_int8=uses_int8),
        prompts,
        flags.micro_batch_tokens,
        missing_modules=tuple(missing_modules),
        answer_prompt=answer_prompt,
        checkpoint_digest=digest,
        is_merge=(folder / RECORD_FILE).is_file(),
        known_rows=rows_of_merge(folder),
        has_learned_to_embed=bool(embedding_settings_of_merge(folder)),
        calibration=Calibration.read(folder / CALIBRATION_FILE),
    )


def _overrides(flags: LoadConfig) -> dict[str, Any]:
    """Return the embedding settings that the flags set."""
    return {key: value for key, value in flatten(flags).items() if key in _OVERRIDABLE and value not in (None, "auto")}


def _within_context(settings: dict[str, Any], base: BaseModel) -> EmbeddingSpec:
    return EmbeddingSpec(**settings | lengths_past_context(settings, base))


def _read_record(folder: Path) -> tuple[dict[str, Any], dict[str, str], AnswerPrompt, str | None]:
    """Return a merge's embedding settings, prompts and checkpoint digest. Other models give limits and token only."""
    path = folder / RECORD_FILE
    if not path.is_file():
        found = read_conventions(folder)
        limits = convert_values({key: found.get(key) for key in ("query_max_len", "passage_max_len")}, TrainConfig)
        tokens = {
            "sink_token": found.get("sink_token"),
            "split_special_tokens": found.get("split_special_tokens", True),
        }
        return limits | tokens, {}, AnswerPrompt(), None
    try:
        record = json.loads(path.read_bytes())
        # Its prompts are whole, so no instruction is wanted beside them.
        flags = {key: record[key] for key in _RECORDED} | {"query_instruction": "", "passage_instruction": ""}
        flags["split_special_tokens"] = record.get("split_special_tokens", False)
        prompts = {role: record["prompts"][role] for role in ("query", "document")}
        answer_prompt = AnswerPrompt.from_json(record.get("answer_prompt"))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({summarise(error)}).\nMerge again, or remove the file.") from None
    settings = convert_values(flags, TrainConfig) | {"sink_token": record.get("sink_token")}
    return settings, prompts, answer_prompt, record.get("checkpoint_digest")
