"""A stand-in for CUDA graphs, on a CPU. Like them it replays operators on the tensors of the capture, and no Python."""

import contextlib
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from modeling_tidar.runners.compiled import preparation
from modeling_tidar.runners.compiled.native_products import NativeProjection
from modeling_tidar.runners.measure import measure_costs

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
# These wait for the device, or copy to it from memory that a replay would not read again.
UNCAPTURABLE = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "unique", "equal", "multinomial"}


class Reads(TorchFunctionMode):
    """Lists the tensors that Python reads, by the name of the method."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS:
            self.found.append((function.__name__, args[0]))
        return function(*args, **kwargs or {})


class Calls(TorchDispatchMode):
    """Lists the operators that run, with their arguments and results."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.found.append((operator, args, kwargs or {}, result))
        return result

    @property
    def names(self):
        return [operator.overloadpacket.__name__ for operator, *_ in self.found]


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _place(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Graph:
    """Stands in for `CUDAGraph`. A graph holds only addresses, so this fails if an input has moved or been freed."""

    def __init__(self, gpu):
        self._gpu, self._modes, self._reads, self._calls = gpu, contextlib.ExitStack(), Reads(), Calls()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        gpu = self._gpu
        assert gpu.current_stream is not None and pool not in gpu.open_pools | gpu.released_pools
        self._pool, gpu.can_draw = pool, False
        gpu.open_pools.add(pool)
        self._modes.enter_context(self._reads), self._modes.enter_context(self._calls)

    def capture_end(self):
        """As torch 2.11's does, it raises for a spoiled capture before it has told the allocator and the generator."""
        self._modes.close()
        gpu, calls = self._gpu, self._calls.found
        if self._reads.found or UNCAPTURABLE & set(self._calls.names):
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        gpu.open_pools.remove(self._pool)
        gpu.can_draw, gpu.captures = True, gpu.captures + 1
        numbers, self._inputs = {}, {}

        def number(tensor, is_result=False):
            if id(tensor) not in numbers:
                numbers[id(tensor)] = _Number(len(numbers))
                if not is_result:
                    self._inputs[numbers[id(tensor)]] = weakref.ref(tensor), _place(tensor)
            return numbers[id(tensor)]

        self._program = [
            (operator, tree_map_only(torch.Tensor, number, (args, kwargs)), [number(t, True) for t in _tensors(result)])
            for operator, args, kwargs, result in calls
        ]
        self._output = calls[-1][-1] if calls else torch.empty(0)
        self._last = number(self._output)
        calls.clear()
        if self._last not in self._inputs:
            self._output.fill_(torch.nan)  # A capture computes nothing.

    @torch.no_grad()
    def replay(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            values = {number: held() for number, (held, _) in self._inputs.items()}
            assert all(tensor is not None and _place(tensor) == self._inputs[at][1] for at, tensor in values.items())
            for operator, arguments, results in self._program:
                args, kwargs = tree_map_only(_Number, values.__getitem__, arguments)
                values.update(zip(results, _tensors(operator(*args, **kwargs)), strict=True))
            with torch.inference_mode():
                self._output.copy_(values[self._last])


class Gpu:
    """Stands in for `torch.cuda`, with the state that a failed capture can spoil. None is the default stream."""

    def __init__(self):
        self.current_stream, self.can_draw, self.captures = None, True, 0
        self.open_pools, self.released_pools = set(), set()
        self.CUDAGraph, self.Stream, self.graph_pool_handle = lambda: Graph(self), lambda _: object(), object
        self.device, self.synchronize, self.empty_cache = contextlib.nullcontext, lambda: None, lambda: None

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current_stream = self.current_stream, stream
        try:
            yield
        finally:
            self.current_stream = before

    def end_allocating(self, device, pool):
        if pool not in self.open_pools:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.open_pools.remove(pool)

    @property
    def is_usable(self):
        return self.current_stream is None and self.can_draw and not self.open_pools


class FakeCuda(TorchFunctionMode):
    """Fails for any tensor that is made on the host.

    A CPU build of PyTorch cannot index fake CUDA tensors, for one. In such a call they pass as CPU tensors.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        try:
            result = function(*args, **kwargs or {})
            assert all(tensor.is_cuda for tensor in _tensors(result)), function
            return result
        except RuntimeError as error:
            if "not linked with support" not in str(error):
                raise
        tensors = _tensors(args)
        (device,) = {tensor.device for tensor in tensors}
        for tensor in tensors:
            tensor.fake_device = torch.device("cpu")
        result = function(*args, **kwargs or {})
        for tensor in tensors + _tensors(result):
            tensor.fake_device = device
        return result


class _Number(int):
    """Stands for a tensor."""


@contextlib.contextmanager
def recorded_graphs():
    """Has the compiled runner treat the CPU as a GPU, and yields the stand-in for that. Nothing is compiled."""
    gpu = Gpu()
    private = {"_cuda_endAllocateToPool": gpu.end_allocating, "_cuda_clearCublasWorkspaces": lambda: None}
    private["_cuda_releasePool"] = lambda device, pool: gpu.released_pools.add(pool)
    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        patch.setattr(preparation.CompiledRunners, "graphs_on", ("cpu", "cuda"))
        patch.setattr(NativeProjection, "takes", staticmethod(lambda layer: False))
        patch.setattr("modeling_tidar.runners.compiled.graphs.cuda", gpu)
        patch.setattr(preparation, "measure_costs", lambda *arguments, repeats: measure_costs(*arguments, repeats=1))
        for name, function in private.items():
            patch.setattr(torch._C, name, function, raising=False)
        yield gpu
