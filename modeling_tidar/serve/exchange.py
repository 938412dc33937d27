"""Carries deltas from the service's thread to the requests that wait for them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from starlette.requests import Request

from .choice import Choice
from .delta import Delta
from .errors import ApiError
from .metrics import Metrics
from .service import Service


class Exchange:
    """All but `deliver` runs in the event loop. At most `queue` choices may wait for a row."""

    def __init__(self, service: Service, queue: int) -> None:
        self._service, self._most = service, service.rows + queue
        self._open: dict[Choice, tuple[int, asyncio.Queue[tuple[int, Delta] | None]]] = {}
        self._arriving = 0
        self._watchers: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.metrics = Metrics(service, lambda: len(self._open))

    def _check_room(self, count: int) -> None:
        if count > self._most:
            raise ApiError(f"This server holds at most {self._most} choices at once.", "n")
        if len(self._open) + self._arriving + count > self._most:
            raise ApiError("The server's queue is full. Try again soon.", status=429, code="rate_limit_exceeded")

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place in the queue while a request is prepared, or refuses it at once."""
        self._check_room(1)
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def submit(self, choices: list[Choice], request: Request) -> AsyncIterator[tuple[int, Delta]]:
        """Returns the deltas, each with the index of its choice. The choices end with the request's connection."""
        self._check_room(len(choices))
        self._loop, inbox = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Delta] | None]()
        self._open |= {choice: (index, inbox) for index, choice in enumerate(choices)}
        self._watchers.add(watcher := asyncio.create_task(self._watch(request, choices, inbox)))
        watcher.add_done_callback(self._watchers.discard)
        self._service.submit(choices)
        return _deltas(inbox, len(choices))

    async def _watch(
        self, request: Request, choices: list[Choice], inbox: "asyncio.Queue[tuple[int, Delta] | None]"
    ) -> None:
        """ASGI reports a disconnect when the client has left, and also once the response is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            for choice in choices:
                if self._open.pop(choice, None):
                    choice.is_cancelled = True
                    self.metrics.count(choice, "cancelled")
            inbox.put_nowait(None)

    def deliver(self, deltas: list[tuple[Choice, Delta]]) -> None:
        if deltas and self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._hand_out, deltas)

    def _hand_out(self, deltas: list[tuple[Choice, Delta]]) -> None:
        for choice, delta in deltas:
            if choice in self._open:
                index, inbox = self._open[choice]
                inbox.put_nowait((index, delta))
                if delta.is_last:
                    del self._open[choice]
                    self.metrics.count(choice, delta.finish or "error")


async def _deltas(inbox: "asyncio.Queue[tuple[int, Delta] | None]", count: int) -> AsyncIterator[tuple[int, Delta]]:
    while count:
        if (item := await inbox.get()) is None:
            raise ApiError("The client has left.", status=499)
        if (error := item[1].error) is not None:
            raise ApiError(f"The answer has failed: {str(error) or type(error).__name__}", status=500)
        count -= item[1].is_last
        yield item
