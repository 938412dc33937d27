"""The compiled runner. Each step is one or more passes through the compiled decoder, over a paged KV cache."""

import dataclasses
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...drafting.head import TensorHead
from ...drafting.plan import Likely, Limits, Plan, RowOutput, RowPlan, likely_tokens
from ...model.parts import ModelParts
from ..interface import Growth, Parked, Runner
from .cache import PagedCache
from .decoder import Decode
from .forward import forward, pack
from .graphs import Graphs
from .passes import Segment, rounded, shape_of, share_passes
from .picks import pick

# With graphs, the most slots that the planner gives a row. Larger trees add few tokens, and each shape is a capture.
_MOST_TREE_SLOTS = 256


@dataclasses.dataclass
class Workspace:
    """What takes long to build, and so serves one runner after another. `graphs` is None on a device without them."""

    decode: Decode
    cache: PagedCache
    graphs: Graphs | None


class _ParkedRow(Parked):
    """A row of the runner's cache, which closes when this is freed. Until then the runner keeps that cache."""

    def __init__(self, runner: "CompiledRunner", row: int) -> None:
        self.runner = runner
        self.row = row
        self.length = runner.length(row)
        weakref.finalize(self, runner.cache.close, row).atexit = False

    def bytes(self) -> int:
        return self.runner.cache.bytes(self.row)


class CompiledRunner(Runner):
    """With CUDA graphs it rounds each pass up to one of a few shapes, and picks tokens on the device."""

    name = "compiled"

    def __init__(self, model: ModelParts, head: TensorHead, workspace: Workspace) -> None:
        self.model, self.device, self._output_head = model, model.backbone.device, head.output_head
        self._decode, self.cache, self._graphs = workspace.decode, workspace.cache, workspace.graphs
        self.limits = dataclasses.replace(Limits.of(model, pads=True), axes=1)
        self.head = head
        if self._graphs:
            self.limits = dataclasses.replace(self.limits, slots=_MOST_TREE_SLOTS, shape=rounded, picks_on=self.device)
        self._ran: list[Segment] = []

    def open(self, kv: list[Tensor] | None = None) -> int:
        return self.cache.open(self.cache.write(kv) if kv else np.empty(0, np.int64))

    def close(self, row: int) -> None:
        self.cache.close(row)

    def length(self, row: int) -> int:
        return len(self.cache.pages[row])

    def has_room(self, rows: Sequence[Growth]) -> bool:
        return self.cache.has_room(self.cache.used + sum([row.length - row.held for row in rows]))

    def read_kv(self, row: int) -> list[Tensor]:
        return self.cache.read(row)

    def append(self, row: int, kv: list[Tensor]) -> None:
        self.cache.extend(row, self.cache.write(kv))

    def truncate(self, row: int, length: int) -> None:
        self.cache.truncate(row, length)

    def park(self, row: int) -> Parked:
        return _ParkedRow(self, self.cache.open(self.cache.pages[row]))

    def can_copy(self, parked: Parked) -> bool:
        return isinstance(parked, _ParkedRow) and parked.runner is self

    def copy(self, parked: Parked, length: int) -> int:
        assert isinstance(parked, _ParkedRow)
        return self.cache.open(self.cache.pages[parked.row][:length])

    def keep(self, paths: list[list[int]]) -> None:
        for (part, _, pages), path in zip(self._ran, paths, strict=True):
            self.cache.extend(part.row, pages[part.kept(path)])

    def run(self, plan: Plan) -> list[RowOutput]:
        ends = list(itertools.accumulate(part.slots(self.limits.block_size) for part in plan.rows))
        pages = np.split(self.cache.free_pages(ends[-1]), ends[:-1])
        self._ran = [Segment(part, self.cache.pages[part.row], pages[at]) for at, part in enumerate(plan.rows)]
        # LongRoPE takes its frequencies from the last position in a pass, so a prompt that reaches far stays whole.
        rescales = self.limits.positions.rescales_at
        chunks = [[row] if rescales(len(row.past) + row.part.root + 1) else row.chunks() for row in self._ran]
        states, taps, width = (
            dict[int, Tensor](),
            defaultdict[int, list[Tensor]](list),
            self._output_head.layer.in_features,
        )
        with torch.autocast(self.device.type, enabled=False):  # The compiled code has one dtype.
            for left in range(max(map(len, chunks)), 0, -1):
                for segments in share_passes([row[-left] for row in chunks if len(row) >= left], bool(self._graphs)):
                    for (part, _, slots), hidden in zip(segments, self._pass(segments), strict=False):
                        states[part.row] = hidden[part.root : len(slots), :width]
                        taps[part.row] += [hidden[: len(part.tokens), width:]] if self.model.taps else []
            return self._outputs(plan.rows, [states[part.row] for part in plan.rows], taps)

    def _pass(self, segments: list[Segment]) -> Tensor:
        """Returns the (rows, slots, width) hidden states of segments, without waiting for the device."""
        shape, parts = shape_of(segments, bool(self._graphs)), [segment.part for segment in segments]
        packed = torch.from_numpy(pack(segments, shape, self.limits))
        function = functools.partial(forward, self.model, self._decode, self.cache.buffers, parts, shape.slots)
        if self._graphs is None or any(part.spans for part in parts):
            return function(packed.to(self.device, non_blocking=True))
        key = shape, any(part.anchors for part in parts)
        return self._graphs.run(key, self.cache.generation, function, packed).clone()

    def _outputs(
        self, parts: Sequence[RowPlan], row_states: list[Tensor], taps: dict[int, list[Tensor]]
    ) -> list[RowOutput]:
        """Takes each row's hidden states from its root on. All work is queued before the first wait for the device."""
        size, wanted = self.limits.block_size, torch.cat(row_states)
        counts = [count for part in parts for count in (len(part.tokens) - part.root, len(part.anchors) * size)]
        states, logits = wanted.split(counts), self._output_head(wanted[None])[0].split(counts)
        are_finite = wanted.sum(1, dtype=torch.float32).isfinite()  # A sum is finite only if each of its terms is.
        picks = pick(parts, logits[::2]) if self.limits.picks_on else {}
        finite, likely = iter(are_finite.tolist()), _likely(parts, logits[::2])
        return [
            RowOutput(
                logits=logits[2 * index],
                states=states[2 * index],
                mask_states=states[2 * index + 1].unflatten(0, (len(part.anchors), size)),
                is_finite=all(list(itertools.islice(finite, len(row_states[index])))),
                mask_logits=logits[2 * index + 1].unflatten(0, (len(part.anchors), size)),
                likely=likely.get(part.row, ()),
                picks=picks.get(part.row),
                taps=torch.cat(taps[part.row]) if self.model.taps else None,
            )
            for index, part in enumerate(parts)
        ]


def _likely(parts: Sequence[RowPlan], logits: Sequence[Tensor]) -> dict[int, list[Likely]]:
    """Returns `RowOutput.likely` by row. Rows that ask for as many tokens share one ranking."""
    found: dict[int, list[Likely]] = {}
    for count in {part.likely for part in parts} - {0}:
        rows = {part.row: lines for part, lines in zip(parts, logits, strict=True) if part.likely == count}
        ranked = iter(likely_tokens(torch.cat(list(rows.values())), count))
        found |= {row: list(itertools.islice(ranked, len(lines))) for row, lines in rows.items()}
    return found
