"""/v1/embeddings."""

import asyncio
import base64
import json
from typing import Any

import torch
from starlette.responses import Response

from adaptgrit.config.inference import Role
from adaptgrit.dataset.batching.packing import split_by_budget
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.tokenization.encoding import Encoded
from adaptgrit.model.pooling import truncate_vectors
from adaptgrit.objectives.evaluator import Window
from adaptgrit.serving.errors import ApiError
from adaptgrit.serving.schemas import EmbeddingsBody
from adaptgrit.serving.service import QUERY_SUFFIX, Service

# A request is embedded in pieces of this share of a micro-batch, between which other requests get their turns.
_PIECE_SHARE = 1 / 4


async def create_embeddings(service: Service, body: EmbeddingsBody) -> Response:
    engine, texts, role = service.engine, _texts(service, body), _role(service, body)
    if body.dimensions and body.dimensions > (width := engine.opened.base.vector_width):
        raise ApiError(400, f"This model's vectors have {width} dimensions. Ask for no more.", "dimensions")
    encoded = await asyncio.to_thread(lambda: [engine.opened.encode_text(Text(text), role) for text in texts])
    vectors = torch.empty(len(texts), engine.opened.base.vector_width)
    for piece in split_by_budget([len(each.tokens) for each in encoded], int(_PIECE_SHARE * engine.max_tokens)):
        window = Window([encoded[number].tokens for number in piece])
        vectors[piece] = await service.in_embedding_thread(engine.embed_window, window)
    return await asyncio.to_thread(_response, service, body, truncate_vectors(vectors, body.dimensions), encoded)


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
    if len(texts) > (limit := service.config.limits.max_batch_size):
        raise ApiError(
            413, f"input has {len(texts):,} texts, and --max_batch_size is {limit:,}. Send fewer at a time.", "input"
        )
    return texts


def _role(service: Service, body: EmbeddingsBody) -> Role:
    is_query_name = body.model is not None and body.model != service.name and body.model.endswith(QUERY_SUFFIX)
    service.check_name(body.model.removesuffix(QUERY_SUFFIX) if body.model and is_query_name else body.model)
    if is_query_name and body.input_type not in (None, "query"):
        raise ApiError(400, "model asks for queries, and input_type for documents. Keep one of the two.", "input_type")
    return "query" if is_query_name or body.input_type == "query" else "document"
