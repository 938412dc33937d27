"""A server that a benchmark starts on this machine."""

import contextlib
import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class LocalServer:
    """Runs `command`, with a free port for its `{port}`, and waits until it is ready. Closing `stack` kills it."""

    def __init__(self, command: str, stack: contextlib.ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.command = command.replace("{port}", str(self._port))
        words = shlex.split(self.command)
        self._process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0)
        stack.callback(self._kill)
        while not self._is_up():
            if self._process.poll() is not None:
                sys.exit(f"This has ended with status {self._process.returncode}: {self.command}")
            time.sleep(0.5)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):  # It has failed to start.
            os.killpg(self._process.pid, signal.SIGKILL)

    def end(self) -> None:
        """Lets it finish its work, as after Ctrl-C."""
        self._process.terminate()
        self._process.wait()

    def peak_bytes(self) -> int:
        """Returns the most memory that it has held. That needs Linux."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def _is_up(self) -> bool:
        with contextlib.suppress(ConnectionError), self.request("/health") as response:
            return response.status == 200
        return False

    @contextlib.contextmanager
    def request(self, path: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        """Posts `body`, or gets `path` if there is none."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            yield connection.getresponse()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Lets it run, and then stops it, so that it takes no time from the others."""
        os.killpg(self._process.pid, signal.SIGCONT)
        yield
        os.killpg(self._process.pid, signal.SIGSTOP)
