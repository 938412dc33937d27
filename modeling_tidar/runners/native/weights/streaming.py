"""Quantizes weights while Transformers loads them, where they would otherwise all be in memory at once.

A weight that is mapped from its file costs no memory, and waits for `pack`. But Transformers joins the experts of most
mixtures, widens FP8 and MXFP4, and on Windows maps no file.
"""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ....backbone.fingerprint import keep_sample
from ....internals import is_loaded
from .. import library
from ..matrices import Linear, Matrices
from .packed import PackedWeight
from .packing import rounded
from .pages import MappedFiles, is_mapped, release_freed_memory

_ROUTERS = "router", "gate"
_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"
_RELEASE_BYTES = 2**24  # Giving memory back takes a few milliseconds, and so is done once for this many bytes.


class _Packer:
    """Hooks for all modules of the model that this thread loads."""

    def __init__(self, format: str, spared: Collection[str]) -> None:
        self._format, self._thread, self._arena = format, threading.get_ident(), library.cpp.Arena()
        self._spared_names = spared
        self._spared: set[nn.Module] = set()
        self._embeddings: list[nn.Module] = []
        self._mapped: list[Tensor] = []
        self._unreleased_bytes = 0

    def note_module(self, _: nn.Module, name: str, module: nn.Module | None) -> None:
        if threading.get_ident() != self._thread or module is None:
            return
        if name in _ROUTERS:
            self._spared.update(module.modules())
        if name in self._spared_names:
            self._spared.add(module)
        if isinstance(module, nn.Embedding):
            self._embeddings.append(module)

    def pack(self, module: nn.Module, _: str, weight: Tensor) -> Tensor | None:
        is_ours = threading.get_ident() == self._thread and type(weight) is nn.Parameter
        if not (is_ours and weight.is_cpu and is_loaded(weight)):
            return None
        if is_mapped(weight):
            self._mapped.append(weight)
            return None
        are_experts = weight.ndim == 3 and hasattr(module, "is_transposed")
        is_linear = weight.ndim == 2 and type(module) in (nn.Linear, Conv1D)
        is_tied = any(weight is embeddings.weight for embeddings in self._embeddings)  # Its original stays anyway.
        if not (are_experts or is_linear) or is_tied or module in self._spared:
            return None
        is_transposed = bool(module.is_transposed) if are_experts else type(module) is Conv1D
        packed = nn.Parameter(rounded(weight, is_transposed, self._format, self._arena), requires_grad=False)
        vars(packed).update(vars(weight))  # Transformers has marked it as loaded.
        keep_sample(packed, weight)
        self._unreleased_bytes += weight.nbytes
        if self._unreleased_bytes >= _RELEASE_BYTES:
            self._release()
        return packed

    def _release(self) -> None:
        """Gives up the pages of the files that the packed weights were made from."""
        MappedFiles().release_files_of(self._mapped)
        release_freed_memory()
        self._unreleased_bytes = 0


class _PackedProducts(TorchFunctionMode):
    """Multiplies by a packed weight without widening it, as when a multimodal model's language model is checked."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.linear or kwargs or not isinstance(args[1], PackedWeight):
            return function(*args, **kwargs or {})
        hidden, weight, *bias = args
        projection = Matrices(library.instruction_set()).projection([Linear(weight, weight, *bias)])
        lines = hidden.detach().reshape(-1, hidden.shape[-1]).float().contiguous()
        output = library.cpp.Workspace().project(projection, lines, None, library.threads())
        return torch.from_numpy(output).view(*hidden.shape[:-1], -1).to(hidden.dtype)


@contextlib.contextmanager
def _reading_in_turn() -> Iterator[None]:
    """Has Transformers read each tensor when it needs it. Its threads would read all of them ahead."""
    before = os.environ.get(_IN_TURN)
    os.environ[_IN_TURN] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_IN_TURN, None)
        else:
            os.environ[_IN_TURN] = before


@contextlib.contextmanager
def packing_copies(format: str, spared: Collection[str] = ()) -> Iterator[None]:
    """While this thread loads a model, quantizes at once each linear layer that is not mapped from its file.

    It leaves routers, and the layers whose parents have them under one of the `spared` names, such as "q_proj".
    """
    packer = _Packer(format, spared)
    with (
        register_module_module_registration_hook(packer.note_module),
        register_module_parameter_registration_hook(packer.pack),  # type: ignore[arg-type]
        _reading_in_turn(),
        _PackedProducts(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Outside `generate`")  # That check does widen experts, a layer at a time.
        yield
