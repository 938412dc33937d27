"""The endpoints: they submit a request's answers to the service, and respond with the deltas that come back."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import prometheus_client
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..chat.answer import Answer, Delta
from ..chat.constraint import GrammarError
from ..chat.service import Service
from ..engine.scheduler import NoRoomError
from .access import Access
from .apis.blocks import BlockReply, Json
from .apis.completions import Reply
from .apis.fields import Body, ChatBody, CompletionBody, json_of
from .apis.messages import Messages, error_response
from .apis.responses import Responses
from .errors import ApiError
from .intake import Intake
from .metrics import Metrics
from .uploads import Uploads, check_text_beside

logger = logging.getLogger(__name__)
KEEP_ALIVE_SECONDS = 5.0
# What writes a response and its answers, or else the response itself.
_Prepared = tuple[Reply | BlockReply, list[Answer]] | Response
_Inbox = asyncio.Queue[tuple[Answer, Delta]]


class _Checked(NamedTuple):
    """A request whose fields are in order, and what prepares it for the API key that it came with."""

    body: Body
    prepare: Callable[[str | None], _Prepared]


_Check = Callable[[Json], _Checked]


class App:
    """The ASGI application. All of it runs in the event loop. At most `max_queue` answers may wait for a row."""

    def __init__(self, service: Service, intake: Intake, max_queue: int, access: Access) -> None:
        self._service, self._intake, self._access = service, intake, access
        self._capacity, self._arriving = service.max_rows + max_queue, 0
        self._inboxes: dict[Answer, _Inbox] = {}  # For each answer that has not ended, that of its request.
        self._uploads = Uploads()
        self._turn_for_images = asyncio.Lock()
        self._metrics = Metrics(service, lambda: len(self._inboxes))
        self._card = {"id": intake.name, "created": int(time.time()), "object": "model", "owned_by": "tidar"}
        # The context length, under the names of vLLM, OpenRouter and Anthropic.
        self._card |= dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), intake.max_length)
        ways: dict[str, _Check] = {
            "chat/completions": partial(self._check, ChatBody, intake.chat),
            "completions": partial(self._check, CompletionBody, intake.completion),
            "responses": partial(self._translate, Responses),
            "messages": partial(self._translate, Messages),
            "messages/count_tokens": self._count_tokens,
        }
        routes = [
            *(Route(f"/v1/{path}", partial(self._respond, way), methods=["POST"]) for path, way in ways.items()),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/metrics", self._report),
            Route("/health", self._health),
            Route("/", self._health),
        ]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _refuse))
        self._app = CORSMiddleware(app, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check_browser(Headers(scope=scope))
        except ApiError as error:
            return await error.response()(scope, receive, send)
        await self._app(scope, receive, send)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        self._access.check_key(request.headers)
        return JSONResponse(self._card if request.path_params.get("name") else {"object": "list", "data": [self._card]})

    async def _report(self, request: Request) -> Response:
        self._access.check_key(request.headers)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _respond(self, check: _Check, request: Request) -> Response:
        """Returns a stream of the answers' deltas, or waits for the only delta of each."""
        if isinstance(prepared := await self._prepare(check, request), Response):
            return prepared
        reply, answers = prepared
        self._check_room(len(answers))
        self._inboxes |= dict.fromkeys(answers, inbox := _Inbox())
        self._service.submit(answers)
        request.state.watcher = asyncio.create_task(self._cancel_on_disconnect(request, answers))
        deltas = _deltas(inbox, answers)
        if answers[0].streams:
            return StreamingResponse(reply.events(deltas), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        return await run_in_threadpool(reply.whole, dict([item async for item in deltas if item]))

    async def _prepare(self, check: _Check, request: Request) -> _Prepared:
        key = self._access.check_key(request.headers)
        no_images = "Only a chat can hold images." if request.url.path == "/v1/completions" else self._intake.no_images
        async with self._uploads.received(request, no_images) as raw:
            self._check_room(1)
            self._arriving += 1  # It holds a place in the queue while it is prepared.
            try:
                checked = await run_in_threadpool(_parse, check, raw)
                if checked.body.images and not no_images:
                    return await self._prepare_with_images(partial(checked.prepare, key), request)
                return await run_in_threadpool(checked.prepare, key)
            finally:
                self._arriving -= 1

    async def _prepare_with_images(self, prepare: Callable[[], _Prepared], request: Request) -> _Prepared:
        """One request at a time has decoded images. It gets a new thread, since PyTorch's threads for it end with that.

        While there are more of those than cores, OpenMP lets the engine's sleep between the parts of a step.
        """
        async with self._turn_for_images:
            if await request.is_disconnected():
                raise ApiError("The client has left.", status=499)
            thread = ThreadPoolExecutor(1, "images")
            future = thread.submit(prepare)
            thread.shutdown(wait=False)
            return await asyncio.wrap_future(future)

    def _check(self, kind: type[Body], answers_for: Callable[..., list[Answer]], given: Json) -> _Checked:
        def prepare(key: str | None) -> _Prepared:
            answers = answers_for(body, key)
            return Reply(body, answers, self._intake.name, self._intake.vocabulary.bytes_of), answers

        body = kind.checked(given)
        return _Checked(body, prepare)

    def _translate(self, kind: type[BlockReply], given: Json) -> _Checked:
        def prepare(key: str | None) -> _Prepared:
            try:
                answers = self._intake.chat(reply.body, key)
            except ApiError as error:
                return reply.refusal(error)
            return reply.answering(answers), answers

        reply = kind(given, self._intake.name)
        return _Checked(reply.body, prepare)

    def _count_tokens(self, given: Json) -> _Checked:
        body = Messages(given, self._intake.name).body
        return _Checked(body, lambda _: JSONResponse({"input_tokens": self._intake.count_tokens(body)}))

    def _check_room(self, count: int) -> None:
        if count > self._capacity:
            raise ApiError(f"This server holds at most {self._capacity} choices at once.", "n")
        if len(self._inboxes) + self._arriving + count > self._capacity:
            raise ApiError("The server's queue is full. Try again soon.", status=429, code="rate_limit_exceeded")

    async def _cancel_on_disconnect(self, request: Request, answers: list[Answer]) -> None:
        """ASGI reports a disconnect when the client has left, and also once the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        for answer in answers:
            answer.is_cancelled = True
            self.deliver([(answer, Delta(error=ApiError("The client has left.", status=499)))])

    def deliver(self, deltas: list[tuple[Answer, Delta]]) -> None:
        """Hands each delta to the request that waits for it, unless its answer has already ended."""
        for answer, delta in deltas:
            if answer in self._inboxes:
                self._inboxes[answer].put_nowait((answer, delta))
                if delta.is_last:
                    del self._inboxes[answer]
                    self._metrics.count(answer, "cancelled" if answer.is_cancelled else delta.finish or "error")


def _parse(check: _Check, raw: bytearray) -> _Checked:
    given = json_of(raw)
    raw.clear()
    checked = check(given)
    check_text_beside(checked.body.images, given)
    return checked


async def _deltas(inbox: _Inbox, answers: list[Answer]) -> AsyncIterator[tuple[Answer, Delta] | None]:
    """Yields the deltas until all answers have ended, and None after each silence. Raises `ApiError` if one fails."""
    unfinished = len(answers)
    while unfinished:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                answer, delta = await inbox.get()
        except TimeoutError:
            yield None
            continue
        if isinstance(error := delta.error, ApiError):
            raise error
        if isinstance(error, GrammarError):
            raise ApiError(str(error))
        if isinstance(error, NoRoomError):
            raise ApiError(f"{error} Send a shorter prompt.", code="context_length_exceeded")
        if error is not None:
            logger.error("A request has failed.", exc_info=error)
            raise ApiError(f"The answer has failed: {str(error) or type(error).__name__}", status=500)
        unfinished -= delta.is_last
        yield answer, delta


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(ApiError(error.detail).body(), error.status_code, error.headers)
    if not isinstance(error, ApiError):
        error = ApiError("The server has failed. Its log has the cause.", status=500)
    return error_response(error) if request.url.path.startswith("/v1/messages") else error.response()
