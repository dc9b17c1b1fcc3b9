"""Scores queries against passages with any kind of model, including those of sentence-transformers."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from adaptgrit.config.commands import LoadConfig, Role
from adaptgrit.config.flags import LoadedModel
from adaptgrit.config.run_format import MANIFEST_FILE
from adaptgrit.dataset.examples import Text
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import open_model
from adaptgrit.model.base.hub import POOLING_KEYS, locate_model, read_conventions, silencing_transformers
from adaptgrit.retrieval.bm25 import Bm25Search
from adaptgrit.retrieval.search import DenseSearch, Search
from adaptgrit.system.devices import DTYPES, machine_faults, pick_device, pick_dtype
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.progress import track
from adaptgrit.utils.threads import TORCH_STATE_LOCK

logger = logging.getLogger(__name__)

# "decoder" is any model that adaptgrit runs itself, a run folder included.
ModelKind = Literal["decoder", "encoder", "cross-encoder", "bm25"]

_TEXTS_PER_WINDOW = 256


def model_kind(name: str | LoadedModel, flags: LoadConfig) -> ModelKind:
    """Tell what MODEL is from its small files. Raise `InputError` if it needs a library that is absent."""
    kind = _kind_of(name, flags)
    if kind in ("encoder", "cross-encoder") and not find_spec("sentence_transformers"):
        raise InputError(
            f"{name} runs in sentence-transformers, which is not installed.\n"
            'Install it with `pip install "adaptgrit[baselines]"`.'
        )
    return kind


def retriever_kind(name: str | LoadedModel, flags: LoadConfig) -> ModelKind:
    """Return `model_kind` for a model that has to search a corpus, which a cross-encoder cannot."""
    kind = model_kind(name, flags)
    if kind == "cross-encoder":
        raise InputError(
            f"{name} is a cross-encoder, which scores a pair and cannot search.\n"
            "Give an embedding model or bm25. A cross-encoder can be the --teacher of `mine`."
        )
    return kind


def build_search(
    name: str | LoadedModel, kind: ModelKind, flags: LoadConfig, queries: Sequence[Text], passages: Sequence[Text]
) -> Search:
    """Index the texts with BM25, or embed them. The model is not kept."""
    if kind == "bm25":
        return Bm25Search([text.keywords for text in queries], [text.text for text in passages])
    if kind == "encoder":
        encoder = SentenceEncoder.load(str(name), flags)
        query_vectors = torch.cat([*encoder.embed(queries, "query")]).to(encoder.device)
        return DenseSearch(query_vectors, torch.cat([*encoder.embed(passages, "document")]))
    engine = Engine(open_model(name, flags))
    query_vectors = engine.embed_all(track(queries, "Embedding queries"), "query").to(engine.device)
    return DenseSearch(query_vectors, engine.embed_all(track(passages, "Embedding passages"), "document"))


def score_pairs(
    name: str | LoadedModel, kind: ModelKind, flags: LoadConfig, pairs: Sequence[tuple[Text, Text]]
) -> np.ndarray:
    """Return a score for each (query, passage): a cross-encoder's logit, or an embedding model's cosine."""
    if kind == "cross-encoder":
        return _score_with_cross_encoder(str(name), flags, pairs)
    queries, passages = ({text: n for n, text in enumerate(dict.fromkeys(side))} for side in zip(*pairs, strict=True))
    search = build_search(name, kind, flags, [*queries], [*passages])
    return np.concatenate([search.scores(queries[query], [passages[passage]]) for query, passage in pairs])


def _kind_of(name: str | LoadedModel, flags: LoadConfig) -> ModelKind:
    if isinstance(name, LoadedModel):
        return "decoder"
    path = Path(name).expanduser()
    if name.casefold() == "bm25" and not path.is_dir():
        return "bm25"
    if (path / MANIFEST_FILE).is_file():
        return "decoder"
    folder = locate_model(name, flags.revision, config_files=("config.json", "modules.json")).folder
    declared = _read_object(folder / "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    config = _read_object(folder / "config.json")
    family, classes = config.get("model_type"), config.get("architectures") or []
    if declared == "CrossEncoder" or any(each.endswith("ForSequenceClassification") for each in classes):
        return "cross-encoder"
    if declared != "SentenceTransformer":
        raise InputError(f"{name} is a {declared}.\nGive a model that embeds a text as one dense vector.")
    if not (folder / "config.json").is_file():
        return "encoder"
    if family is None:
        # Opening it as a decoder says what is wrong.
        return "decoder"
    if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder"):
        return "encoder"
    found = read_conventions(folder)
    if not found:
        return "decoder"
    has_other_modules = found["unsupported"] or found["pooling_method"] not in POOLING_KEYS
    needs_its_modules = has_other_modules and flags.pooling_method == "auto"
    generates = family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in (config.get("auto_map") or {})
    return "decoder" if generates and not needs_its_modules else "encoder"


def _read_object(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, or {} if there is none. Whoever loads the model reports a damaged file."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


@dataclass(frozen=True)
class SentenceEncoder:
    """A sentence-transformers model. It keeps its own pooling, and its prompts and length limit unless flags say."""

    model: Any
    flags: LoadConfig
    device: torch.device

    @classmethod
    def load(cls, name: str, flags: LoadConfig) -> "SentenceEncoder":
        from sentence_transformers import SentenceTransformer

        if flags.bits or flags.attn != "auto" or flags.pooling_method != "auto":
            logger.warning("%s runs as it is stored: --bits, --attn and --pooling_method are for decoders.", name)
        with _loading(name):
            return cls(SentenceTransformer(name, **_load_options(flags)), flags, pick_device())

    def embed(self, texts: Sequence[Text], role: Role) -> Iterator[torch.Tensor]:
        """Yield the texts' fp32 unit vectors on the CPU, in order, a window at a time."""
        firsts = range(0, len(texts), _TEXTS_PER_WINDOW)
        for first in track(firsts, f"Embedding {'queries' if role == 'query' else 'passages'}"):
            window = texts[first : first + _TEXTS_PER_WINDOW]
            by_instruction: dict[str, list[int]] = {}
            for number, text in enumerate(window):
                by_instruction.setdefault(text.instruction, []).append(number)
            vectors = [
                self._encode([window[n].text for n in group], role, key) for key, group in by_instruction.items()
            ]
            yield torch.cat(vectors)[np.concatenate([*by_instruction.values()]).argsort()]

    def _encode(self, texts: list[str], role: Role, own_instruction: str) -> torch.Tensor:
        flags, is_query = self.flags, role == "query"
        instruction = own_instruction or (flags.query_instruction if is_query else flags.passage_instruction)
        # None leaves the choice to the model's stored prompts.
        options: dict[str, Any] = {"prompt": f"{instruction}\n" if instruction else instruction}
        limit, own_limit = flags.query_max_len if is_query else flags.passage_max_len, self.model.max_seq_length
        if limit and own_limit and limit < own_limit:
            options["processing_kwargs"] = {"text": {"max_length": limit}}
        encode = self.model.encode_query if is_query else self.model.encode_document
        with machine_faults():
            vectors = encode(texts, convert_to_tensor=True, show_progress_bar=False, **options)
        return torch.nn.functional.normalize(vectors.float(), dim=-1).cpu()


def _score_with_cross_encoder(name: str, flags: LoadConfig, pairs: Sequence[tuple[Text, Text]]) -> np.ndarray:
    """Return a cross-encoder's raw logit for each (query, passage). Instructions are not shown to it."""
    from sentence_transformers import CrossEncoder

    with _loading(name):
        model = CrossEncoder(name, activation_fn=torch.nn.Identity(), **_load_options(flags))
    if model.num_labels != 1:
        raise InputError(f"{name} gives {model.num_labels} scores for a pair.\nGive a reranker, which gives one.")
    firsts, scores = range(0, len(pairs), _TEXTS_PER_WINDOW), []
    for first in track(firsts, "Scoring with the teacher"):
        window = [(query.text, passage.text) for query, passage in pairs[first : first + _TEXTS_PER_WINDOW]]
        with machine_faults():
            scores.append(model.predict(window, show_progress_bar=False))
    return np.concatenate(scores)


def _load_options(flags: LoadConfig) -> dict[str, Any]:
    device = pick_device()
    return {
        "device": str(device),
        "revision": flags.revision,
        "trust_remote_code": flags.trust_remote_code,
        "model_kwargs": {"dtype": DTYPES[pick_dtype(flags.dtype, device)]},
    }


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with TORCH_STATE_LOCK, silencing_transformers():
            yield
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        # transformers has no error type for a model that needs its own code.
        needs_trust = "trust_remote_code" in str(error)
        remedy = "Read its code, then pass --trust_remote_code" if needs_trust else "Check its files"
        raise InputError(f"sentence-transformers cannot load {name}: {summarise(error)}.\n{remedy}.") from error
