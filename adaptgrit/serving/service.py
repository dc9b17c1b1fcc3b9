"""The loaded model as the routes use it, from the server's event loop, and /v1/embeddings and /v1/rerank."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from starlette.responses import JSONResponse, Response

from adaptgrit.config.commands import Role, SamplingConfig, ServeConfig
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.tokenization.encoding import Encoded
from adaptgrit.dataset.tokens import split_by_budget
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.generation import Event, Finish, Generation, Scheduler
from adaptgrit.model.grit import truncate_vectors
from adaptgrit.objectives.evaluator import Window
from adaptgrit.rag.asking import Retriever
from adaptgrit.retrieval.late_interaction import late_interaction
from adaptgrit.serving.schemas import ApiError, EmbeddingsBody, RerankBody

Result = TypeVar("Result")
# For clients that can send no `input_type`, a name with this ending embeds queries.
_QUERY_SUFFIX = ":query"
# A request is embedded in pieces of this share of a micro-batch, between which other requests get their turns.
_PIECE_SHARE = 1 / 4


@dataclass(frozen=True)
class Service:
    name: str
    config: ServeConfig
    engine: Engine
    # None for a model without an LM head.
    scheduler: Scheduler | None
    retriever: Retriever | None
    response_template: Any
    # One thread for all embedding, which thus takes turns with decoding, however many requests there are.
    embedding_thread: Executor

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, str(self.config.model)):
            remedy = "Ask for that, or start it with --served_model_name."
            raise ApiError(404, f'This server has only the model "{self.name}". {remedy}', "model", "model_not_found")

    async def in_embedding_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self.embedding_thread, function, *arguments)

    async def run_in_pieces(
        self, texts: Sequence[str], role: Role, run: Callable[[Window], Iterable[Result]]
    ) -> tuple[list[Encoded], list[Result]]:
        """Tokenise the texts, and `run` them a piece at a time. Return each one's tokens and its result."""
        opened, budget = self.engine.opened, int(_PIECE_SHARE * self.engine.max_tokens)
        encoded = await asyncio.to_thread(lambda: [opened.encode_text(Text(text), role) for text in texts])
        results: dict[int, Result] = {}
        for piece in split_by_budget([len(each.tokens) for each in encoded], budget):
            window = Window([encoded[number].tokens for number in piece])
            results.update(zip(piece, await self.in_embedding_thread(run, window), strict=True))
        return encoded, [results[number] for number in range(len(texts))]

    def check_batch_size(self, texts: Sequence[str], param: str) -> None:
        limit = self.config.limits.max_batch_size
        if len(texts) > limit:
            message = f"{param} has {len(texts):,} texts, and --max_batch_size is {limit:,}. Send fewer at a time."
            raise ApiError(413, message, param)

    def start_reply(self, prompt: list[int], sampling: SamplingConfig, cleanup: ExitStack) -> "Reply":
        """Queue a reply, which `cleanup` cancels if it has not ended by then."""
        self.engine.require_head()
        assert self.scheduler
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def listen(event: Event) -> None:
            # A second Ctrl-C closes the loop under a running reply.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(events.put_nowait, event)

        generation = self.scheduler.submit(prompt, sampling, listen)
        cleanup.callback(generation.cancel)
        return Reply(events, generation)


@dataclass
class Reply:
    """An asynchronous iterator of a reply's tokens. Afterwards, `finish` says why it ended."""

    events: asyncio.Queue[Event]
    generation: Generation
    finish: Finish | None = None

    async def __aiter__(self) -> AsyncIterator[int]:
        while isinstance(event := await self.events.get(), int):
            yield event
        if isinstance(event, Exception):
            raise ApiError(500, f"The reply failed: {event}")
        self.finish = event


async def create_embeddings(service: Service, body: EmbeddingsBody) -> Response:
    engine, texts, role = service.engine, _texts(service, body), _role(service, body)
    width = engine.opened.base.vector_width
    if body.dimensions and body.dimensions > width:
        raise ApiError(400, f"This model's vectors have {width} dimensions. Ask for no more.", "dimensions")
    encoded, rows = await service.run_in_pieces(texts, role, engine.embed_window)
    vectors = truncate_vectors(torch.stack(rows), body.dimensions)
    return await asyncio.to_thread(_response, service, body, vectors, encoded)


async def rerank_documents(service: Service, body: RerankBody) -> Response:
    """Sort the documents by late interaction, and answer in the shape of Cohere's and Jina's APIs."""
    service.check_name(body.model)
    texts, with_states = body.texts, service.engine.embed_window_with_states
    service.check_batch_size(texts, "documents")
    [query], [(_, query_states)] = await service.run_in_pieces([body.query], "query", with_states)

    def score(window: Window) -> list[float]:
        return [late_interaction([query_states], states).item() for _, states in with_states(window)]

    encoded, scores = await service.run_in_pieces(texts, "document", score)
    results = []
    for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]:
        is_truncated = encoded[index].full_length > len(encoded[index].tokens)
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        results.append({"index": index, "relevance_score": scores[index], "truncated": is_truncated} | document)
    usage = {"total_tokens": sum(len(each.tokens) for each in (query, *encoded))}
    return JSONResponse({"model": body.model or service.name, "results": results, "usage": usage})


def _response(service: Service, body: EmbeddingsBody, vectors: torch.Tensor, encoded: list[Encoded]) -> Response:
    def written(vector: torch.Tensor) -> Any:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
        return vector.tolist()

    items = (
        {
            "object": "embedding",
            "index": n,
            "embedding": written(vector),
            "truncated": text.full_length > len(text.tokens),
        }
        for n, (vector, text) in enumerate(zip(vectors, encoded, strict=True))
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(len(text.tokens) for text in encoded))
    rest = json.dumps({"object": "list", "model": body.model or service.name, "usage": usage})
    # One call for all the vectors would hold the interpreter's lock, and so every other request, for seconds.
    data = ",".join(json.dumps(item, allow_nan=False, separators=(",", ":")) for item in items)
    return Response(f'{{"data":[{data}],{rest[1:]}', media_type="application/json")


def _texts(service: Service, body: EmbeddingsBody) -> list[str]:
    texts = [body.input] if isinstance(body.input, str) else body.input
    if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        message = (
            "input has token ids, which are probably tiktoken's, and would mean other words to this model. Send text: "
            "in LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings."
        )
        raise ApiError(400, message, "input")
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) and text for text in texts)):
        raise ApiError(400, "input must be a string or a list of strings, and none may be empty.", "input")
    service.check_batch_size(texts, "input")
    return texts


def _role(service: Service, body: EmbeddingsBody) -> Role:
    is_query_name = body.model is not None and body.model != service.name and body.model.endswith(_QUERY_SUFFIX)
    service.check_name(body.model.removesuffix(_QUERY_SUFFIX) if body.model and is_query_name else body.model)
    if is_query_name and body.input_type not in (None, "query"):
        raise ApiError(400, "model asks for queries, and input_type for documents. Keep one of the two.", "input_type")
    return "query" if is_query_name or body.input_type == "query" else "document"
