"""The source that reads guesses from a block of masks."""

from .block import Block, NewBlock
from .source import Foresight, Outcome, Source
from .tree import Guess


class Masks(Source):
    """Remembers the block nearest to the end of the last path, and offers the tokens that its unused masks predict.

    A previous-token head with a `reach` offers that many more, and so has guesses even without a block.
    """

    name = "mask"

    def __init__(self, block_size: int, reach: int, new_block: NewBlock, foresight: Foresight) -> None:
        self._block_size, self._reach, self._new_block, self._foresight = block_size, reach, new_block, foresight
        self._block: Block | None = None
        # The tokens that the block's first masks turned out to be. The last of them is the root.
        self._known: list[int] = []
        self._masks_left = 0  # Those of the block that predict tokens after the root.
        self._last_level: list[Guess | None] = []

    @property
    def is_fresh(self) -> bool:
        """Whether the block hangs on the token before the root, so that all of its guesses are still ahead."""
        return self._masks_left > 0 and len(self._known) == 1

    @property
    def is_head_alone(self) -> bool:
        """Whether the previous-token head is to guess without any mask."""
        return self._block is not None and not self._masks_left and self.search.without_masks

    def offer(self, level: list[Guess], depth: int) -> list[dict[int, float]]:
        if self._block is None or depth >= self._masks_left + self._reach * self.search.without_masks:
            return [{}] * len(level)
        parents = [self._last_level.index(guess.parent) for guess in level] if depth else [0]
        self._last_level, tokens = [*level], [guess.token for guess in level]
        known = [] if depth else self._known
        return self._block.offer(known, parents, tokens, self.search.width, self._foresight.noise(depth))

    def advance(self, outcome: Outcome) -> None:
        anchors, output = outcome.tree.anchors, outcome.output
        if anchored := [depth for depth, index in enumerate(outcome.path) if index in anchors]:
            index = anchors.index(outcome.path[anchored[-1]])
            logits = None if output.mask_logits is None else output.mask_logits[index]
            self._block = self._new_block(output.mask_states[index], logits)
            self._known = outcome.written[anchored[-1] :]
            self._masks_left = self._block_size - len(self._known)
        else:
            self._known += outcome.written
            self._masks_left -= len(outcome.written)
        if self._masks_left <= 0:
            self._block = self._new_block(output.states[:0], output.logits[:0]) if self._reach else None
            self._known, self._masks_left = outcome.written[-1:], 0
        if self._block is not None and self._reach:
            self._block.start_from(output.states[outcome.path[-1]])
