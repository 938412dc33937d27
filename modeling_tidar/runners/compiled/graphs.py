"""Captures passes as CUDA graphs, and replays them. This is all of the runner that needs a GPU.

PyTorch's own way, `mode="reduce-overhead"`, keeps its graphs with one thread, and captures only what is compiled.
"""

import contextlib
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor, cuda

from ...engine.noise import CAPTURING
from ...internals import abandon_graph_pool, drop_cublas_workspaces

# A graph, with the static buffers that it reads and writes.
_Captured = tuple[cuda.CUDAGraph, Tensor, Tensor]


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Surrounds a capture. A collection within it might destroy another graph, which CUDA does not allow there.

    A cuBLAS workspace from outside the graph pool may be freed later, as by `mode="reduce-overhead"`.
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
    """CUDA graphs that share a graph pool. So the output of one holds only until another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._generation = device, cuda.Stream(device), -1
        self._captured: dict[Hashable, _Captured | None] = {}

    def run(self, key: Hashable, generation: int, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Returns `function` of the host's `inputs`, by replaying the graph of `key`. It does not wait for the device.

        A new key captures `function`, which then runs more than once. If that fails, this key runs without a graph.
        A new `generation` says that tensors have moved, and drops all graphs.
        """
        if generation != self._generation:
            self._captured, self._pool, self._generation = {}, cuda.graph_pool_handle(), generation
        if key not in self._captured:
            with torch.inference_mode(False):  # Later calls may be outside it.
                static = inputs.to(self._device, copy=True)
            self._captured[key] = self._capture(function, static)
        if (captured := self._captured[key]) is None:
            return function(inputs.to(self._device, non_blocking=True))
        graph, static, output = captured
        static.copy_(inputs, non_blocking=True)
        graph.replay()
        return output

    def _capture(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> _Captured | None:
        with CAPTURING, cuda.device(self._device):
            cuda.synchronize()
            with cuda.stream(self._stream):
                function(inputs)  # Compiling, and the tuning of kernels, must come before the capture.
                cuda.synchronize()
                cuda.empty_cache()  # The graph pool cannot take memory that the allocator has cached.
                try:
                    return self._record(function, inputs)
                except RuntimeError as error:  # The end of a spoiled capture fails too, and hides the cause.
                    reason = str(error.__context__ or error).partition("\n")[0]
        warnings.warn(f"A step could not be captured as a CUDA graph, and runs more slowly: {reason}", stacklevel=1)
        return None

    def _record(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> _Captured:
        """Captures on the current stream. Whatever goes wrong, the capture has ended when this returns or raises."""
        graph = cuda.CUDAGraph()
        with _undisturbed():
            try:
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    return graph, inputs, function(inputs)
                finally:
                    graph.capture_end()
            except BaseException:
                self._recover(inputs)
                raise

    def _recover(self, inputs: Tensor) -> None:
        """Undoes what a capture leaves behind when `capture_end` raises.

        The allocator may still serve the graph pool. And torch 2.11 lets nobody draw from the GPU's default generator
        until some capture has ended well, so this makes a tiny one.
        """
        abandon_graph_pool(self._device, self._pool)
        self._pool, graph = cuda.graph_pool_handle(), cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        inputs.add_(0)
        graph.capture_end()
