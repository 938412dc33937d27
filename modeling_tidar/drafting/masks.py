"""The drafter's own guesses: those of a block of masks, and those of the previous-token head where there is no mask."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from .head import Head, Lines
from .plan import Limits
from .proposer import Draft, Offer, Outcome, Proposer, RowStart
from .tree import Guess


@dataclass
class _Reading:
    """Takes `lines` through the levels of a draft.

    Attributes:
        lines: The head's lines of guesses.
        known: The tokens that the block's first masks turned out to be. The last of them is the root.
        last_level: The guesses that it has last offered for.
    """

    lines: Lines
    known: list[int]
    last_level: list[Guess | None] = field(default_factory=list)

    def offers(self, draft: Draft) -> list[Offer]:
        known, parents = self.known, [0]
        if draft.depth:
            known, parents = [], [self.last_level.index(guess.parent) for guess in draft.level]
        self.last_level = [*draft.level]
        tokens = [guess.token for guess in draft.level]
        return self.lines.offer(known, parents, tokens, draft.search.width, draft.hints.noise(draft.depth))


class MaskProposer(Proposer[_Reading]):
    """Remembers the block nearest to the end of each row's last path, for as long as it has masks past the root.

    It offers the tokens that those predict. A previous-token head with a reach offers that many more.
    """

    name = "mask"

    def __init__(self, limits: Limits, head: Head) -> None:
        super().__init__()
        self._limits = limits
        self._head = head

    def open(self, row: int, start: RowStart) -> None:
        """A row starts without a block."""

    def is_fresh(self, row: int) -> bool:
        """Whether a row's block hangs on the token before the root, so that all of its guesses are still ahead."""
        return row in self.states and len(self.states[row].known) == 1

    def propose(self, drafts: Sequence[Draft]) -> list[list[Offer]]:
        return [self.states[draft.row].offers(draft) if self._reaches(draft) else draft.nothing for draft in drafts]

    def _reaches(self, draft: Draft) -> bool:
        if draft.row not in self.states:
            return False
        masks_left = self._limits.block_size - len(self.states[draft.row].known)
        return draft.depth < masks_left + (self._limits.head_reach if draft.search.uses_head else 0)

    def observe(self, row: int, outcome: Outcome) -> None:
        anchors, output = outcome.tree.anchors, outcome.output
        anchored = [depth for depth, index in enumerate(outcome.path) if index in anchors]
        if anchored:
            block = anchors.index(outcome.path[anchored[-1]])
            logits = None if output.mask_logits is None else output.mask_logits[block]
            lines = self._head.over_block(output.mask_states[block], logits)
            self.states[row] = _Reading(lines, outcome.new_tokens[anchored[-1] :])
        elif row in self.states:
            self.states[row].known += outcome.new_tokens
        else:
            return
        if len(self.states[row].known) >= self._limits.block_size:
            del self.states[row]
        elif self._limits.head_reach:
            self.states[row].lines.start_from(output.states[outcome.path[-1]])


@dataclass
class _Start:
    """The (width,) hidden `state` from which a row's root was picked, and the head's reading once it has a turn."""

    state: Tensor
    reading: _Reading | None = None


class HeadProposer(Proposer[_Start]):
    """Has a previous-token head with a reach guess for the rows that `masks` has no block for."""

    name = "mask"

    def __init__(self, limits: Limits, head: Head, masks: MaskProposer) -> None:
        super().__init__()
        self._reach = limits.head_reach
        self._head = head
        self._masks = masks

    def open(self, row: int, start: RowStart) -> None:
        """A row has no state before its first step."""

    def has_turn(self, draft: Draft) -> bool:
        return draft.search.uses_head and draft.row in self.states

    def propose(self, drafts: Sequence[Draft]) -> list[list[Offer]]:
        return [self._offers(draft) for draft in drafts]

    def _offers(self, draft: Draft) -> list[Offer]:
        if not self.has_turn(draft) or draft.depth >= self._reach:
            return draft.nothing
        start = self.states[draft.row]
        if start.reading is None:
            start.reading = _Reading(self._head.alone(start.state), [draft.root.token])
        return start.reading.offers(draft)

    def observe(self, row: int, outcome: Outcome) -> None:
        """`masks` must have observed the step before."""
        if self._reach and row not in self._masks.states:
            self.states[row] = _Start(outcome.output.states[outcome.path[-1]].clone())
        else:
            self.close(row)
