"""Decides which guesses go into a step, and which of them carry blocks.

These are pure functions, from guesses and costs to trees. They know no model and no runner.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, Self

from .anchors import rank_anchors
from .constants import (
    BATCH_FAIRNESS,
    GOOD_BLOCK_HITS,
    HEAD_TIME_SHARE,
    LEAST_BLOCK_HITS,
    LEAST_CHANCE,
    LEAST_WIDTH,
    PACE_HEAD_START,
    PRICED_TREE,
    RECYCLING_GAIN,
    RECYCLING_GAIN_BESIDE_BLOCKS,
    RECYCLING_SECONDS,
    SEARCH_SECONDS,
    SLOTS_PER_WIDTH,
)
from .costs import Costs
from .options import Options
from .plan import Limits
from .proposer import Search
from .tree import Guess, Tree


@dataclass(frozen=True)
class RowState:
    """What the planner knows of a row before its guesses are grown.

    Attributes:
        options: Those of its request.
        depth: The most guesses in a line that it has room for.
        context: The tokens before its root.
        tokens: The tokens that it has written so far.
        seconds: What their steps cost, by the table.
        has_fresh_block: Whether the last step left it a block on the token before its root.
        hits: The accepted guesses to expect from a step.
        block_hits: The right guesses to expect from a fresh block.
        block_guesses: The guesses that it takes to get those.
        head_hits: The right guesses to expect from the previous-token head alone.
    """

    options: Options
    depth: int
    context: int = 0
    tokens: int = 0
    seconds: float = 0.0
    has_fresh_block: bool = False
    hits: float = 1.0
    block_hits: float = 0.0
    block_guesses: float = 0.0
    head_hits: float = 0.0

    def pace(self, baseline_step_seconds: float) -> float:
        """Returns its tokens a second, given the seconds of a step without guesses."""
        return (self.tokens + PACE_HEAD_START) / (self.seconds + PACE_HEAD_START * baseline_step_seconds)


@dataclass(frozen=True)
class Candidates:
    """A row, with the guesses that were grown below its root, likeliest first."""

    state: RowState
    root: Guess
    guesses: list[Guess]


@dataclass(frozen=True)
class Prices:
    """What time and slots are worth in one step, in tokens. Without `costs` both are free.

    Attributes:
        limits: The runner's.
        costs: The runner's. Only the layout "auto" needs them.
        rows: The number of rows in the step.
        cached: The tokens of KV cache that it reads, over all rows.
        tokens_per_second: The worth of a second: the tokens that the rows have been getting in one.
        slot_cost_in_tokens: The worth of one more slot's time. A guess with a lower chance does not pay.
        baseline_step_seconds: The seconds of this step without guesses.
        pace: The tokens a second of a row whose token is worth 1.
        fairness: The worth of a row's token falls with this power of its pace. It is above 0.
    """

    limits: Limits
    costs: Costs | None
    rows: int
    cached: int
    tokens_per_second: float = 0.0
    slot_cost_in_tokens: float = 0.0
    baseline_step_seconds: float = 0.0
    pace: float = 0.0
    fairness: float = BATCH_FAIRNESS

    @classmethod
    def of(
        cls, states: Sequence[RowState], limits: Limits, costs: Costs | None, fairness: float = BATCH_FAIRNESS
    ) -> Self:
        rows = len(states)
        contexts = [state.context for state in states]
        cached = rows * max(contexts) if limits.pads else sum(contexts)
        if costs is None:
            return cls(limits, None, rows, cached)
        baseline = costs(rows, cached, cached)
        pace = (sum(state.pace(baseline) ** -fairness for state in states) / rows) ** (-1 / fairness)
        worth = cls(limits, costs, rows, cached, baseline_step_seconds=baseline, pace=pace, fairness=fairness).worth
        so_far = sum(worth(state) * state.tokens / (state.seconds + baseline) for state in states)
        # Steps without guesses are always to be had, so a second is worth at least what those would give.
        tokens_per_second = max(so_far, rows / baseline)
        with_trees = costs(rows * PRICED_TREE, cached, cached * PRICED_TREE)
        slot_seconds = (with_trees - baseline) / ((PRICED_TREE - 1) * rows) + costs.per_guess
        slot_cost = tokens_per_second * slot_seconds
        return cls(limits, costs, rows, cached, tokens_per_second, slot_cost, baseline, pace, fairness)

    def worth(self, state: RowState) -> float:
        """Returns what a token of this row counts for. The mean over the rows is 1."""
        if self.costs is None or self.rows == 1:
            return 1.0
        return (self.pace / state.pace(self.baseline_step_seconds)) ** self.fairness

    def runs_root_alone(self, state: RowState) -> bool:
        """Whether a row is to run its root alone. Under "auto" it does if guesses would not repay the search."""
        if state.options.layout == "auto":
            gain = (self.worth(state) - self.slot_cost_in_tokens) * state.hits
            return gain < self.tokens_per_second * SEARCH_SECONDS
        return state.options.layout == "off" and not state.options.lookup

    def slot_cost_at(self, worth: float, depth: int) -> float:
        """Returns the tokens that the slot of a guess at `depth` costs a row of this `worth`.

        Slots may cost in stairs, so it is priced at the least that one of the next few costs on average.
        """
        if self.costs is None:
            return 0.0
        sizes = range(depth + 1, depth + 1 + PRICED_TREE)
        steps = [self.seconds(self.rows * size, self.cached * size, 0) for size in sizes]
        slot_seconds = min((later - steps[0]) / more for more, later in enumerate(steps[1:], 1)) / self.rows
        return self.tokens_per_second * slot_seconds / worth

    def budget(self, options: Options) -> int:
        """Returns the most slots that a row may take. "auto" stays within the sizes that were measured."""
        most = min(options.slots, self.limits.slots)
        if options.layout == "auto" and self.costs:
            return min(most, max(self.costs.slots[-1], 2 * self.limits.block_size))
        return most

    def seconds(self, slots: int, pairs: int, drafters: int) -> float:
        """Returns the step's cost from its slots, its pairs of a slot and a cached token, and its rows with blocks."""
        if not (costs := self.costs):
            return 0.0
        if self.limits.shape:
            slots = math.prod(self.limits.shape(self.rows, slots // self.rows))
        for_blocks = costs.masks + drafters * costs.guessing if drafters else 0.0
        return costs(slots, self.cached, pairs) + for_blocks


def search_for(state: RowState, prices: Prices) -> Search:
    """Returns how far a row's guesses are worth growing."""
    options, in_a_block = state.options, min(state.depth, prices.limits.block_size - 1)
    if options.layout == "quadratic":
        return Search(in_a_block, uses_head=False)
    if options.layout == "linear":
        return Search(in_a_block if state.has_fresh_block else 0, uses_head=False)
    if prices.runs_root_alone(state):
        return Search(0, uses_head=False, recycles=False)
    budget = prices.budget(options)
    floor = max(LEAST_CHANCE, prices.slot_cost_in_tokens / prices.worth(state) if options.layout == "auto" else 0.0)
    uses_head, recycles = options.layout != "off", True
    if options.layout == "auto" and prices.costs:
        hit = prices.worth(state) - prices.slot_cost_in_tokens  # What a right guess earns, after it is checked.
        head_seconds = prices.costs.guessing * (HEAD_TIME_SHARE if prices.limits.block_size > 1 else 1.0)
        uses_head = hit * state.head_hits > prices.tokens_per_second * head_seconds
        has_good_blocks = not prices.limits.is_untrained and state.block_hits >= GOOD_BLOCK_HITS
        gain = RECYCLING_GAIN_BESIDE_BLOCKS if has_good_blocks else RECYCLING_GAIN
        recycles = hit * min(gain, state.hits) > prices.tokens_per_second * RECYCLING_SECONDS
    width = 1 if prices.limits.is_recurrent else max(LEAST_WIDTH, budget // SLOTS_PER_WIDTH)
    depth = min(state.depth, budget - 1)
    if options.layout == "off":
        return Search(depth, width, floor, uses_head, recycles)
    slot_cost = functools.cache(functools.partial(prices.slot_cost_at, prices.worth(state)))
    return Search(depth, width, floor, uses_head, recycles, slot_cost, prices.tokens_per_second / prices.worth(state))


def plan_trees(rows: Sequence[Candidates], prices: Prices) -> tuple[list[Tree], float]:
    """Returns a tree for each row, and the seconds that a step over them costs."""
    trees: dict[int, Tree] = {}
    # Where the runner pads, rows with the same options get the same numbers of guesses and blocks.
    groups: dict[object, dict[int, Candidates]] = {}
    for index, row in enumerate(rows):
        if tree := _fixed_tree(row, prices):
            trees[index] = tree
        else:
            groups.setdefault(row.state.options if prices.limits.pads else index, {})[index] = row
    priced = []
    for group in (_Group(members, prices) for members in groups.values()):
        if group.is_priced:
            priced.append(group)
        else:
            trees |= group.trees(list(group.bids()))
    taken = _best_bids(priced, _size(rows, trees, prices), prices)
    for group in priced:
        trees |= group.trees([bid for bid in taken if bid.group is group])
    return [trees[index] for index in range(len(rows))], prices.seconds(*_size(rows, trees, prices))


def _fixed_tree(row: Candidates, prices: Prices) -> Tree | None:
    """Returns the tree of a layout that leaves nothing to choose."""
    options = row.state.options
    if options.layout == "quadratic":
        return Tree.of(row.root, row.guesses, [row.root, *row.guesses])
    if options.layout == "linear":
        return Tree.of(row.root, row.guesses, [] if row.state.has_fresh_block else [row.root])
    return Tree.of(row.root, [], []) if prices.runs_root_alone(row.state) else None


def _size(rows: Sequence[Candidates], trees: dict[int, Tree], prices: Prices) -> tuple[int, int, int]:
    """Returns the arguments of `Prices.seconds` for a step. A row that has no tree yet counts as its root."""
    slots = [1] * len(rows)
    for index, tree in trees.items():
        slots[index] = len(tree.guesses) + len(tree.anchors) * prices.limits.block_size
    drafters = sum(bool(tree.anchors) for tree in trees.values())
    if prices.limits.pads:
        return len(rows) * max(slots), prices.cached * max(slots), drafters
    return sum(slots), sum(size * row.state.context for size, row in zip(slots, rows, strict=True)), drafters


class _Bid(NamedTuple):
    """One more guess, or one more block, for each row of a group. `gain` is the tokens that it is expected to give."""

    group: "_Group"
    is_block: bool
    gain: float
    slots: int


class _Group:
    """Rows that get the same number of guesses and of blocks. `members` are keyed by their index in the step."""

    def __init__(self, members: dict[int, Candidates], prices: Prices) -> None:
        self.members, self.prices, self.block_size = members, prices, prices.limits.block_size
        state = next(iter(members.values())).state
        self.budget = prices.budget(state.options)
        self.is_priced = state.options.layout == "auto" and prices.costs is not None
        # What a slot for each member adds to the step: slots, and pairs with a cached token.
        self.rows, self.cached = (prices.rows, prices.cached) if prices.limits.pads else (1, state.context)
        is_useless = self.is_priced and prices.limits.is_untrained
        most = 0 if state.options.layout == "off" or is_useless else (self.budget - 1) // self.block_size
        self.anchors = [
            rank_anchors(row.root, row.guesses[: self.budget - 1], self.block_size, most if row.state.depth > 1 else 0)
            for row in members.values()
        ]

    def bids(self) -> Iterator[_Bid]:
        """Yields what fits into the budget, with the most gain for a slot first."""
        chances, gains = [], []
        for row, ranked in zip(self.members.values(), self.anchors, strict=True):
            worth = self.prices.worth(row.state)
            chances.append([worth * guess.chance for guess in row.guesses])
            gains.append([chance * self._block_gain(row.state, worth) for chance, _ in ranked])
        bids = [_Bid(self, False, sum(nth), 1) for nth in zip_longest(*chances, fillvalue=0.0)]
        bids += [_Bid(self, True, sum(nth), self.block_size) for nth in zip_longest(*gains, fillvalue=0.0)]
        room = self.budget - 1
        for bid in sorted(bids, key=lambda bid: -bid.gain / bid.slots):
            if bid.slots <= room:
                room -= bid.slots
                yield bid

    def _block_gain(self, state: RowState, worth: float) -> float:
        """Returns the tokens that a fresh block adds, less the price of checking its guesses."""
        hits = state.block_hits - state.head_hits
        if self.is_priced:
            guesses = state.block_guesses * hits / max(state.block_hits, 1e-9)
            return max(0.0, worth * hits - self.prices.slot_cost_in_tokens * guesses)
        return max(LEAST_BLOCK_HITS, hits)

    def trees(self, taken: list[_Bid]) -> dict[int, Tree]:
        """Returns the members' trees, with as many guesses and blocks as were `taken`."""
        blocks = sum(bid.is_block for bid in taken)
        trees = {}
        for (index, row), ranked in zip(self.members.items(), self.anchors, strict=True):
            chosen = row.guesses[: len(taken) - blocks]
            if len(chosen) < len(row.guesses):
                ranked = rank_anchors(row.root, chosen, self.block_size, min(blocks, len(ranked)))
            trees[index] = Tree.of(row.root, chosen, [anchor for _, anchor in ranked[:blocks]])
        return trees


def _best_bids(groups: list[_Group], size: tuple[int, int, int], prices: Prices) -> list[_Bid]:
    """Returns the bids whose tokens exceed the worth of their time by the most, for a step that has `size` without."""
    bids = sorted(
        (bid for group in groups for bid in group.bids()), key=lambda bid: -bid.gain / bid.slots / bid.group.rows
    )
    best, taken = -prices.tokens_per_second * prices.seconds(*size), []
    # Blocks cost more than their slots, so the best may be to pass over all of them.
    for offered in (bids, [bid for bid in bids if not bid.is_block]):
        (slots, pairs, drafters), gain, with_blocks = size, 0.0, set()
        for count, bid in enumerate(offered, 1):
            gain += bid.gain
            slots, pairs = slots + bid.slots * bid.group.rows, pairs + bid.slots * bid.group.cached
            if bid.is_block and bid.group not in with_blocks:
                with_blocks.add(bid.group)
                drafters += len(bid.group.members)
            if (profit := gain - prices.tokens_per_second * prices.seconds(slots, pairs, drafters)) > best:
                best, taken = profit, offered[:count]
    return taken
