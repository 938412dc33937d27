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
        snapshots: The states of its recurrent layers. None for a model without such layers.
    """

    length: int
    cache: Any
    snapshots: Sequence[Snapshot] | None = None

    def reusable(self, length: int) -> int:
        length = min(length, self.length)
        if self.snapshots is None:
            return length
        return max([snapshot.end for snapshot in up_to(self.snapshots, length)], default=0)

    def bytes(self) -> int:
        return self.cache.bytes() + sum(snapshot.state.bytes() for snapshot in self.snapshots or ())
