"""The bodies of requests, and errors in the shape of OpenAI's API. A parameter that is not listed is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import JSONResponse

from adaptgrit.config.commands import Retrieval, SamplingConfig
from adaptgrit.rag.asking import Question
from adaptgrit.utils.errors import suggest

_Count = Annotated[int, Field(ge=1)]
_Messages = Annotated[list[dict[str, Any]], Field(min_length=1, max_length=10_000)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]

# OpenAI's parameters that are not implemented, with the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
# These are about billing, logging or speed, and ask nothing of the reply.
_BOOKKEEPING = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "request_id"),
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    """`param` names the request's parameter at fault, and `code` is OpenAI's word for the fault, if there is one."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def to_json(self) -> dict[str, Any]:
        kind, text = _TYPES.get(self.status, "invalid_request_error"), " ".join(str(self).splitlines())
        return {"error": {"message": text, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.to_json(), self.status, headers)


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            param = str(fault["loc"][0]) if fault["loc"] else None
            raise ApiError(400, f"{param or 'The body'}: {fault['msg']}.", param) from None
        for name, value in (parsed.model_extra or {}).items():
            if value is not None and name not in _BOOKKEEPING and value not in _NEUTRAL.get(name, ()):
                if name in _NEUTRAL:
                    message = f"{name} is supported only as {_NEUTRAL[name][0]!r}. Leave it out."
                else:
                    message = f"{name[:64]} is not supported.{suggest(name[:64], cls.model_fields)} Leave it out."
                raise ApiError(400, message, name[:64], "unsupported_parameter")
        return parsed


class _Sampled(_Body):
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_new_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: int | None = None

    def sampling(self, default_tokens: int, system: str | None = None) -> SamplingConfig:
        limits = {self.max_tokens, self.max_completion_tokens, self.max_new_tokens} - {None}
        if len(limits) > 1:
            raise ApiError(400, "There are two limits on the reply's length. Keep one.", "max_tokens")
        return SamplingConfig(
            max_new_tokens=next(iter(limits), None) or default_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            system=system,
        )


class _StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class ChatBody(_Sampled):
    messages: _Messages
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=128)] | None = None
    # Forcing a call would take constrained decoding.
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class EmbeddingsBody(_Body):
    input: Any
    input_type: Literal["query", "document", "passage"] | None = None
    dimensions: _Count | None = None
    encoding_format: Literal["float", "base64"] | None = None


class _Document(BaseModel):
    model_config = ConfigDict(strict=True)

    text: str


class RerankBody(_Body):
    query: Annotated[str, Field(pattern=r"\S")]
    documents: Annotated[list[str | _Document], Field(min_length=1)]
    top_n: _Count | None = None
    return_documents: bool | None = None

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


class AskBody(_Sampled):
    prompt: Annotated[str, Field(pattern=r"\S")] | _Messages | None = None
    messages: _Messages | None = None
    num_sources: _Count | None = None
    retrieval: Retrieval | None = None
    system: str | None = None

    def question(self) -> Question:
        if isinstance(self.prompt, list):
            return Question.of_messages([*(self.messages or ()), *self.prompt])
        if self.messages:
            return Question.of_messages(self.messages, self.prompt)
        if not self.prompt:
            raise ApiError(400, "There is no question. Give prompt or messages.", "prompt")
        return Question(self.prompt)
