"""A loaded model that embeds, computes losses and generates. Threads may share it, and take turns."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from adaptgrit.config.commands import Role, SamplingConfig
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.tokens import PackedBatch, Tokens
from adaptgrit.inference.opening import LoadedWeights, OpenModel
from adaptgrit.model.adapters.layers import Adapters
from adaptgrit.model.adapters.pissa import AdapterInit
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.build import BaseWeightLoader, build_model
from adaptgrit.model.fastpaths.inference import prepare_for_inference
from adaptgrit.model.fastpaths.known import enable_remembered_fast_paths
from adaptgrit.model.generation import (
    continue_prompts,
    generate_steps,
    generation_settings,
    warn_of_settings_not_applied,
)
from adaptgrit.model.grit import GritModel, Task
from adaptgrit.model.precision import rounding_activations
from adaptgrit.model.reference_outputs import encode_reference_texts
from adaptgrit.model.sink.fitting import add_fixed_changes
from adaptgrit.objectives.evaluator import Window
from adaptgrit.objectives.runner import MIN_CONCURRENT_TOKENS, Microbatch, Microbatches, MicrobatchPlan
from adaptgrit.runs.folder import check_same_base
from adaptgrit.runs.rebuilding import check_rebuilt
from adaptgrit.system.devices import backend_of, machine_faults, pick_device
from adaptgrit.system.distributed import World
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.files import digest_of
from adaptgrit.utils.progress import track
from adaptgrit.utils.threads import TORCH_STATE_LOCK

logger = logging.getLogger(__name__)

# Texts are sorted by length within windows of about this many micro-batches, which bounds memory and the bar's jumps.
_MICROBATCHES_PER_WINDOW = 4
# A smaller model's self-tests take no time worth saving.
_LEAST_WEIGHTS_TO_REMEMBER = 10**7


class Engine:
    """Loads an opened model's weights, and runs it. It is also the `EvalRunner` of `adaptgrit eval`."""

    def __init__(self, opened: OpenModel) -> None:
        self.opened, self.device = opened, pick_device()
        self._backend = backend_of(self.device)
        self.weights = opened.loaded or _load(opened, self.device)
        embedding = opened.spec.embedding
        self.model = self.weights.model.with_embedding(embedding.pooling_method, embedding.is_causal)
        self.max_tokens: int = opened.micro_batch_tokens or self._backend.inference_microbatch_tokens
        stops = opened.checkpoint.manifest.stop_tokens if opened.checkpoint else []
        self._generation = generation_settings(opened.base, stops)
        self.stop_ids = frozenset(self._generation.get("eos_token_id", []))
        self._has_generated = False

    @cached_property
    def weights_fingerprint(self) -> str:
        """A hash of the weights, their config and the tokenizer. It is the same on any device and in any folder."""
        opened, weights = self.opened, self.weights
        adapters = opened.checkpoint and (opened.checkpoint_digest, sorted(map(repr, opened.spec.adapters.items())))
        tokens = [each.key for each in encode_reference_texts(opened.tokenizer, (), None)], len(opened.tokenizer)
        return combine_fingerprints(weights.base_fingerprint, opened.spec.bits, adapters, weights.config_digest, tokens)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides a passage's vector, up to rounding."""
        return combine_fingerprints(self.weights_fingerprint, self.opened.vector_settings("document"))

    @cached_property
    def cache_key(self) -> str:
        """Names the cache of its passages' vectors, which also depend on the dtype and the form of instructions."""
        arithmetic = str(self.opened.spec.dtype) + (" and int8" if self.model.uses_int8 else "")
        return combine_fingerprints(self.fingerprint, arithmetic, self.opened.encoder.recipe)

    def embed(self, texts: Iterable[Text], role: Role, prompt: str | None = None) -> Iterator[torch.Tensor]:
        """Yield the texts' fp32 unit vectors on the CPU, in order, a window at a time."""
        return map(self.embed_window, self._windows(texts, role, prompt))

    def embed_all(self, texts: Iterable[Text], role: Role, prompt: str | None = None) -> torch.Tensor:
        return torch.cat([torch.empty(0, self.opened.base.vector_width), *self.embed(texts, role, prompt)])

    def embed_window(self, window: Window) -> torch.Tensor:
        concurrency = self._concurrency_for(window)
        return torch.stack(self._run(window, "embed", lambda batch: self.model(batch, "embed").cpu(), concurrency))

    def embed_with_states(self, texts: Iterable[Text], role: Role) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each text's vector and, from the same forward pass, its token states for late interaction."""
        return itertools.chain.from_iterable(map(self.embed_window_with_states, self._windows(texts, role)))

    def token_states(self, texts: Iterable[Text], role: Role) -> Iterator[torch.Tensor]:
        """Yield each text's token states. They are for texts that have been embedded, so cuts are not counted again."""
        for window in self._windows(texts, role, counts_cuts=False):
            yield from (states for _, states in self.embed_window_with_states(window))

    def embed_window_with_states(self, window: Window) -> list[tuple[torch.Tensor, torch.Tensor]]:
        def by_sequence(batch: PackedBatch) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
            vectors, states = self.model.vectors_and_states(batch)
            return zip(vectors, states.split(batch.lengths), strict=True)

        found = self._run(window, "embed", by_sequence, self._concurrency_for(window))
        masks = map(self.opened.encoder.text_mask, window.sequences)
        return [(vector, states[mask]) for (vector, states), mask in zip(found, masks, strict=True)]

    def measure_rounding(self, texts: Sequence[Text], role: Role) -> float:
        """Return the largest distance by which rounding the activations to bf16 moves these texts' vectors."""

        def distances(batch: PackedBatch) -> torch.Tensor:
            with self.model.in_fp32(self.model.packs_sequences):
                exact = self.model(batch, "embed")
                with rounding_activations(self.model.decoder, torch.bfloat16):
                    return (self.model(batch, "embed") - exact).norm(dim=1).cpu()

        return max(float(max(self._run(window, "embed", distances))) for window in self._windows(texts, role))

    def window_losses(self, window: Window) -> torch.Tensor:
        self.require_head()
        return torch.stack(self._run(window, "lm_loss", self.model.sequence_losses, self._concurrency_for(window)))

    def generate(self, prompts: Sequence[list[int]], sampling: SamplingConfig) -> list[str]:
        """Return the reply to each tokenised prompt. The prompts run as one batch."""
        return [self.decode(reply) for reply in self.generate_ids(prompts, sampling)]

    def generate_ids(self, prompts: Sequence[list[int]], sampling: SamplingConfig) -> list[list[int]]:
        settings = self.generation_settings(sampling, max(map(len, prompts)))
        with self.exclusive():
            return continue_prompts(self.model, prompts, settings, sampling.seed)

    def generation_settings(self, sampling: SamplingConfig, prompt_length: int) -> dict[str, Any]:
        """Return the model's own settings under those of `sampling`, with a reply that stays within the context."""
        self.require_head()
        if not self._has_generated:
            self._has_generated = True
            warn_of_settings_not_applied(self._generation)
        room = (self.opened.base.max_positions or 2**62) - prompt_length
        flags = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty")}
        settings = self._generation | {name: value for name, value in flags.items() if value is not None}
        return settings | {"do_sample": sampling.samples, "max_new_tokens": min(sampling.max_new_tokens, room)}

    def stream(self, prompt: list[int], sampling: SamplingConfig) -> Iterator[str]:
        """Yield the reply in pieces. The model is held only for each step, so whoever reads them may use it too."""
        steps = generate_steps(self.model, [prompt], self.generation_settings(sampling, len(prompt)), sampling.seed)
        return self._pieces(steps)

    def _pieces(self, steps: Iterator[list[int]]) -> Iterator[str]:
        text = TextStream(self.opened.encoder.backend)

        def next_token() -> list[int] | None:
            with self.exclusive():
                return next(steps, None)

        for [token] in iter(next_token, None):
            yield from filter(None, [text.add(token)])
        yield from filter(None, [text.finish()])

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Give the calling thread the model for one micro-batch, step or reply, which bounds the device's memory."""
        with self.weights.lock, self._backend.using(self.device), machine_faults(), torch.inference_mode():
            yield

    def decode(self, ids: list[int]) -> str:
        return self.opened.encoder.backend.decode(ids, skip_special_tokens=True)

    def require_head(self) -> None:
        if not self.weights.has_head:
            raise InputError(
                f"{self.opened.base.files.name} is stored without a language-model head, so it cannot answer.\n"
                "Use it to embed only."
            )

    def _windows(
        self, texts: Iterable[Text], role: Role, prompt: str | None = None, counts_cuts: bool = True
    ) -> Iterator[Window]:
        """Tokenise texts for embedding, and yield them in order, a few thousand tokens at a time."""
        sequences: list[Tokens] = []
        num_tokens = num_cut = 0
        for text in texts:
            encoded = self.opened.encode_text(text, role, prompt)
            sequences.append(encoded.tokens)
            num_cut += encoded.full_length > len(encoded.tokens)
            num_tokens += len(encoded.tokens)
            if num_tokens >= _MICROBATCHES_PER_WINDOW * self.max_tokens:
                yield Window(sequences)
                sequences, num_tokens = [], 0
        if sequences:
            yield Window(sequences)
        if num_cut and counts_cuts:
            logger.info("Texts cut by --%s_max_len: %s.", "query" if role == "query" else "passage", f"{num_cut:,}")

    def _concurrency_for(self, window: Window) -> int:
        """Return how many micro-batches to run at a time. Small ones would only read the weights more often."""
        count, lengths = self._backend.max_concurrency(), [*map(len, window.sequences)]
        is_large = min(sum(lengths), self.max_tokens) // count >= max(MIN_CONCURRENT_TOKENS, *lengths)
        return count if is_large and self.model.can_run_concurrently else 1

    def _run(
        self, window: Window, task: Task, results_of: Callable[[PackedBatch], Iterable[Any]], concurrency: int = 1
    ) -> list[Any]:
        """Run a window in micro-batches, and return a result for each sequence, in the window's order."""
        batch = Microbatches.for_task(self.model, World(), window.sequences, task)
        microbatches, count = batch.split_for(MicrobatchPlan(self.max_tokens, concurrency=concurrency))

        @torch.inference_mode()
        def run(microbatch: Microbatch) -> Any:
            return list(results_of(batch.pack(microbatch)))

        executor, outputs = self._backend.executor(count, []), []
        for first in track(range(0, len(microbatches), count), window.bar_label):
            with self.exclusive(), self.model.in_int8():
                outputs += executor.forward([partial(run, each) for each in microbatches[first : first + count]])
        by_index = dict(zip(itertools.chain(*microbatches), itertools.chain(*outputs), strict=True))
        return [by_index[index] for index in range(len(by_index))]


class TextStream:
    """Decodes tokens into text that is safe to send: whole characters, which no stop string can yet claim."""

    def __init__(self, backend: Any, stops: Sequence[str] = (), keeps_special: bool = False) -> None:
        self._backend, self._stops, self._skips_special = backend, stops, not keeps_special
        self.ids: list[int] = []
        self._num_sent, self.has_stopped = 0, False

    def add(self, token: int) -> str:
        self.ids.append(token)
        # A character may be spread over several tokens.
        text = self._decode().rstrip("\ufffd")
        held = max((n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
        return self._release(text, len(text) - held)

    def finish(self) -> str:
        text = self._decode()
        return "" if self.has_stopped else self._release(text, len(text))

    def _decode(self) -> str:
        return self._backend.decode(self.ids, skip_special_tokens=self._skips_special)

    def _release(self, text: str, end: int) -> str:
        found = [text.index(stop, self._num_sent) for stop in self._stops if stop in text[self._num_sent :]]
        if found:
            end, self.has_stopped = min(found), True
        piece, self._num_sent = text[self._num_sent : end], max(end, self._num_sent)
        return piece


class _InferenceLoader(BaseWeightLoader):
    """On a CPU the self-tests take longer than a reply, so their outcome is remembered."""

    def enable_fast_paths(self, model: GritModel, adapters: Adapters) -> None:
        run_self_tests, spec = partial(super().enable_fast_paths, model, adapters), self._spec
        num_weights = sum(math.prod(projection.shape) for projection in spec.base.projections)
        # A model's own code may be edited at any time.
        is_stock = type(model.lm).__module__.startswith("transformers.")
        if self.device.type != "cpu" or not is_stock or num_weights < _LEAST_WEIGHTS_TO_REMEMBER:
            return run_self_tests()
        settings = repr(vars(spec) | {"base": model.lm.config.to_dict() | {"_name_or_path": None}})
        description = (self._weights.fingerprint, settings, len(spec.base.tokenizer))
        return enable_remembered_fast_paths(model, spec.uses_int8, description, run_self_tests)


def _load(opened: OpenModel, device: torch.device) -> LoadedWeights:
    """Read the weights onto `device`. A run is checked against its base's fingerprint and its reference outputs."""
    spec, checkpoint = opened.spec, opened.checkpoint
    with TORCH_STATE_LOCK, backend_of(device).using(device), torch.inference_mode(False):
        weights = StoredWeights(spec.base, spec.base.skeleton)
        if checkpoint:
            spec.log_adapters(checkpoint.manifest.settings.adapter.title)
        init = AdapterInit(pissa_init=checkpoint.pissa_init if checkpoint else {})
        built = build_model(spec, _InferenceLoader(spec, weights, init, device))
        if checkpoint and opened.checkpoint_folder:
            check_same_base(checkpoint.manifest.base_fingerprint, spec.base, weights.fingerprint, "--base_model")
            add_fixed_changes(built.model, built.adapters, checkpoint.sink_changes, are_stored=True)
            built.adapters.load(checkpoint.factors, checkpoint.added_rows)
            check_rebuilt(built.model, checkpoint, opened.checkpoint_folder)
        prepare_for_inference(built.model)
    config_digest = digest_of(spec.base.files.folder / "config.json")
    return LoadedWeights(built.model, weights.has_head, weights.fingerprint, config_digest)
