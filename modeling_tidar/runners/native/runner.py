"""The native runner: a whole step in one call into C++."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...drafting.head import Head, Lines
from ...drafting.hints import Noise
from ...drafting.plan import Embedded, Limits, Plan, RowOutput, RowPlan, spans_between, uncut
from ..interface import UNSETTLED, Growth, Parked, Runner
from ..memory import Budget
from . import library
from .library import cpp
from .parked import ParkedPages
from .rotary import RotaryTables
from .snapshots import Snapshot, Snapshots, up_to

# One call into C++ prefills at most this many tokens, and the rest of a span that sees itself. That bounds the working
# memory, and lets Ctrl-C through.
_CHUNK = 240
# The budget counts a row's recurrent state this many times, for the copies that steps and marks make of it.
_STATES_IN_A_ROW = 4


@dataclass(frozen=True)
class NativeModel:
    """What all native runners of a model share, and none changes.

    Attributes:
        core: The C++ model.
        limits: Those of its runners.
        rotary: Its rotary positions, if it has any.
        layer_ends: The index at which the sublayers of each of its layers end.
        width: That of its embeddings.
        dtype: That of the backbone, and so of the keys and values that a runner hands back.
        projections: The names of the linear layers in each projection, in the order of `Model::with_loras`.
        adapters: What PEFT adds to the backbone: a layer's name, an adapter's name and its scale, for each LoRA that
            acts. An adapter's own copy of a whole module, from `modules_to_save`, has None for a scale.
        copied: The ids of the weights that it reads only copies of. An edit of one either replaces it or is not seen.
    """

    core: Any
    limits: Limits
    rotary: RotaryTables | None
    layer_ends: list[int]
    width: int
    dtype: torch.dtype
    projections: list[list[str]]
    adapters: tuple[tuple[str, str, float | None], ...] = ()
    copied: frozenset[int] = frozenset()

    def tables(self, length: int, slots_end: int) -> list[np.ndarray]:
        """See `RotaryTables.up_to`."""
        return self.rotary.up_to(length, slots_end) if self.rotary else []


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
    spans: list[Embedded]
    settled: int
    angles: list[np.ndarray]
    shift: int

    def chain(self, first: int, end: int) -> "_Part":
        """Returns a stretch of the prompt, none of which gets logits."""
        parents, settled = list(range(-1, end - first - 1)), min(self.settled, self.start + end)
        return self._between(first, end, parents, [], end - first, settled)

    def without(self, count: int) -> "_Part":
        """Returns what is left after the first `count` tokens of the prompt."""
        parents, anchors = ([index - count for index in indices] for indices in (self.parents[count:], self.anchors))
        return self._between(count, len(self.tokens), parents, anchors, self.root - count, self.settled)

    def _between(
        self, first: int, end: int, parents: list[int], anchors: list[int], root: int, settled: int
    ) -> "_Part":
        tokens, spans = self.tokens[first:end], spans_between(self.spans, first, end)
        angles = [np.ascontiguousarray(table[:, first:end]) for table in self.angles]
        return _Part(self.cache, self.start + first, tokens, parents, anchors, root, spans, settled, angles, self.shift)


class _NativeLines(Lines):
    """Reads guesses from masks' hidden `states` in C++, which finds their likeliest tokens without their logits."""

    def __init__(self, core: Any, workspace: Any, states: Tensor) -> None:
        self._block, self._workspace = cpp.Block(core, states.numpy()), workspace

    def start_from(self, state: Tensor) -> None:
        self._block.start_from(state.numpy())

    def offer(
        self, known: list[int], parents: list[int], tokens: list[int], width: int, noise: Noise | None
    ) -> list[dict[int, float]]:
        arguments = known, parents, tokens, width, *(noise or (None, 0))
        return list(map(dict, self._block.offer(self._workspace, *arguments, library.threads())))


class _NativeHead(Head):
    def __init__(self, core: Any, workspace: Any) -> None:
        self._core = core
        self._workspace = workspace

    def over_block(self, states: Tensor, logits: Tensor | None) -> Lines:
        return _NativeLines(self._core, self._workspace, states)


class NativeRunner(Runner):
    """Runs a plan as it is, without padding. A slot's logits do not depend on what else is in the step, to the bit.

    Attributes:
        snapshots: What lets the rows of a model with recurrent or convolutional layers go back.
    """

    name = "native"

    def __init__(self, model: NativeModel, taps: tuple[int, ...] = ()) -> None:
        self.model, self.limits = model, model.limits
        self._taps = [[0, *model.layer_ends][tap] for tap in taps]  # In sublayers.
        self.has_states = model.core.has_mixers
        self.open_row_slack = cpp.page_entries
        self._workspace = cpp.Workspace()
        self.head = _NativeHead(model.core, self._workspace)
        self._caches: dict[int, Any] = {}
        self._lengths: dict[int, int] = {}
        self._shared: dict[int, int] = {}  # For each row from `share`, the length that it started with.
        self.snapshots = Snapshots(model.core)
        self._numbers = itertools.count()
        self._ran = Plan()
        self._budget = Budget(torch.device("cpu"))
        empty = self.new_cache()
        self._page_bytes, self._state_bytes = empty.page_bytes, empty.state.usual_bytes(UNSETTLED)

    def new_cache(self) -> Any:
        """Returns the C++ code's cache for a row without tokens."""
        return cpp.Cache(self.model.core)

    def open(self, kv: list[Tensor] | None = None) -> int:
        row = next(self._numbers)
        self._caches[row], self._lengths[row] = self.new_cache(), 0
        if kv:
            self.append(row, kv)
        return row

    def append(self, row: int, kv: list[Tensor]) -> None:
        if len(kv) != 2 * (layers := self.model.core.kv_layers):
            raise ValueError(f"The cache has {len(kv) // 2} layers, and the model has {layers}.")
        for layer in range(layers):
            self._caches[row].write(layer, _as_floats(torch.stack(kv[2 * layer : 2 * layer + 2])), self._lengths[row])
        self._lengths[row] += kv[0].shape[-2]

    def close(self, row: int) -> None:
        del self._caches[row], self._lengths[row]
        self._shared.pop(row, None)
        self.snapshots.close(row)

    def length(self, row: int) -> int:
        return self._lengths[row]

    def read_kv(self, row: int) -> list[Tensor]:
        cache, length, threads = self._caches[row], self._lengths[row], library.threads()
        layers = (cache.read(layer, length, threads) for layer in range(self.model.core.kv_layers if length else 0))
        return [part for layer in layers for part in torch.from_numpy(layer).to(self.model.dtype)]

    def has_room(self, rows: Sequence[Growth]) -> bool:
        size, held = cpp.page_entries, cpp.Cache.live_bytes()
        pages = sum([-(-row.length // size) - row.held // size for row in rows])  # A last page may have to be copied.
        return self._budget.allows(held + self._bytes_of(pages, len(rows)), held)

    def could_hold(self, length: int) -> bool:
        return self._budget.allows(self._bytes_of(-(-length // cpp.page_entries), 1), cpp.Cache.live_bytes())

    def _bytes_of(self, pages: int, rows: int) -> int:
        return pages * self._page_bytes + rows * _STATES_IN_A_ROW * self._state_bytes

    def mark(self, row: int, is_fork: bool) -> None:
        self.snapshots.mark(row, self._caches[row], self._lengths[row], is_fork)

    def park(self, row: int) -> ParkedPages:
        cache, length = self._caches[row], self._lengths[row]
        last = Snapshot(cpp.MixerState(cache.state), length) if self.has_states else None
        return ParkedPages(length, cache.prefix(length), last, self.snapshots.kept.get(row, ()))

    def can_copy(self, parked: Parked) -> bool:
        return isinstance(parked, ParkedPages) and parked.cache.fits(self.model.core)

    def copy(self, parked: Parked, length: int) -> int:
        assert isinstance(parked, ParkedPages)
        if parked.reusable(length) != length:
            raise ValueError(f"A recurrent state cannot go back to {length} tokens.")
        row, cache = next(self._numbers), parked.cache.prefix(length)
        if parked.snapshots and length:
            cache.state = max(up_to(parked.snapshots, length), key=lambda snapshot: snapshot.end).state
            self.snapshots.inherit(row, up_to(parked.marked, length))
        self._caches[row], self._lengths[row] = cache, length
        return row

    def truncate(self, row: int, length: int) -> None:
        self._lengths[row] = length

    def share(self, other: Runner, row: int) -> int:
        """The new row writes only past the end of the other, where that one's next step writes again."""
        if not isinstance(other, NativeRunner):
            return super().share(other, row)
        twin = next(self._numbers)
        self._caches[twin], self._lengths[twin] = other._caches[row], other._lengths[row]
        self._shared[twin] = self._lengths[twin]
        return twin

    def run(self, plan: Plan) -> list[RowOutput]:
        core, size, threads = self.model.core, self.limits.block_size, library.threads()
        self.snapshots.undo()
        self._ran, parts = plan, list(map(self._part, plan.rows))
        longest = max([part.start + part.root for part in parts]) + 1
        largest_tree = max([len(part.tokens) - part.root for part in parts])
        shift = max(0, *[part.shift for part in parts])
        tables = self.model.tables(longest, longest + shift + largest_tree + size)
        spoiled, taps = set[int](), [list[Tensor]() for _ in parts]

        def forward(call: dict[int, _Part]) -> Any:
            *results, are_finite, tapped = self._workspace.run(core, tables, threads, [*call.values()], self._taps)
            spoiled.update([index for index, is_finite in zip(call, are_finite, strict=True) if not is_finite])
            if self._taps:
                counts = [len(part.tokens) for part in call.values()]
                for index, lines in zip(call, torch.from_numpy(tapped).split(counts), strict=True):
                    taps[index].append(lines)
            return results

        if sum([part.root for part in parts]) > _CHUNK:
            self._run_prompts(parts, forward)
        logits, argmax, states, mask_states = forward(dict(enumerate(parts)))

        outputs, tokens, masks = [], slice(0), slice(0)
        for index, part in enumerate(plan.rows):
            tokens = slice(tokens.stop, tokens.stop + len(part.tokens) - part.root)
            masks = slice(masks.stop, masks.stop + len(part.anchors) * size)
            mask_logits = None
            if part.needs_mask_logits and part.anchors:
                mask_logits = torch.from_numpy(self._workspace.logits(core, mask_states[masks], threads))
            output = RowOutput(
                logits=torch.from_numpy(logits[tokens]),
                states=torch.from_numpy(states[tokens]),
                mask_states=torch.from_numpy(mask_states[masks].reshape(-1, size, self.model.width)),
                is_finite=index not in spoiled,
                mask_logits=None if mask_logits is None else mask_logits.unflatten(0, (-1, size)),
                likely=cpp.likely_tokens(core, logits[tokens], part.likely, threads) if part.likely else (),
                argmax=argmax[tokens],
                taps=torch.cat(taps[index]) if self._taps else None,
            )
            outputs.append(output)
        return outputs

    def _run_prompts(self, parts: list[_Part], forward: Callable[[dict[int, _Part]], Any]) -> None:
        """Runs prompt tokens in calls of their own until the rest fits one call, and takes them out of `parts`."""
        done = [0] * len(parts)
        ends = [uncut(part.spans, part.root)[0] for part in parts]
        while sum(ends) - sum(done) > _CHUNK:
            call, room = {}, _CHUNK
            for index, part in enumerate(parts):
                if room > 0 and done[index] < ends[index]:
                    end = uncut(part.spans, min(done[index] + room, ends[index]))[1]
                    call[index] = part.chain(done[index], end)
                    room -= end - done[index]
                    done[index] = end
            forward(call)
        parts[:] = [part.without(count) for part, count in zip(parts, done, strict=True)]

    def _part(self, part: RowPlan) -> _Part:
        spans = [Embedded(first, _as_floats(embeds), sees_itself) for first, embeds, sees_itself in part.spans]
        angles = []
        if part.positions is not None and self.model.rotary is not None:
            angles = self.model.rotary.of_tokens(part.positions)
        cache, start = self._caches[part.row], self._lengths[part.row]
        settled = self._shared.get(part.row, max(start, start + part.root - UNSETTLED))
        if settled > start:
            self.snapshots.before_prompt(part.row, cache, start)
        tree = part.tokens, part.parents, part.anchors, part.root
        return _Part(cache, start, *tree, spans, settled, angles, part.shift)

    def keep(self, paths: list[list[int]]) -> None:
        for part, path in zip(self._ran.rows, paths, strict=True):
            if path and path[-1] >= len(path):
                self._caches[part.row].keep(self._lengths[part.row] + part.root, path, library.threads())
            self._lengths[part.row] += part.root + len(path) if path else 0
            if path and part.root:
                self.snapshots.after_prompt(part.row)
        self.snapshots.undo()
        self._ran = Plan()
