"""Captures functions as CUDA graphs. This is all of the runner that needs a GPU.

PyTorch's own way, `mode="reduce-overhead"`, keeps its graphs with one thread, and captures only what is compiled.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...engine.noise import CAPTURING
from ...internals import drop_cublas_workspaces

Step = Callable[[], Tensor]


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Surrounds a capture. A collection within it might destroy another graph, which CUDA does not allow there.

    A cuBLAS workspace from outside the graph's own memory may be freed later, as by `mode="reduce-overhead"`.
    """
    collects = gc.isenabled()
    gc.disable()
    drop_cublas_workspaces()
    try:
        yield
    finally:
        drop_cublas_workspaces()
        if collects:
            gc.enable()


class Graphs:
    """Graphs that share their memory. So one's output holds only until another is replayed."""

    def __init__(self, device: torch.device, captures: bool) -> None:
        self._device, self._captures = device, captures and device.type == "cuda"
        if self._captures:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(self, step: Step) -> Step:
        """Runs `step`, and returns what repeats its operators on the same addresses. Without graphs, just `step`."""
        if not self._captures:
            return step
        graph = torch.cuda.CUDAGraph()
        with CAPTURING, torch.cuda.device(self._device):
            # Compiling, and the tuning of kernels, must come before the capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step()
            torch.cuda.current_stream().wait_stream(self._stream)
            with _undisturbed(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
