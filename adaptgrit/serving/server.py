"""`adaptgrit serve`: its routes, and the process that listens until a signal, then lets running requests finish."""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from adaptgrit.config.commands import API_KEY_VARIABLE, SamplingConfig, ServeConfig
from adaptgrit.dataset.answer_prompt import NO_ANSWER
from adaptgrit.dataset.prefixes import common_prefix
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.generation import Scheduler
from adaptgrit.inference.model import prompt_tokens
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.rag.asking import Retriever
from adaptgrit.rag.embedding import open_with_texts
from adaptgrit.rag.index import SearchCorpus
from adaptgrit.rag.search import SearchSettings
from adaptgrit.serving.chat import complete_chat, find_response_template
from adaptgrit.serving.guard import Guard, KnownHosts, WatchedConnection
from adaptgrit.serving.schemas import ApiError, AskBody, ChatBody, EmbeddingsBody, RerankBody
from adaptgrit.serving.service import Service, create_embeddings, rerank_documents
from adaptgrit.utils.errors import InputError, RunError, summarise
from adaptgrit.utils.signals import handling_signals

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningServer:
    # As OpenAI's clients take it, with /v1.
    url: str
    service: Service
    server: uvicorn.Server
    thread: threading.Thread


def serve_until_stopped(config: ServeConfig) -> None:
    with running_server(config) as running:
        server = running.server

        def stop(_: int) -> None:
            server.force_exit, server.should_exit = server.should_exit, True

        with handling_signals(stop):
            routes = ["chat/completions"] if running.service.scheduler else []
            routes += ["embeddings", "rerank", "ask"] if config.corpus else ["embeddings", "rerank"]
            logger.info(
                'Serving "%s" at %s (%s). Ctrl-C stops it.', running.service.name, running.url, ", ".join(routes)
            )
            while running.thread.is_alive() and not server.should_exit:
                running.thread.join(0.1)
            if not server.should_exit:
                raise RunError("the server ended by itself.\nIts own message stands above.")
            logger.info("Stopping once the running requests have finished. Another Ctrl-C drops them.")
            # From Python 3.12, uvicorn waits for its connections even when it is told not to. Its thread is a daemon.
            while running.thread.is_alive() and not server.force_exit:
                running.thread.join(0.1)


@contextmanager
def running_server(config: ServeConfig) -> Iterator[RunningServer]:
    """Serve within the block, from a thread of its own, since a notebook's thread has an event loop already."""
    api_key = os.environ.get(API_KEY_VARIABLE) or None if config.api_key is None else config.api_key.strip()
    if api_key == "":
        raise InputError("--api_key is empty, which would let anyone in.\nGive a key, or leave the flag out.")
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(config.host, config.port))
        # Or a response's body would wait some 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = listener.getsockname()[:2]
        hosts = KnownHosts.of(config.host, address, config.allowed_hosts)
        if not (api_key or hosts.is_local):
            logger.warning(
                "Anyone who can reach %s can use the model, and read any corpus. Set --api_key.", config.host
            )
        service = _load(config, stack)
        options = uvicorn.Config(
            _build_app(service, api_key, hosts),
            http=WatchedConnection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
        )
        server = uvicorn.Server(options)
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        host = f"[{address}]" if ":" in address else address
        try:
            yield RunningServer(f"http://{host}:{port}/v1", service, server, thread)
        finally:
            server.should_exit = True
            thread.join(1 if server.force_exit else None)


def _listen(host: str, port: int) -> socket.socket:
    """Take the port before the model loads. A client that comes early waits until the server is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {summarise(error)}.\nGive another --host or --port."
        ) from None


def _load(config: ServeConfig, stack: ExitStack) -> Service:
    retriever = None
    if config.corpus:
        opened, passages, are_documents = open_with_texts(
            config.model, config.load, config.corpus, "document", config.texts
        )
        corpus = SearchCorpus(str(config.corpus), list(passages))
        settings = SearchSettings.of(config.sources, opened, corpus, are_documents)
        engine = Engine(opened)
        retriever = Retriever(engine, corpus, settings)
        retriever.hold_index()
    else:
        engine = Engine(open_model(config.model, config.load))
    scheduler = None
    if engine.weights.has_head:
        scheduler = stack.enter_context(Scheduler(engine, config.batching, _default_opening(engine.opened)))
        capacity, max_running = f"{scheduler.capacity:,}", config.batching.max_running
        logger.info("KV cache: %s tokens, for up to %d replies at a time.", capacity, max_running)
    name = config.served_model_name or Path(str(config.model)).expanduser().absolute().name
    template, thread = find_response_template(engine.opened.tokenizer), stack.enter_context(ThreadPoolExecutor(1))
    return Service(name, config, engine, scheduler, retriever, template, thread)


def _default_opening(opened: OpenModel) -> list[int]:
    """Return the tokens before a first user message, where the chat template puts its default system prompt."""
    try:
        return common_prefix([prompt_tokens(opened, message, SamplingConfig()) for message in ("a", "1")])
    except InputError:
        # Each request is told what is wrong with its own prompt.
        return []


def _build_app(service: Service, api_key: str | None, hosts: KnownHosts) -> ASGIApp:
    errors = (ApiError, InputError, RunError, HTTPException, Exception)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(errors, _refuse))
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "adaptgrit"}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", **(service.scheduler.load if service.scheduler else {})}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return card

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await complete_chat(service, ChatBody.parse(request.state.body), request.state.cleanup)

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        return await create_embeddings(service, EmbeddingsBody.parse(request.state.body))

    @app.post("/v1/rerank")
    async def rerank(request: Request) -> Response:
        return await rerank_documents(service, RerankBody.parse(request.state.body))

    @app.post("/v1/ask")
    async def ask(request: Request) -> Response:
        if not service.retriever:
            raise ApiError(404, "This server has no corpus. Start it with --corpus.")
        body = AskBody.parse(request.state.body)
        service.check_name(body.model)
        sampling, answer = body.sampling(service.config.limits.max_new_tokens, body.system), NO_ANSWER
        question = body.question()
        found, prompt = await service.in_embedding_thread(
            service.retriever.prepare, question, sampling, body.num_sources, body.retrieval
        )
        if not found.abstains:
            reply = service.start_reply(prompt, sampling, request.state.cleanup)
            answer = service.engine.decode([token async for token in reply])
        return JSONResponse(await asyncio.to_thread(service.retriever.describe_answer, question, answer, found))

    return Guard(app, api_key, hosts, service.config.limits)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}.")
    elif isinstance(error, InputError):
        error = ApiError(400, str(error))
    refusal = error if isinstance(error, ApiError) else ApiError(500, f"The request failed: {summarise(error)}.")
    return refusal.response()
