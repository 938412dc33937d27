"""Objects that live in a second process, which llama.cpp has to itself."""

import functools
import itertools
import multiprocessing
import signal
import weakref
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from threading import Thread
from typing import Any

import torch

_numbers = itertools.count()
_unused: list[int] = []
_objects: dict[int, Any] = {}  # In the second process.


def _start(threads: int) -> None:
    torch.set_num_threads(threads)
    parent: Any = multiprocessing.parent_process()

    def end_with_parent() -> None:
        parent.join()
        signal.raise_signal(signal.SIGTERM)

    Thread(target=end_with_parent, daemon=True).start()


@functools.cache
def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (torch.get_num_threads(),))


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return _process().submit(function, *arguments).result()
    except BrokenProcessPool as error:
        raise ValueError("llama.cpp has crashed. docs/command-line.md tells how to build it.") from error


def _make(number: int, unused: list[int], kind: Callable[..., Any], *arguments: Any) -> None:
    for old in unused:
        del _objects[old]
    _objects[number] = kind(*arguments)


def _look_up(number: int) -> Any:
    return _objects[number]


class Apart:
    """Stands for `kind(*arguments)` in the second process. Passed there as an argument, it turns into that object."""

    def __init__(self, kind: Callable[..., Any], *arguments: Any) -> None:
        self._number, unused = next(_numbers), [_unused.pop() for _ in list(_unused)]
        _call(_make, self._number, unused, kind, *arguments)
        weakref.finalize(self, _unused.append, self._number)

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        return _look_up, (self._number,)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(the object, *arguments)`."""
        return _call(function, self, *arguments)
