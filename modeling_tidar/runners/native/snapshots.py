"""Lets the rows of a model with recurrent or convolutional layers go back. `src/mixer_state.h` explains a state."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .library import cpp

# How many states a row keeps from the ends of its prompts, besides its first and its latest fork.
_PROMPT_ENDS = 2


class Snapshot(NamedTuple):
    """A state that can go on from any length between its `settled` and `end`. It never changes."""

    state: Any
    end: int
    is_fork: bool = False


def up_to(snapshots: Iterable[Snapshot], length: int) -> list[Snapshot]:
    """Returns what is left of snapshots in a row that is cut to `length` tokens."""
    return [Snapshot(state, min(end, length), is_fork) for state, end, is_fork in snapshots if state.settled <= length]


class Snapshots:
    """Copies of the states of one runner's rows. For a model without such layers it does nothing.

    Attributes:
        kept: By row.
    """

    def __init__(self, core: Any) -> None:
        self._core = core
        self.kept: dict[int, list[Snapshot]] = {}
        # For the rows whose step has settled tokens: the cache, and its state before.
        self._before: dict[int, tuple[Any, Any]] = {}

    def before_prompt(self, row: int, cache: Any, length: int) -> None:
        """To be called before a step that settles some of its own tokens, and so cannot simply be dropped."""
        if self._core.has_mixers:
            self._before[row] = cache, cpp.MixerState(cache.state) if length else cpp.Cache(self._core).state

    def after_prompt(self, row: int) -> None:
        """To be called when a step with prompt tokens is kept."""
        self._before.pop(row, None)

    def undo(self) -> None:
        """Takes back the steps that were not kept."""
        for cache, state in self._before.values():
            cache.state = state
        self._before = {}

    def mark(self, row: int, cache: Any, length: int, is_fork: bool) -> None:
        """See `Runner.mark`."""
        if self._core.has_mixers:
            self.inherit(row, [Snapshot(cpp.MixerState(cache.state), length, is_fork)])

    def inherit(self, row: int, snapshots: Iterable[Snapshot]) -> None:
        """Adds snapshots to a row's, and drops the oldest. The first fork stays: it may end a shared system prompt."""
        kept = [*self.kept.get(row, []), *snapshots]
        forks = [snapshot for snapshot in kept if snapshot.is_fork]
        ends = [snapshot for snapshot in kept if not snapshot.is_fork]
        self.kept[row] = forks[:1] + forks[1:][-1:] + ends[-_PROMPT_ENDS:]

    def close(self, row: int) -> None:
        self.kept.pop(row, None)
        self._before.pop(row, None)
