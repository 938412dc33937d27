"""Lets the rows of a model with recurrent or convolutional layers go back. `src/mixer_state.h` explains a state."""

from typing import Any, NamedTuple

from .library import cpp

# This many tokens at the end of a prompt stay in the log, so that a later prompt can depart at any of them. A chat
# template often writes the start of an answer in one way for the next answer, and in another for past ones.
UNSETTLED = 16


class _Snapshot(NamedTuple):
    """A state that can go on from any length between its `settled` and `end`."""

    state: Any
    end: int


class Snapshots:
    """Copies of the states of one runner's rows. For a model without such layers it does nothing.

    Attributes:
        most: How many a row keeps, from the ends of its prompts and their chunks. Only a prefix cache needs any.
    """

    def __init__(self, core: Any) -> None:
        self._core, self.most = core, 0
        self._kept: dict[int, list[_Snapshot]] = {}
        self._before: dict[
            int, tuple[Any, Any]
        ] = {}  # For rows whose step has settled tokens: cache and earlier state.

    def before_prompt(self, row: int, cache: Any, length: int) -> None:
        """To be called before a step that settles some of its own tokens, and so cannot simply be dropped."""
        if self._core.has_mixers:
            self._before[row] = cache, cpp.MixerState(cache.state) if length else cpp.Cache(self._core).state

    def after_prompt(self, row: int, cache: Any, length: int) -> None:
        """To be called when a step with prompt tokens is kept."""
        self._before.pop(row, None)
        if self._core.has_mixers and self.most:
            kept = self._kept.setdefault(row, [])
            kept.append(_Snapshot(cpp.MixerState(cache.state), length))
            del kept[1 : max(1, len(kept) - self.most + 1)]  # The first may lie in a system prompt that others share.

    def undo(self) -> None:
        """Takes back the steps that were not kept."""
        for cache, state in self._before.values():
            cache.state = state
        self._before = {}

    def _up_to(self, row: int, length: int) -> list[_Snapshot]:
        kept = self._kept.get(row, [])
        return [_Snapshot(state, min(end, length)) for state, end in kept if state.settled <= length]

    def reusable(self, row: int, cache: Any, length: int) -> int:
        """See `Runner.reusable`."""
        if not self._core.has_mixers or cache.state.settled <= length:
            return length
        return max([end for _, end in self._up_to(row, length)], default=0)

    def copy(self, row: int, cache: Any, twin: int, its_cache: Any, length: int) -> None:
        """Gives the row `twin` the state that `row` had after `length` tokens, and the snapshots up to there."""
        if not (self._core.has_mixers and length):
            return
        if self.reusable(row, cache, length) != length:
            raise ValueError(f"A recurrent state cannot go back to {length} tokens.")
        self._kept[twin] = kept = self._up_to(row, length)
        its_cache.state = cache.state if cache.state.settled <= length else kept[-1].state

    def bytes(self, row: int) -> int:
        return sum(state.bytes() for state, _ in self._kept.get(row, []))

    def close(self, row: int) -> None:
        self._kept.pop(row, None)
        self._before.pop(row, None)
