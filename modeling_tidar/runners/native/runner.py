"""The native runner."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...drafting.block import Block, Noise
from ...drafting.plan import Limits, Plan, RowOutput
from ..interface import Runner
from .library import cpp
from .rotary import RotaryTables

# Prompts are read this many tokens at a time. That bounds the working memory, and lets Ctrl-C through.
_CHUNK = 240


@dataclass(frozen=True)
class NativeModel:
    """What all native runners of a model share, and none changes.

    Attributes:
        core: The C++ model.
        limits: Those of its runners.
        rotary: Its rotary positions.
        layers: The number of its layers.
        width: That of its embeddings.
        dtype: That of the backbone, and so of the cache entries that a runner hands back.
    """

    core: Any
    limits: Limits
    rotary: RotaryTables
    layers: int
    width: int
    dtype: torch.dtype


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32).contiguous()


class _Part(NamedTuple):
    """One row's part in a call. See `Part` in src/slots.h."""

    cache: Any
    start: int
    tokens: list[int]
    parents: list[int]
    anchors: list[int]
    root: int
    embeds: np.ndarray

    def chain(self, first: int, end: int) -> "_Part":
        """Returns a stretch of the prompt, none of which gets logits."""
        tokens, parents = self.tokens[first:end], list(range(-1, end - first - 1))
        return _Part(self.cache, self.start + first, tokens, parents, [], len(tokens), self.embeds[first:end])

    def without(self, count: int) -> "_Part":
        """Returns what is left after the first `count` tokens of the prompt."""
        parents, anchors = ([index - count for index in own] for own in (self.parents[count:], self.anchors))
        tokens, embeds = self.tokens[count:], self.embeds[count:]
        return _Part(self.cache, self.start + count, tokens, parents, anchors, self.root - count, embeds)


class _Step(NamedTuple):
    """What a step gave all rows: a line for each token from a root on, and the hidden state of each mask."""

    runner: "NativeRunner"
    logits: np.ndarray
    top: list[int]
    states: np.ndarray
    mask_states: np.ndarray


class _NativeOutput(RowOutput):
    """The lines `tokens` of a step's logits and top tokens. A greedy step never makes a tensor of them."""

    def __init__(self, step: "_Step", tokens: slice, first_block: int, is_finite: bool) -> None:
        self._step, self._tokens, self.is_finite = step, tokens, is_finite
        self.block, self.state = functools.partial(_NativeBlock, step, first_block), step.states[tokens].__getitem__

    @property
    def token_logits(self) -> Tensor:  # type: ignore[override]
        return torch.from_numpy(self._step.logits[self._tokens])

    def top_tokens(self) -> list[int]:
        return self._step.top[self._tokens]

    def likely_tokens(self, count: int) -> list[list[tuple[int, float]]]:
        return cpp.likely_tokens(
            self._step.runner.model.core, self._step.logits[self._tokens], count, torch.get_num_threads()
        )


class _NativeBlock(Block):
    """The block at `index` among a row's, whose own start at the block `first` of a step. None is no masks."""

    def __init__(self, step: _Step, first: int, index: int | None) -> None:
        self._core, self._workspace, size = (
            step.runner.model.core,
            step.runner._workspace,
            step.runner.limits.block_size,
        )
        masks = slice(0) if index is None else slice((first + index) * size, (first + index + 1) * size)
        self._states = step.mask_states[masks]
        self._block = cpp.Block(self._core, self._states)

    def start_from(self, state: np.ndarray) -> None:
        self._block.start_from(state)

    def logits(self) -> Tensor:
        return torch.from_numpy(self._workspace.logits(self._core, self._states, torch.get_num_threads()))

    def offer(
        self, known: list[int], parents: list[int], tokens: list[int], width: int, noise: Noise | None
    ) -> list[dict[int, float]]:
        arguments = known, parents, tokens, width, *(noise or (None, 0))
        return list(map(dict, self._block.offer(self._workspace, *arguments, torch.get_num_threads())))


class NativeRunner(Runner):
    """Runs a plan as it is, without padding. A slot's logits do not depend on what else is in the step, to the bit."""

    name = "native"

    def __init__(self, model: NativeModel) -> None:
        self.model, self.limits = model, model.limits
        self._workspace = cpp.Workspace()
        self._caches: dict[int, Any] = {}
        self._lengths: dict[int, int] = {}
        self._numbers = itertools.count()
        self._no_embeds = np.zeros((0, model.width), np.float32)
        # The rows of the last plan, with their roots.
        self._ran: Sequence[tuple[int, int]] = ()

    def open(self, entries: list[Tensor] | None = None) -> int:
        cache, row = cpp.Cache(self.model.core), next(self._numbers)
        if entries and len(entries) != 2 * self.model.layers:
            raise ValueError(f"The cache has {len(entries) // 2} layers, and the model has {self.model.layers}.")
        for layer in range(self.model.layers if entries else 0):
            cache.write(layer, _as_floats(torch.stack(entries[2 * layer : 2 * layer + 2])))  # type: ignore[index]
        self._caches[row], self._lengths[row] = cache, entries[0].shape[-2] if entries else 0
        return row

    def close(self, row: int) -> None:
        del self._caches[row], self._lengths[row]

    def length(self, row: int) -> int:
        return self._lengths[row]

    def entries(self, row: int) -> list[Tensor]:
        cache, length, threads = self._caches[row], self._lengths[row], torch.get_num_threads()
        layers = (cache.read(layer, length, threads) for layer in range(self.model.layers if length else 0))
        return [part for layer in layers for part in torch.from_numpy(layer).to(self.model.dtype)]

    def copy(self, row: int, length: int) -> int:
        twin = next(self._numbers)
        self._caches[twin], self._lengths[twin] = self._caches[row].prefix(length), length
        return twin

    def park(self, row: int) -> int:
        return self._caches[row].bytes()

    def run(self, plan: Plan) -> list[RowOutput]:
        core, block_size = self.model.core, self.limits.block_size
        self._ran = list(zip(plan.rows, plan.roots, strict=True))
        length = max([self._lengths[row] + root for row, root in self._ran]) + 1
        tables = self.model.rotary.up_to(length, length + len(plan.tokens) - sum(plan.roots) + block_size)
        forward = functools.partial(self._workspace.run, core, tables, torch.get_num_threads())
        parts = [self._part(plan, index) for index in range(len(plan.rows))]
        were_finite = self._read_prompts(parts, forward) if len(plan.tokens) > _CHUNK else [True] * len(parts)
        *results, are_finite = forward(parts)
        step = _Step(self, *results)

        outputs: list[RowOutput] = []
        tokens = slice(0, 0)
        for index, part in enumerate(parts):
            tokens = slice(tokens.stop, tokens.stop + len(part.tokens) - part.root)
            outputs.append(
                _NativeOutput(step, tokens, plan.anchor_starts[index], were_finite[index] and are_finite[index])
            )
        return outputs

    def _read_prompts(self, parts: list[_Part], forward: Callable[[list[_Part]], Any]) -> list[bool]:
        """Reads prompts in calls of their own, and takes them out of `parts`. Returns which rows stayed finite."""
        calls: list[dict[int, _Part]] = [{}]
        for index, part in enumerate(parts):
            part.cache.reserve(part.start + len(part.tokens) + len(part.anchors) * self.limits.block_size)
            # A single row leaves the end of its prompt to the last call, which saves a pass over the weights.
            early = part.root - part.root % _CHUNK if len(parts) == 1 else part.root
            for first in range(0, early, _CHUNK):
                chain = part.chain(first, min(first + _CHUNK, early))
                if sum(len(own.tokens) for own in (chain, *calls[-1].values())) > _CHUNK:
                    calls.append({})
                calls[-1][index] = chain
            parts[index] = part.without(early)
        spoiled: set[int] = set()
        for call in filter(None, calls):
            are_finite = forward(list(call.values()))[-1]
            spoiled |= {index for index, is_finite in zip(call, are_finite, strict=True) if not is_finite}
        return [index not in spoiled for index in range(len(parts))]

    def _part(self, plan: Plan, index: int) -> _Part:
        row, given = plan.rows[index], plan.embeds[index]
        embeds = self._no_embeds if given is None else _as_floats(given).numpy()
        return _Part(self._caches[row], self._lengths[row], *plan.part(index), plan.roots[index], embeds)

    def keep(self, paths: list[list[int]]) -> None:
        for (row, root), path in zip(self._ran, paths, strict=True):
            if path and path[-1] >= len(path):
                self._caches[row].keep(self._lengths[row] + root, path, torch.get_num_threads())
            self._lengths[row] += root + len(path) if path else 0
