"""Runs a stock recurrent or convolutional layer, a mixer, on chains of tokens and on blocks."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .chains import Chains, Point, Rectangle, State

_PIECE = 128  # The most tokens whose states are all held at once.


def mixers_of(decoder: nn.Module) -> list[str]:
    """Returns their names. Each of them starts with a convolution along the text."""
    return [name for name, module in decoder.named_modules() if nn.Conv1d in map(type, module.children())]


class _Memory:
    """Stands in for the cache in one call of a mixer. It changes no tensor in place, so gradients can pass.

    Attributes:
        before: The states that the call starts from, with a dimension for its rows.
        after: For a convolution, all of its inputs. Otherwise the recurrent states after the last tokens.
    """

    def __init__(self, before: State, recorded: int = 0) -> None:
        self.before = before
        self._recorded = recorded
        self.after: dict[tuple[str, int], Any] = {}

    def is_recording_past(self, layer_idx: int) -> bool:
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self._recorded

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("conv", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        past = self.get_conv_state(layer_idx, state_idx)
        whole = pad(inputs, (conv_kernel_size, 0)) if past is None else torch.cat([past, inputs], -1)
        self.after["conv", state_idx] = whole
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        state = self.before.get(("recurrent", state_idx))
        return None if state is None else state.clone()  # Mamba 2 writes to it.

    def update_recurrent_state(self, states: Tensor | list[Tensor], layer_idx: int, state_idx: int = 0) -> None:
        self.after["recurrent", state_idx] = [states] if isinstance(states, Tensor) else states

    def state(self, row: int | slice, offset: int, length: int, kinds: Iterable[str] = ("conv", "recurrent")) -> State:
        """Returns the state of a row after `offset` of the call's `length` tokens."""
        tokens_after = length - offset
        state = {}
        for (kind, index), held in self.after.items():
            if kind == "conv" and kind in kinds:
                state[kind, index] = held[row, :, offset : held.shape[-1] - tokens_after]
            elif kind in kinds:
                state[kind, index] = held[-1 - tokens_after][row]
        return state


def _stacked(states: list[State]) -> State:
    """Stacks the states of several texts into one batch. A text that has no state yet gets zeros."""
    like = {key: tensor for state in states for key, tensor in state.items()}
    return {
        key: torch.stack([state[key] if key in state else tensor * 0 for state in states])
        for key, tensor in like.items()
    }


def _recording(
    mixer: nn.Module, hidden: Tensor, state: State, points: list[tuple[int, int]]
) -> tuple[Tensor, list[State]]:
    """Returns the mixer's output, and its state at each (row, offset) of `points`. Offsets start at 1."""
    first = min(offset for _, offset in points)
    total = hidden.shape[1]
    outputs = []
    found: dict[tuple[int, int], State] = {}
    for start, stop in itertools.pairwise([0, *range(first + _PIECE, total, _PIECE), total]):
        inside = [point for point in points if start < point[1] <= stop]
        recorded = stop - min((offset for _, offset in inside), default=stop)
        # Recorded tokens are read one by one, as stock `generate` reads all but the prompt's.
        if state and recorded == stop - start - 1:
            recorded += 1
        memory = _Memory(state, recorded)
        outputs.append(mixer(hidden[:, start:stop], cache=memory))
        found |= {(row, offset): memory.state(row, offset - start, stop - start) for row, offset in inside}
        state = memory.state(slice(None), stop - start, stop - start)
    return torch.cat(outputs, 1), [found[point] for point in points]


def _training(mixer: nn.Module, hidden: Tensor, points: list[tuple[int, int]]) -> tuple[Tensor, list[State]]:
    """Returns the mixer's output from an empty state, and its states at `points`. Recurrent ones get no gradient."""
    memory = _Memory({})
    output = mixer(hidden, cache=memory)
    states = [memory.state(*point, hidden.shape[1], ["conv"]) for point in points]
    if points and any(kind == "recurrent" for kind, _ in memory.after):
        with torch.no_grad():
            recorded = _recording(mixer, hidden[:, : max(offset for _, offset in points)], {}, points)[1]
        states = [recurrent | convolved for recurrent, convolved in zip(recorded, states, strict=True)]
    return output, states


def mix(name: str, mixer: nn.Module, for_masks: Callable[..., Tensor], chains: Chains, hidden: Tensor) -> Tensor:
    """Returns what `mixer` gives the tokens of (rows, slots, width) `hidden`, and `for_masks` the blocks."""
    flat = hidden.flatten(0, 1)
    parts: list[tuple[Tensor, Rectangle]] = []
    states: dict[Point, State] = {}
    wanted = {*chains.kept, *(point for _, point in chains.blocks if point.offset)}
    for members, rectangle in chains.groups:
        rows = {chain: row for row, chain in enumerate(members)}
        here = [point for point in wanted if point.chain in rows]
        points = [(rows[point.chain], point.offset) for point in here]
        if chains.past is None:
            output, found = _training(mixer, flat[rectangle.slots], points)
        else:
            past = _stacked([chains.past[chain].get(name, {}) for chain in members])
            output, found = _recording(mixer, flat[rectangle.slots], past, points)
        states.update(zip(here, found, strict=True))
        parts.append((output, rectangle))
    if chains.masks is not None:
        memory = _Memory(_stacked([states.get(point, {}) for _, point in chains.blocks]))
        parts.append((for_masks(flat[chains.masks.slots], cache=memory), chains.masks))
    chains.states[name] = {point: states[point] for point in chains.kept}
    first_output, _ = parts[0]
    result = first_output.new_zeros(len(flat), first_output.shape[-1])
    for output, rectangle in parts:
        result[rectangle.real_slots] = output.flatten(0, 1)[rectangle.real]
    return result.unflatten(0, hidden.shape[:2])
