"""The inputs of one shape of step: written on the host, and sent to the device in one copy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...drafting.plan import Limits, Plan, SamplingParams
from ...layout import walk_tree

_PER_SLOT, _WHOLE, _FRACTIONS = 7, 5, 3
_MOVES = 16  # For each row. A prompt may leave more, which are then moved before the step.


class Inputs(NamedTuple):
    """A plan on the device. A row's slots are its tokens, then its masks, then spare ones.

    Attributes:
        ids: (rows, slots) A token's id, or -1 less a mask's index in its block.
        positions: (rows, slots)
        viewpoint: (rows, slots) As in `Slots`, like `reach` and `block`.
        parent: (rows, slots) That of a guess. -1 for the root and the prompt, and -2 for masks and spare slots.
        first_mask: (rows, slots) The slot of the first mask that hangs on a token, or -1.
        length: (rows, 1) The entries in the cache.
        root: (rows, 1) Its slot.
        ring: (rows, 1) Which ring holds the row's random numbers, or -1 if it is greedy.
        line: (rows, 1) The ring's line for the token after the root.
        top_k: (rows, 1) As in `SamplingParams`, like `temperature` and `min_p`.
        dropped: (rows, 1) 1 less `top_p`.
        moves: (3, count) The arguments of `move_entries`.
    """

    ids: Tensor
    positions: Tensor
    viewpoint: Tensor
    reach: Tensor
    block: Tensor
    parent: Tensor
    first_mask: Tensor
    length: Tensor
    root: Tensor
    ring: Tensor
    line: Tensor
    top_k: Tensor
    temperature: Tensor
    dropped: Tensor
    min_p: Tensor
    moves: Tensor


class Frame:
    """The buffers of the steps with so many `rows` and `slots`. `states` gets the hidden states of the last one."""

    def __init__(self, rows: int, slots: int, states_like: Tensor) -> None:
        self.rows, self.slots, self.most_moves = rows, slots, max(rows, 4) * _MOVES
        self._sizes = [_PER_SLOT * rows * slots, _WHOLE * rows, _FRACTIONS * rows, 3 * self.most_moves]
        with torch.inference_mode(False):
            self._host = torch.zeros(sum(self._sizes), dtype=torch.int32, device="cpu", pin_memory=states_like.is_cuda)
            self._device = torch.zeros_like(self._host, device=states_like.device)
            self.states = states_like.new_zeros(rows, slots, states_like.shape[-1])
        per_slot, whole, fractions, moves = np.split(self._host.numpy(), np.cumsum(self._sizes[:-1]))
        self._per_slot, self._whole = per_slot.reshape(-1, rows, slots), whole.reshape(-1, rows)
        self._fractions, self._moves = fractions.view(np.float32).reshape(-1, rows), moves.reshape(3, -1)
        index = np.arange(slots)
        self._spare = np.stack(np.broadcast_arrays(0, 0, index, index + 1, -1, -2, -1))[:, None]

    def clear(self) -> None:
        """Makes every slot a spare one, which sees only itself."""
        self._per_slot[:], self._whole[:], self._fractions[:], self._moves[:] = self._spare, 0, 0, 0
        self._whole[2], self._fractions[0] = -1, 1

    def set_row(self, place: int, plan: Plan, index: int, length: int, limits: Limits) -> None:
        (tokens, parents, anchors), root, size = plan.part(index), plan.roots[index], limits.block_size
        ids, positions, viewpoint, reach, block, parent, first_mask = self._per_slot[:, place]
        count, end = len(tokens), len(tokens) + len(anchors) * size
        # A spare slot repeats the row's first token, so that it cannot overflow where no real token does.
        ids[:count], ids[end:], positions[end:] = tokens, tokens[0], length
        positions[:count], reach[:count] = walk_tree(parents, length)
        parent[:count], parent[: root + 1] = parents, -1
        if anchors:
            number, within = np.divmod(np.arange(end - count), size)
            ids[count:end], reach[count:end], block[count:end] = -1 - within, 0, number
            viewpoint[count:end] = own = np.array(anchors)[number]
            positions[count:end] = np.minimum(positions[own] + 1 + within, limits.positions.drafting_limit - 1)
            first_mask[anchors] = np.arange(count, end, size)
        self._whole[:2, place] = length, root

    def set_sampling(self, place: int, params: SamplingParams, ring: int, line: int) -> None:
        self._whole[2:, place] = ring, line, min(params.top_k, 2**31 - 1)
        self._fractions[:, place] = params.temperature, 1 - params.top_p, params.min_p

    def send(self, moves: list[tuple[int, int, int]]) -> None:
        """Does not wait. The host's buffer is free again once the step's results have come."""
        if moves:
            self._moves.T[: len(moves)] = moves
        self._device.copy_(self._host, non_blocking=True)

    def inputs(self) -> Inputs:
        per_slot, whole, _, moves = self._device.long().split(self._sizes)
        fractions = self._device.split(self._sizes)[2].view(torch.float32)
        by_row = (*whole.view(-1, self.rows, 1), *fractions.view(-1, self.rows, 1))
        return Inputs._make((*per_slot.view(-1, self.rows, self.slots), *by_row, moves.view(3, -1)))
