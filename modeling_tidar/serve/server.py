"""Runs the HTTP server beside the service."""

import asyncio
import logging
import socket
import threading
import time

import uvicorn

from ..chat.service import Service
from .app import App

logger = logging.getLogger(__name__)
MAX_STALL_SECONDS = 30


class Server:
    """The service keeps the calling thread, and HTTP gets another.

    The other way round, PyTorch would start a second set of threads, and with more threads than cores OpenMP lets
    them sleep between the parts of a step.
    """

    def __init__(self, service: Service, app: App) -> None:
        self._service, self._app = service, app
        config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_keep_alive=75)
        self._http, self._is_over = uvicorn.Server(config), False

    def run(self, listener: socket.socket) -> None:
        """Serves until `stop` has been called and the open requests are answered."""
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        loop = runner.get_loop()
        thread = threading.Thread(target=runner.run, args=[self._listen(listener)], name="http", daemon=True)
        thread.start()
        while not self._is_over:
            if deltas := self._service.step():
                loop.call_soon_threadsafe(self._app.deliver, deltas)
            for hint in self._service.take_hints():
                logger.warning(hint)
        thread.join()
        runner.close()

    def stop(self) -> None:
        """Takes no more connections. A signal handler may call it."""
        self._http.should_exit = True

    async def _listen(self, listener: socket.socket) -> None:
        watchdog = asyncio.create_task(self._drop_stalled_readers())
        try:
            await self._http.serve([listener])
        finally:
            watchdog.cancel()
            self._is_over = True
            self._service.wake()

    async def _drop_stalled_readers(self) -> None:
        """Drops each client that takes none of its response for too long. It would hold memory, and a shutdown."""
        stalls: dict[asyncio.Transport, tuple[int, float]] = {}  # The unsent bytes, and since when they are that many.
        while True:
            await asyncio.sleep(MAX_STALL_SECONDS / 30)
            earlier, stalls, now = stalls, {}, time.monotonic()
            for transport in [connection.transport for connection in self._http.server_state.connections]:
                if unsent := transport.get_write_buffer_size():
                    before, since = earlier.get(transport, (0, now))
                    stalls[transport] = unsent, since if unsent == before else now
                    if now - stalls[transport][1] >= MAX_STALL_SECONDS:
                        transport.abort()
