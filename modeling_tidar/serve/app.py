"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from . import replies
from .access import Access
from .answer import Answer, Delta
from .errors import ApiError
from .exchange import Exchange
from .fields import Body, ChatBody, CompletionBody
from .intake import Intake

MAX_BODY_BYTES, MAX_UPLOAD_SECONDS = 2 * 1024**2, 30


async def _receive_body(request: Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_UPLOAD_SECONDS):  # A stalled client would otherwise hold up a shutdown.
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body has not come within {MAX_UPLOAD_SECONDS} seconds.", status=408) from None
    return bytes(body)


def _event(chunk: replies.Json) -> str:
    # It stays ASCII, since a client that splits lines as Python does would split an event at U+2028.
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"


async def _respond(
    intake: Intake, body: Body, answers: list[Answer], deltas: AsyncIterator[tuple[int, Delta]]
) -> Response:
    """Returns a stream of the deltas, or waits for the only delta of each answer."""
    head, begun = replies.head(body, intake.name), set[int]()

    def choices(index: int, delta: Delta) -> Iterator[replies.Json]:
        yield from replies.choices(body, answers[index], index, delta, index not in begun, intake.grammars.bytes_of)
        begun.add(index)

    async def events() -> AsyncIterator[str]:
        chunk = head | ({"usage": None} if body.stream_options.include_usage else {})
        try:
            async for index, delta in deltas:
                yield "".join(_event(chunk | {"choices": [choice]}) for choice in choices(index, delta))
        except ApiError as error:
            yield _event(error.body())
        else:
            last = _event(head | {"choices": [], "usage": replies.usage(body, answers)}) if "usage" in chunk else ""
            yield last + "data: [DONE]\n\n"

    def whole(by_index: dict[int, Delta]) -> Response:
        all_choices = [choice for index in sorted(by_index) for choice in choices(index, by_index[index])]
        return JSONResponse(head | {"choices": all_choices, "usage": replies.usage(body, answers)})

    if body.stream:
        return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    return await run_in_threadpool(whole, {index: delta async for index, delta in deltas})


async def _refuse(_: Request | None, error: Exception) -> Response:
    headers = dict(getattr(error, "headers", None) or {})
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The client has left.", status=499)
    elif not isinstance(error, ApiError):
        error = ApiError("The server has failed. Its log has the cause.", status=500)
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status, {})
    return JSONResponse(error.body(), error.status, headers)


def _guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Returns the app with CORS, behind the check of `Origin` and `Host`."""
    if access.origins:
        app = CORSMiddleware(app, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.check_browser(Headers(scope=scope))
        except ApiError as error:
            return await (await _refuse(None, error))(scope, receive, send)
        await app(scope, receive, send)

    return guard


def make_app(intake: Intake, exchange: Exchange, access: Access) -> ASGIApp:
    async def check_key(request: Request) -> None:
        request.state.key = access.key_of(request.headers)

    app = FastAPI(openapi_url=None)
    keyed = APIRouter(dependencies=[Depends(check_key)])
    card = {"id": intake.name, "created": int(time.time()), "object": "model", "owned_by": "tidar"}

    async def answer(request: Request, kind: type[Body], answers_for: Callable[..., list[Answer]]) -> Response:
        def prepare(raw: bytes) -> tuple[Body, list[Answer]]:
            body = kind.parse(raw)
            return body, answers_for(body, request.state.key)

        raw = await _receive_body(request)
        with exchange.reserving():
            body, answers = await run_in_threadpool(prepare, raw)
        return await _respond(intake, body, answers, exchange.submit(answers, request))

    @keyed.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody, intake.chat)

    @keyed.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionBody, intake.completion)

    @keyed.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @keyed.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        intake.check_name(name)
        return card

    @keyed.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(exchange.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    app.include_router(keyed)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return _guarded(app, access)
