"""A stand-in for CUDA graphs, on a CPU. Like them it replays operators on the tensors of the capture, and no Python."""

import contextlib
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from modeling_tidar.runners.compiled.graphs import Graphs
from modeling_tidar.runners.compiled.preparation import CompiledRunners

_CAPTURE = Graphs.capture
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
    return [own for own in tree_leaves(tree) if isinstance(own, torch.Tensor)]


def _place(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Graph:
    """A graph holds only addresses. So this fails if an input has moved, changed its shape or been freed."""

    def __init__(self, step):
        step()
        with Reads() as reads, Calls() as calls:
            self._output = step()
        assert not reads.found and not UNCAPTURABLE & set(calls.names)
        numbers, self._inputs, self.names = {}, {}, calls.names

        def number(tensor, is_result=False):
            if id(tensor) not in numbers:
                numbers[id(tensor)] = _Number(len(numbers))
                if not is_result:
                    self._inputs[numbers[id(tensor)]] = weakref.ref(tensor), _place(tensor)
            return numbers[id(tensor)]

        self._calls = [
            (operator, tree_map_only(torch.Tensor, number, (args, kwargs)), [number(t, True) for t in _tensors(result)])
            for operator, args, kwargs, result in calls.found
        ]
        self._last = number(self._output)

    @torch.no_grad()
    def __call__(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            values = {number: held() for number, (held, _) in self._inputs.items()}
            assert all(own is not None and _place(own) == self._inputs[at][1] for at, own in values.items())
            for operator, arguments, results in self._calls:
                args, kwargs = tree_map_only(_Number, values.__getitem__, arguments)
                values.update(zip(results, _tensors(operator(*args, **kwargs)), strict=True))
            with torch.inference_mode():
                return self._output.copy_(values[self._last])


class FakeCuda(TorchFunctionMode):
    """Fails for any tensor that is made on the host.

    A CPU build of PyTorch cannot index fake CUDA tensors, for one. In such a call they pass as CPU tensors.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        try:
            result = function(*args, **kwargs or {})
            assert all(own.is_cuda for own in _tensors(result)), function
            return result
        except RuntimeError as error:
            if "not linked with support" not in str(error):
                raise
        tensors = _tensors(args)
        (device,) = {own.device for own in tensors}
        for own in tensors:
            own.fake_device = torch.device("cpu")
        result = function(*args, **kwargs or {})
        for own in tensors + _tensors(result):
            own.fake_device = device
        return result


class _Number(int):
    """Stands for a tensor."""


@contextlib.contextmanager
def fixed_shapes(recorded=True):
    """Gives the compiled runner its GPU form. If `recorded`, nothing is compiled, and this yields the graphs so far."""
    graphs = []

    def capture(_, step):
        graphs.append(Graph(step))
        return graphs[-1]

    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager" if recorded else "default"):
        patch.setattr(CompiledRunners, "fixed_shapes_on", ("cpu", "cuda"))
        patch.setattr(Graphs, "capture", capture if recorded else _CAPTURE)
        yield graphs
