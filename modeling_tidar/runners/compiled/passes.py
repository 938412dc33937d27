"""Splits a step into passes through the decoder, and rounds each to one of the few shapes that CUDA graphs have."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...drafting.plan import RowPlan, spans_between, uncut

# A longer prompt takes several passes. This many slots are enough to keep a GPU's matrix units busy.
_CHUNK = 512
# Rows share a pass up to so many slots and keys in all, padding included. That bounds the pass's memory.
_MOST_SLOTS, _MOST_KEYS = 2048, 2**17
# Attention over fewer keys than this saves too little to be worth more graphs.
_LEAST_KEYS = 512


class Segment(NamedTuple):
    """One row's part of a pass. Its slots are its tokens, then the masks of its blocks.

    Attributes:
        part: Its tokens and blocks.
        past: The pages of the row's earlier tokens.
        pages: The page for each of its slots.
    """

    part: RowPlan
    past: np.ndarray
    pages: np.ndarray

    def chunks(self) -> list["Segment"]:
        """Cuts it into segments that run one after the other. The last has the root, and the tree below it."""
        wanted = (min(cut, self.part.root) for cut in range(len(self.pages) - _CHUNK, 0, -_CHUNK))
        cuts = sorted({0, *(uncut(self.part.spans, cut)[0] for cut in wanted)})
        return [self._between(*ends) for ends in zip(cuts, [*cuts[1:], None], strict=True)] if cuts[1:] else [self]

    def _between(self, start: int, end: int | None) -> "Segment":
        row, tokens, parents, anchors, root, spans, *_ = self.part
        parents, anchors = ([index - start for index in line] for line in (parents[start:end], [] if end else anchors))
        spans = spans_between(spans, start, end or len(tokens))
        part = RowPlan(row, tokens[start:end], parents, anchors, root - start, spans)
        return Segment(part, np.concatenate([self.past, self.pages[:start]]), self.pages[start:end])


class Shape(NamedTuple):
    """The size of a pass: its rows, the slots of each, and the keys that each attends to, which include its slots."""

    rows: int
    slots: int
    keys: int


def _at_least(count: int, size: int, factor: int) -> int:
    while size < count:
        size *= factor
    return size


def rounded(rows: int, slots: int) -> tuple[int, int]:
    """Rounds rows up to 1, 4, 16, 32, 64 and so on, and the slots of each to 1, 4, 16, 64, 256, 512 and so on."""
    rows = _at_least(rows, 1, 4) if rows <= 16 else _at_least(rows, 16, 2)
    return rows, _at_least(slots, 1, 4) if slots <= 256 else _at_least(slots, 256, 2)


def shape_of(segments: Sequence[Segment], rounds: bool) -> Shape:
    """Returns the least shape that holds the segments. With `rounds` it is one of a few."""
    rows, slots = len(segments), max(len(segment.pages) for segment in segments)
    rows, slots = rounded(rows, slots) if rounds else (rows, slots)
    slots = max(slots, 3 - rows)  # The compiled code takes any number of slots in all but one.
    keys = slots + max(len(segment.past) for segment in segments)
    return Shape(rows, slots, _at_least(keys, _LEAST_KEYS, 2) if rounds else keys)


def share_passes(segments: Sequence[Segment], rounds: bool) -> Iterator[list[Segment]]:
    """Groups segments of different rows. Decoding rows stay apart from prompts, and prompts from far longer ones."""

    def kind(segment: Segment) -> int:
        return len(segment.pages).bit_length() if segment.part.root else 0

    group: list[Segment] = []
    for segment in sorted(segments, key=lambda segment: (kind(segment), len(segment.past))):
        rows, slots, keys = shape_of([*group, segment], rounds)
        if group and (kind(segment) != kind(group[0]) or rows * slots > _MOST_SLOTS or rows * keys > _MOST_KEYS):
            yield group
            group = []
        group.append(segment)
    yield group
