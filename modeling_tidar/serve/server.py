"""Runs the HTTP server beside the service."""

import socket
import threading

import uvicorn

from .app import make_app
from .exchange import Exchange
from .intake import Intake
from .service import Service


class Server:
    """The service keeps the calling thread, and HTTP gets another.

    The other way round, PyTorch would start a second set of threads, and with more threads than cores OpenMP lets
    them sleep between the parts of a step.
    """

    def __init__(self, service: Service, intake: Intake, queue: int, api_key: str | None) -> None:
        self._service, self._exchange = service, Exchange(service, queue)
        app = make_app(intake, self._exchange, api_key)
        self._http = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="warning", timeout_keep_alive=75))
        self._is_over = False

    def run(self, listener: socket.socket) -> None:
        """Serves until `stop` has been called and the open requests are answered."""
        thread = threading.Thread(target=self._listen, args=[listener], name="http", daemon=True)
        thread.start()
        while not self._is_over:
            self._exchange.deliver(self._service.step())
        thread.join()

    def _listen(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        finally:
            self._is_over = True
            self._service.wake()

    def stop(self) -> None:
        """Takes no more connections. A signal handler may call it."""
        self._http.should_exit = True
