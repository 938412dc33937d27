"""Puts the spans and positions of a plan into the padded tensors that the backbone's own modules take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..drafting.plan import RowPlan


def put_spans(parts: Sequence[RowPlan], embeds: Tensor) -> None:
    """Writes the spans into the (rows, slots, width) embeddings."""
    for row, part in enumerate(parts):
        for span in part.spans:
            embeds[row, span.start : span.end] = span.embeds


def span_ends(parts: Sequence[RowPlan], positions: Tensor) -> Tensor | None:
    """Returns what `Slots.table` takes for slots at these (rows, slots) positions, if any span sees itself."""
    spans = [(row, span) for row, part in enumerate(parts) for span in part.spans if span.sees_itself]
    if not spans:
        return None
    ends = torch.zeros_like(positions)
    for row, span in spans:
        ends[row, span.start : span.end] = span.end
    return ends


def rotary_positions(parts: Sequence[RowPlan], indices: Tensor, axes: int) -> Tensor:
    """Returns the `position_ids` of slots with these (rows, slots) indices: (axes, rows, slots), if they differ."""
    if not any(part.shift or part.positions is not None for part in parts):
        return indices
    shifts = torch.tensor([part.shift for part in parts], device=indices.device)
    positions = (indices + shifts[:, None]).repeat(axes, 1, 1)
    for row, part in enumerate(parts):
        if part.positions is not None:
            positions[:, row, : part.positions.shape[1]] = part.positions
    return positions
