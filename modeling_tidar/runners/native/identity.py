"""Tells whether keys and values that a native runner has computed earlier are those that it would compute now."""

import hashlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ...drafting.plan import Plan
from ...drafting.tree import Tree
from ...model.parts import ModelParts
from ..watch import digest
from . import library
from .runner import NativeModel, NativeRunner
from .weights.copy_cache import key_of
from .weights.packed import PackedWeight
from .weights.pages import MappedFiles

# Weights of fewer bytes are hashed sooner than Linux lists the mapped files, or than threads start.
_LARGE = 2**26
_PROBE_TOKENS = 8


class WeightsState:
    """A prepared model with the present values of its weights, which it reads whole. It keeps neither alive.

    Whatever else decides a token, such as an adapter's scale, gives the model a new `NativeModel`.
    """

    def __init__(self, native: NativeModel, model: ModelParts) -> None:
        self._native = weakref.ref(native)
        parameters = model.backbone.stock.parameters()
        weights = [weight for weight in parameters if id(weight) not in native.copied]
        self._hashes = _hashes_of([weight for weight in weights if not isinstance(weight, PackedWeight)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightsState) and self._native() is other._native() and self._hashes == other._hashes


def _hashes_of(weights: list[Tensor]) -> list[object]:
    """Returns a hash of each weight, unless a file that it is mapped from, and that is unchanged, vouches for it."""
    if sum(weight.nbytes for weight in weights) < _LARGE:
        return list(map(digest, weights))
    vouched = list(map(MappedFiles().identity, weights))
    with ThreadPoolExecutor(library.threads()) as pool:
        return list(pool.map(lambda weight, identity: identity or digest(weight), weights, vouched))


def identity_across_processes(native: NativeModel, model: ModelParts) -> str:
    """Returns a hash of the weights, their precision and the kernels, and of what they give for a few tokens."""
    runner, tokens = NativeRunner(native), [token % native.limits.vocabulary for token in range(_PROBE_TOKENS)]
    (output,) = runner.run(Plan().add(runner.open(), Tree.chain(tokens[-1:]), tokens[:-1]))
    weights = key_of(model.backbone.stock, MappedFiles())
    buffers = list(map(digest, model.backbone.decoder.buffers()))
    parts = weights, buffers, native.adapters, library.instruction_set(), torch.__version__, digest(output.logits)
    return hashlib.sha256(repr(parts).encode()).hexdigest()
