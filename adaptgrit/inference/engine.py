"""A loaded model that runs tokens. It takes one pass or one reply at a time, so threads may share it."""

import itertools
import logging
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import StoppingCriteriaList

from adaptgrit.backends.devices import DTYPES, WITHOUT_CUDNN_ATTENTION, machine_faults, pick_device, seeded
from adaptgrit.config.flags import with_values
from adaptgrit.config.inference import Role, SamplingConfig
from adaptgrit.dataset.batching.packing import pack
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.world import World
from adaptgrit.errors import InputError
from adaptgrit.inference.opening import OpenModel
from adaptgrit.model.build import assemble_model
from adaptgrit.model.generation import continue_prompts, generation_settings
from adaptgrit.model.grit import GritModel
from adaptgrit.pretrained.architecture import select_targets
from adaptgrit.pretrained.stored_weights import StoredWeights
from adaptgrit.progress import Track, untracked
from adaptgrit.runs.folder import check_same_base
from adaptgrit.runs.rebuilding import check_rebuilt
from adaptgrit.shared_state import TORCH_STATE_LOCK

logger = logging.getLogger(__name__)

_PASS_TOKENS = {"cpu": 2048, "cuda": 8192}
# Texts are sorted into passes within windows of about this many passes, which bounds memory and the bar's jumps.
_PASSES_PER_WINDOW = 4


class Engine:
    def __init__(self, opened: OpenModel, track: Track = untracked) -> None:
        self.opened, self._lock = opened, threading.Lock()
        with TORCH_STATE_LOCK, WITHOUT_CUDNN_ATTENTION:
            self._model, self._has_head = _load(opened, track)
        self.device = self._model.device
        self._pass_tokens = opened.settings.memory.micro_batch_tokens or _PASS_TOKENS[self.device.type]
        stops = opened.stored[1].manifest.stop_tokens if opened.stored else []
        self._generation = generation_settings(opened.base, stops)

    def embed(self, texts: Iterable[Text], role: Role, prompt: str | None = None) -> Iterator[torch.Tensor]:
        """fp32 unit vectors on the host, in order, a few thousand tokens at a time."""
        window: list[Tokens] = []
        num_tokens = num_cut = 0
        for text in texts:
            encoded = self.opened.encode_text(text, role, prompt)
            window.append(encoded.tokens)
            num_cut += encoded.full_length > len(encoded.tokens)
            if (num_tokens := num_tokens + len(encoded.tokens)) >= _PASSES_PER_WINDOW * self._pass_tokens:
                yield torch.stack(self._run(window, embeds=True))
                window, num_tokens = [], 0
        if window:
            yield torch.stack(self._run(window, embeds=True))
        if num_cut:
            logger.info("Texts cut by --%s_max_len: %s.", "query" if role == "query" else "passage", f"{num_cut:,}")

    def embed_all(self, texts: Iterable[Text], role: Role, prompt: str | None = None) -> torch.Tensor:
        return torch.cat([torch.empty(0, self.opened.base.vector_width), *self.embed(texts, role, prompt)])

    def losses(self, sequences: Sequence[Tokens], track: Track = untracked) -> list[float]:
        """Each sequence's cross-entropy, summed over its supervised tokens."""
        self._require_head()
        return [losses.double().sum().item() for losses in self._run(sequences, embeds=False, track=track)]

    def generate(self, prompts: Sequence[list[int]], sampling: SamplingConfig, **hooks: Any) -> list[str]:
        self._require_head()
        room = (self.opened.base.max_positions or 2**62) - max(map(len, prompts))
        names = ("temperature", "top_p", "top_k", "repetition_penalty")
        settings = self._generation | {name: value for name in names if (value := getattr(sampling, name)) is not None}
        settings |= {"do_sample": sampling.samples, "max_new_tokens": min(sampling.max_new_tokens, room)}
        with self._turn(), nullcontext() if sampling.seed is None else seeded(self.device, sampling.seed):
            return [self._decode(reply) for reply in continue_prompts(self._model, prompts, settings, **hooks)]

    def stream(self, prompt: list[int], sampling: SamplingConfig) -> Iterator[str]:
        """The reply in pieces. It is made on a thread of its own, so whoever reads it may use the model too."""
        so_far: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        abandoned, shown = threading.Event(), ""

        def watch(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            so_far.put(ids[0, len(prompt) :].tolist())
            return torch.full((len(ids),), abandoned.is_set(), device=ids.device)

        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(self.generate, [prompt], sampling, stopping_criteria=StoppingCriteriaList([watch]))
            reply.add_done_callback(lambda _: so_far.put(None))
            try:
                for ids in iter(so_far.get, None):
                    # A character may be spread over several tokens.
                    text = self._decode(ids).rstrip("\ufffd")
                    if ids[-1] not in self._generation.get("eos_token_id", []) and len(text) > len(shown):
                        yield text[len(shown) :]
                        shown = text
                yield from filter(None, [reply.result()[0][len(shown) :]])
            finally:
                abandoned.set()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A new thread's current GPU is the first, and Triton launches on the current one."""
        with (
            self._lock,
            torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext(),
            machine_faults(),
            WITHOUT_CUDNN_ATTENTION,
        ):
            yield

    def _decode(self, ids: list[int]) -> str:
        return self.opened.encoder.backend.decode(ids, skip_special_tokens=True)

    def _require_head(self) -> None:
        if not self._has_head:
            raise InputError(
                f"{self.opened.base.files.name} is stored without a language-model head, so it cannot answer.\n"
                "Use it to embed only."
            )

    @torch.no_grad()
    def _run(self, sequences: Sequence[Tokens], embeds: bool, track: Track = untracked) -> list[torch.Tensor]:
        """Each sequence's vector, or the losses of its tokens."""
        with self._turn():
            groups = self._model.split(sequences, self._pass_tokens)
        found: list[torch.Tensor] = []
        for group in track(groups, "Scoring replies", len(groups)):
            batch = pack([sequences[index] for index in group], self.device)
            with self._turn():
                output = self._model(batch, "embed") if embeds else self._model.token_losses(batch)
            found += output.cpu() if embeds else output.cpu().split([int(sequences[n].mask.sum()) for n in group])
        by_number = dict(zip(itertools.chain(*groups), found, strict=True))
        return [by_number[number] for number in range(len(sequences))]


def _load(opened: OpenModel, track: Track) -> tuple[GritModel, bool]:
    """A run is rebuilt as it was trained, and checked against its stored outputs."""
    base, wanted = opened.base, opened.settings
    skeleton = base.build_skeleton(DTYPES[wanted.base.dtype])
    weights = StoredWeights(base, skeleton)
    source, stored = opened.stored or (None, None)
    targets = select_targets(skeleton, wanted.adapter.target_modules, wanted.adapter.lora_r) if stored else []
    settings = wanted if weights.has_head else with_values(wanted, mode="embedding")
    principal = stored.principal if stored else None
    adapted = assemble_model(
        base, skeleton, weights, targets, settings, pick_device(), World(), False, principal, track
    )
    model = adapted.model
    if source and stored:
        check_same_base(stored.manifest, base.files.name, weights.fingerprint, "--base_model")
        adapted.adapters.load(stored.factors, stored.added_rows)
        trained = stored.manifest.settings.objective
        model.pooling, model.embeds_causally = trained.pooling_method, trained.embeds_causally
        check_rebuilt(model, stored, source)
        model.pooling, model.embeds_causally = wanted.objective.pooling_method, wanted.objective.embeds_causally
    return model, weights.has_head
