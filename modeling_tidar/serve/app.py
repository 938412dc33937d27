"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from openai import BaseModel
from openai.types import Model
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .delta import Delta
from .errors import ApiError
from .exchange import Exchange
from .fields import Body, ChatBody, CompletionBody
from .intake import Intake
from .replies import ChatReply, CompletionReply, Reply

MOST_BODY_BYTES, MOST_UPLOAD_SECONDS = 2 * 1024**2, 30
# JSON may hold these as they are, but a client that splits lines as Python does would split an event there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


async def _read(request: Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {MOST_BODY_BYTES:,} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MOST_UPLOAD_SECONDS):  # A stalled client would otherwise hold up a shutdown.
            async for part in request.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body has not come within {MOST_UPLOAD_SECONDS} seconds.", status=408) from None
    return bytes(body)


def _event(chunk: BaseModel) -> str:
    text = chunk.model_dump_json(exclude_unset=True).translate(_LINE_BREAKS)
    return f"data: {text}\n\n"


async def _events(reply: Reply, deltas: AsyncIterator[tuple[int, Delta]], with_usage: bool) -> AsyncIterator[str]:
    begun: set[int] = set()
    more = {"usage": None} if with_usage else {}
    try:
        async for index, delta in deltas:
            yield "".join(map(_event, reply.chunks(index, delta, index not in begun, **more)))
            begun.add(index)
    except ApiError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
    else:
        yield (_event(reply.usage_chunk()) if with_usage else "") + "data: [DONE]\n\n"


async def _refuse(_: Request, error: Exception) -> Response:
    headers = dict(getattr(error, "headers", None) or {})
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The client has left.", status=499)
    elif not isinstance(error, ApiError):
        error = ApiError("The server has failed. Its log has the cause.", status=500)
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status, {})
    return JSONResponse(error.body(), error.status, headers)


def make_app(intake: Intake, exchange: Exchange, api_key: str | None) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), api_key.encode())):
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(check_key)])
    card = Model(id=intake.name, created=int(time.time()), object="model", owned_by="tidar").model_dump(
        exclude_unset=True
    )

    async def answer(request: Request, prepare: Callable[[bytes], tuple[Body, Reply]]) -> Response:
        raw = await _read(request)
        with exchange.place():
            body, reply = await run_in_threadpool(prepare, raw)
        deltas = exchange.submit(reply.choices, request)
        if body.stream:
            events = _events(reply, deltas, body.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        by_index = {index: delta async for index, delta in deltas}
        whole = await run_in_threadpool(reply.whole, [by_index[index] for index in range(len(by_index))])
        return Response(whole.model_dump_json(exclude_unset=True), media_type="application/json")

    def prepare_chat(raw: bytes) -> tuple[Body, Reply]:
        body = ChatBody.parse(raw)
        return body, ChatReply(intake.name, intake.chat(body), body.n, intake.grammars.bytes_of)

    def prepare_completion(raw: bytes) -> tuple[Body, Reply]:
        body = CompletionBody.parse(raw)
        choices = intake.completion(body)
        prompts = [own if isinstance(own, str) else str(intake.tokenizer.decode(own)) for own in body.prompt]
        arguments = intake.name, choices, body.n, intake.grammars.bytes_of
        return body, CompletionReply(*arguments, prompts=prompts, echo=body.echo)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, prepare_chat)

    @guarded.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, prepare_completion)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        intake.check_name(name)
        return card

    @guarded.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(exchange.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    app.include_router(guarded)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app
