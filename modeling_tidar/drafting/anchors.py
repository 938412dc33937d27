"""Finds the tokens of a tree on which a block is most likely to be of use."""

from .constants import LEFTOVER_WORTH
from .tree import Guess


def rank_anchors(root: Guess, guesses: list[Guess], block_size: int, count: int) -> list[tuple[float, Guess]]:
    """Returns up to `count` tokens to hang blocks on, best first, each with its worth.

    The worth is the chance that the walk ends on that token. A walk that ends a little below it counts in part, since
    it can use the block's last masks.
    """
    members = {root, *guesses}
    served: dict[Guess, list[tuple[Guess, float]]] = {guess: [] for guess in (root, *guesses)}
    for end in served:
        ends_here = end.chance - sum(child.chance for child in end.children.values() if child in members)
        above: Guess | None = end
        for distance in range(block_size - 1):
            if above is None or ends_here <= 0:
                break
            share = LEFTOVER_WORTH * (1 - distance / (block_size - 1)) if distance else 1
            served[above].append((end, ends_here * share))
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
