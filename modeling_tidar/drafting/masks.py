"""The source that reads guesses from a block of masks."""

from .block import Block
from .source import Foresight, Outcome, Source
from .tree import Guess


class Masks(Source):
    """Remembers the block nearest to the end of the last path, and offers the tokens that its unused masks predict."""

    name = "mask"

    def __init__(self, block_size: int, foresight: Foresight) -> None:
        self._block_size, self._foresight = block_size, foresight
        self._block: Block | None = None
        # The tokens that the block's first masks turned out to be. The last of them is the root.
        self._known: list[int] = []
        self._last_level: list[Guess | None] = []

    @property
    def is_fresh(self) -> bool:
        """Whether the block hangs on the token before the root, so that all of its guesses are still ahead."""
        return self._block is not None and len(self._known) == 1

    def offer(self, level: list[Guess], depth: int, width: int) -> list[dict[int, float]]:
        if self._block is None or len(self._known) + depth >= self._block_size:
            return [{}] * len(level)
        parents = [self._last_level.index(guess.parent) for guess in level] if depth else [0]
        self._last_level, tokens = [*level], [guess.token for guess in level]
        return self._block.offer([] if depth else self._known, parents, tokens, width, self._foresight.noise(depth))

    def advance(self, outcome: Outcome) -> None:
        anchors = outcome.tree.anchors
        if anchored := [depth for depth, index in enumerate(outcome.path) if index in anchors]:
            self._block = outcome.output.block(anchors.index(outcome.path[anchored[-1]]))
            self._known = outcome.written[anchored[-1] :]
        elif self._block is not None:
            self._known += outcome.written
        if len(self._known) >= self._block_size:
            self._block = None
