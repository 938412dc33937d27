"""Decides which guesses go into the next step, and which of them carry blocks."""

from itertools import zip_longest

from .costs import Costs
from .options import Options
from .row import Row
from .step import Step
from .tree import Guess, Tree

# The slots left of an ancestor's block guess this well, next to as many slots of a fresh one.
_LEFTOVER = 0.7
_LEAST_CHANCE = 0.015


def _rank_anchors(root: Guess, guesses: list[Guess], block_size: int, count: int) -> list[tuple[float, Guess]]:
    """Returns up to `count` tokens to hang blocks on, best first, each with the fresh blocks that it is worth.

    A block serves the walks that end on its token and, with the slots it has left, those that end just below it.
    """
    members = {root, *guesses}
    served: dict[Guess, list[tuple[Guess, float]]] = {guess: [] for guess in (root, *guesses)}
    for end in served:
        ends_here = end.chance - sum(child.chance for child in end.children.values() if child in members)
        above: Guess | None = end
        for distance in range(block_size - 1):
            if above is None or ends_here <= 0:
                break
            served[above].append((end, ends_here * (_LEFTOVER * (1 - distance / (block_size - 1)) if distance else 1)))
            above = above.parent
    secured = dict.fromkeys(served, 0.0)

    def worth(anchor: Guess) -> float:
        return sum([value - secured[end] for end, value in served[anchor] if value > secured[end]])

    ranked: list[tuple[float, Guess]] = []
    bounds = {anchor: worth(anchor) for anchor, ends in served.items() if ends}
    while bounds and len(ranked) < count:
        # A token's worth only falls as others are chosen, so an old figure is an upper bound.
        anchor = max(bounds, key=bounds.__getitem__)
        if (value := worth(anchor)) < bounds[anchor]:
            bounds[anchor] = value
            continue
        ranked.append((bounds.pop(anchor), anchor))
        secured |= {end: max(value, secured[end]) for end, value in served[anchor]}
    return ranked


class Planner:
    """Plans the steps of one call. `costs` are needed for `drafting="auto"` alone."""

    def __init__(self, options: Options, step: Step, costs: Costs | None) -> None:
        self.options, self.step, self.costs = options, step, costs
        self.block_size = step.model.config.block_size
        # The tokens written so far, and the seconds that the table gives for them.
        self._tokens, self._seconds = 0, 0.0

    def plan(self, rows: list[Row], depths: list[int]) -> list[Tree]:
        """Returns a tree for each row. `depths` are the most guesses in a line that each has room for."""
        if self.options.drafting in ("quadratic", "linear"):
            return [self._chain(row, depth) for row, depth in zip(rows, depths, strict=True)]
        if self.options.drafting == "off" and not self.options.lookup:
            return [Tree.of(row.root, [], []) for row in rows]
        return self._trees(rows, depths)

    def count(self, tokens: int) -> None:
        """Records the tokens that the last plan gave."""
        self._tokens += tokens

    def _chain(self, row: Row, depth: int) -> Tree:
        if self.options.drafting == "quadratic":
            guesses = row.guess(self.step, min(depth, self.block_size - 1), 1, 0.0)
            return Tree.of(row.root, guesses, [row.root, *guesses])
        if row.draft is None or len(row.draft.known) > 1:
            return Tree.of(row.root, [], [row.root])
        return Tree.of(row.root, row.guess(self.step, min(depth, self.block_size - 1), 1, 0.0), [])

    def _trees(self, rows: list[Row], depths: list[int]) -> list[Tree]:
        costs, block_size = self.costs, self.block_size
        budget, rate, price = self.options.slots, 0.0, 0.0
        if costs:
            budget = min(budget, max(costs.slots[-1], 2 * block_size))
            # Time is worth the tokens a second reached so far, and no less than plain steps would give.
            rate = max(self._tokens / (self._seconds + costs(1)), len(rows) / costs(len(rows)))
            price = rate * (costs(16 * len(rows)) - costs(len(rows))) / (15 * len(rows))
        floor = max(_LEAST_CHANCE, price)
        width = max(4, budget // 6)
        guesses = [
            row.guess(self.step, min(depth, budget - 1), width, floor)[: budget - 1]
            for row, depth in zip(rows, depths, strict=True)
        ]
        most = 0 if self.options.drafting == "off" else (budget - 1) // block_size
        anchors = [
            _rank_anchors(row.root, own, block_size, most if depth > 1 else 0)
            for row, own, depth in zip(rows, guesses, depths, strict=True)
        ]
        # All rows get the same number of guesses and of blocks, so the nth of each is worth its sum over the rows.
        chances = [[guess.chance for guess in own] for own in guesses]
        gains = [
            [worth * max(row.block_gain(price), 0 if costs else 0.5) for worth, _ in own]
            for row, own in zip(rows, anchors, strict=True)
        ]
        offers = [(sum(nth), 1, False) for nth in zip_longest(*chances, fillvalue=0.0)]
        offers += [(sum(nth), block_size, True) for nth in zip_longest(*gains, fillvalue=0.0)]
        count, blocks = self._choose(sorted(offers, key=lambda offer: -offer[0] / offer[1]), budget, len(rows), rate)
        trees = []
        for row, own, ranked in zip(rows, guesses, anchors, strict=True):
            chosen = own[:count]
            if count < len(own):
                ranked = _rank_anchors(row.root, chosen, block_size, min(blocks, len(ranked)))
            trees.append(Tree.of(row.root, chosen, [anchor for _, anchor in ranked[:blocks]]))
        return trees

    def _choose(self, offers: list[tuple[float, int, bool]], budget: int, rows: int, rate: float) -> tuple[int, int]:
        """Returns how many guesses and blocks to take, of `(tokens gained, slots, is a block)` in order of merit.

        A second is priced at `rate` tokens, so the best choice is the one that raises that rate most.
        """
        costs = self.costs
        best = (-float("inf"), 0.0, 0, 0)
        gained, slots, guesses, blocks = 0.0, 1, 0, 0
        for gain, size, is_block in [(0.0, 0, False), *offers]:
            if slots + size <= budget:
                gained, slots = gained + gain, slots + size
                guesses, blocks = guesses + (size > 0 and not is_block), blocks + is_block
                seconds = costs(rows * slots) + (costs.masks if blocks else 0.0) if costs else 0.0
                best = max(best, (gained - rate * seconds, seconds, guesses, blocks))
        self._seconds += best[1]
        return best[2], best[3]
