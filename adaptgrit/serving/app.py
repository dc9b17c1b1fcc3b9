"""The server's routes."""

import logging
import time
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from adaptgrit.dataset.answer_prompt import NO_ANSWER
from adaptgrit.errors import InputError, RunError, summarise
from adaptgrit.inference.asking import describe_answer
from adaptgrit.serving.chat import complete_chat
from adaptgrit.serving.embeddings import create_embeddings
from adaptgrit.serving.errors import ApiError
from adaptgrit.serving.guard import Guard
from adaptgrit.serving.hosts import KnownHosts
from adaptgrit.serving.schemas import AskBody, ChatBody, EmbeddingsBody
from adaptgrit.serving.service import Service

logger = logging.getLogger(__name__)


def build_app(service: Service, api_key: str | None, hosts: KnownHosts) -> ASGIApp:
    app = FastAPI(
        openapi_url=None,
        exception_handlers=dict.fromkeys((ApiError, InputError, RunError, HTTPException, Exception), _refuse),
    )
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

    @app.post("/v1/ask")
    async def ask(request: Request) -> Response:
        if not service.retriever:
            raise ApiError(404, "This server has no corpus. Start it with --corpus.")
        body = AskBody.parse(request.state.body)
        service.check_name(body.model)
        sampling, answer = body.sampling(service.config.limits.max_new_tokens, body.system), NO_ANSWER
        sources, prompt = await service.in_embedding_thread(
            service.retriever.prepare, body.question(), sampling, body.num_sources, body.retrieval
        )
        if sources:
            answer = service.engine.decode(
                [token async for token in service.start_reply(prompt, sampling, request.state.cleanup)]
            )
        return JSONResponse(describe_answer(answer, sources))

    return Guard(app, api_key, hosts, service.config.limits)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}.")
    elif isinstance(error, InputError):
        error = ApiError(400, str(error))
    return (
        error if isinstance(error, ApiError) else ApiError(500, f"The request failed: {summarise(error)}.")
    ).response()
