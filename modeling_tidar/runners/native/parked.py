"""A parked row of the native runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..interface import Parked
from .snapshots import Snapshot, up_to


@dataclass(frozen=True, eq=False)
class ParkedPages(Parked):
    """It holds none of the model's weights.

    Attributes:
        cache: Shares the row's pages.
        last: The state of its recurrent layers, if it has any.
        marked: Their earlier states that it has kept.
    """

    length: int
    cache: Any
    last: Snapshot | None = None
    marked: Sequence[Snapshot] = ()

    @property
    def snapshots(self) -> list[Snapshot]:
        return [] if self.last is None else [*self.marked, self.last]

    def reusable(self, length: int) -> int:
        length = min(length, self.length)
        if self.last is None:
            return length
        return max([snapshot.end for snapshot in up_to(self.snapshots, length)], default=0)

    def bytes(self) -> int:
        return self.cache.bytes() + sum(snapshot.state.bytes() for snapshot in self.snapshots)
