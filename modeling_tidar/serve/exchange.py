"""Carries deltas from the service's thread to the requests that wait for them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator

from starlette.requests import Request

from .answer import Answer, Delta
from .errors import ApiError
from .metrics import Metrics
from .service import Service

logger = logging.getLogger(__name__)
# A request's deltas, each with the index of its answer. None says that the client has left.
_Inbox = asyncio.Queue[tuple[int, Delta] | None]


class Exchange:
    """All but `deliver` runs in the event loop. At most `max_queue` answers may wait for a row."""

    def __init__(self, service: Service, max_queue: int) -> None:
        self._service, self._capacity = service, service.max_rows + max_queue
        self._open: dict[Answer, tuple[int, _Inbox]] = {}
        self._arriving = 0
        self._watchers: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.metrics = Metrics(service, lambda: len(self._open))

    def _check_room(self, count: int) -> None:
        if count > self._capacity:
            raise ApiError(f"This server holds at most {self._capacity} choices at once.", "n")
        if len(self._open) + self._arriving + count > self._capacity:
            raise ApiError("The server's queue is full. Try again soon.", status=429, code="rate_limit_exceeded")

    @contextlib.contextmanager
    def reserving(self) -> Iterator[None]:
        """Holds a place in the queue while a request is prepared, or refuses it at once."""
        self._check_room(1)
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def submit(self, answers: list[Answer], request: Request) -> AsyncIterator[tuple[int, Delta]]:
        """Returns the deltas, each with the index of its answer. The answers end with the request's connection."""
        self._check_room(len(answers))
        self._loop, inbox = asyncio.get_running_loop(), _Inbox()
        self._open |= {answer: (index, inbox) for index, answer in enumerate(answers)}
        self._watchers.add(watcher := asyncio.create_task(self._watch(request, answers, inbox)))
        watcher.add_done_callback(self._watchers.discard)
        self._service.submit(answers)
        return _deltas(inbox, len(answers))

    async def _watch(self, request: Request, answers: list[Answer], inbox: _Inbox) -> None:
        """ASGI reports a disconnect when the client has left, and also once the response is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            for answer in answers:
                if self._open.pop(answer, None):
                    answer.is_cancelled = True
                    self.metrics.count(answer, "cancelled")
            inbox.put_nowait(None)

    def deliver(self, deltas: list[tuple[Answer, Delta]]) -> None:
        if deltas and self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._hand_out, deltas)

    def _hand_out(self, deltas: list[tuple[Answer, Delta]]) -> None:
        for answer, delta in deltas:
            if answer in self._open:
                index, inbox = self._open[answer]
                inbox.put_nowait((index, delta))
                if delta.is_last:
                    del self._open[answer]
                    self.metrics.count(answer, delta.finish or "error")


async def _deltas(inbox: _Inbox, count: int) -> AsyncIterator[tuple[int, Delta]]:
    while count:
        if (item := await inbox.get()) is None:
            raise ApiError("The client has left.", status=499)
        if isinstance(error := item[1].error, ApiError):
            raise error
        if error is not None:
            logger.error("A request has failed.", exc_info=error)
            raise ApiError(f"The answer has failed: {str(error) or type(error).__name__}", status=500)
        count -= item[1].is_last
        yield item
