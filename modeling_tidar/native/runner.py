"""The native runner."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..drafting.block import Block, Noise
from ..drafting.plan import Limits, Plan, RowOutput
from ..engine.runner import Runner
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


class _NativeBlock(Block):
    def __init__(self, core: Any, workspace: Any, states: np.ndarray, index: int, block_size: int) -> None:
        self._core, self._workspace = core, workspace
        self._states = states[index * block_size : (index + 1) * block_size]
        self._block = cpp.Block(core, self._states)

    def logits(self) -> Tensor:
        return torch.from_numpy(self._workspace.logits(self._core, self._states, torch.get_num_threads()))

    def offer(
        self, known: list[int], parents: list[int], tokens: list[int], width: int, noise: Noise | None
    ) -> list[dict[int, float]]:
        uniforms, weight = noise or (None, 0)
        threads = torch.get_num_threads()
        return list(
            map(dict, self._block.offer(self._workspace, known, parents, tokens, width, uniforms, weight, threads))
        )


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

    def run(self, plan: Plan) -> list[RowOutput]:
        core, block_size = self.model.core, self.limits.block_size
        self._ran = list(zip(plan.rows, plan.roots, strict=True))
        length = max(self._lengths[row] + root for row, root in self._ran) + 1
        tables = self.model.rotary.up_to(length, length + len(plan.tokens) - sum(plan.roots) + block_size)
        forward = functools.partial(self._workspace.run, core, tables, torch.get_num_threads())
        parts, were_finite = zip(
            *(self._last_part(plan, index, forward) for index in range(len(plan.rows))), strict=True
        )
        logits, states, are_finite = forward(parts)

        outputs, first = [], 0
        for index, (_, _, tokens, _, _, root, _) in enumerate(parts):
            own_logits, first = logits[first : first + len(tokens) - root], first + len(tokens) - root
            own_states = states[plan.anchor_starts[index] * block_size :]
            block = functools.partial(_NativeBlock, core, self._workspace, own_states, block_size=block_size)
            outputs.append(RowOutput(torch.from_numpy(own_logits), block, were_finite[index] and are_finite[index]))
        return outputs

    def _last_part(self, plan: Plan, index: int, forward: Any) -> tuple[tuple[Any, ...], bool]:
        """Reads what of a row's prompt is too much for the step's last call. Returns its part in that call.

        Also returns whether all that was read stayed finite.
        """
        cache, start, root = self._caches[plan.rows[index]], self._lengths[plan.rows[index]], plan.roots[index]
        tokens, parents, anchors = plan.part(index)
        embeds = self._no_embeds if (given := plan.embeds[index]) is None else _as_floats(given)
        early = root - root % _CHUNK if len(plan.rows) == 1 or len(plan.tokens) <= _CHUNK else root
        is_finite = True
        if early:
            cache.reserve(start + len(tokens) + len(anchors) * self.limits.block_size)
            for first in range(0, early, _CHUNK):
                chunk = slice(first, min(first + _CHUNK, early))
                chain = range(-1, chunk.stop - first - 1)
                is_finite &= forward([(cache, start + first, tokens[chunk], chain, [], len(chain), embeds[chunk])])[2][
                    0
                ]
            tokens, embeds = tokens[early:], embeds[early:]
            parents, anchors = ([own - early for own in indices] for indices in (parents[early:], anchors))
        return (cache, start + early, tokens, parents, anchors, root - early, embeds), is_finite

    def keep(self, paths: list[list[int]]) -> None:
        for (row, root), path in zip(self._ran, paths, strict=True):
            if path and path[-1] >= len(path):
                self._caches[row].keep(self._lengths[row] + root, path, torch.get_num_threads())
            self._lengths[row] += root + len(path) if path else 0
