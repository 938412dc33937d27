"""Grows a tree of guesses from a block's slots and from n-gram lookup."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .lookup import CONTEXT, Lookup
from .step import Step
from .tree import Guess

# The previous-token head chooses among about this many of each slot's likeliest tokens, not the whole vocabulary.
_SHORTLIST = 96
# Where a block has an opinion too, lookup gets this share of its usual say.
_LOOKUP_SHARE = 0.6


@dataclass(frozen=True)
class Draft:
    """A block's output, (block_size, ...), and the tokens that its first slots turned out to be, ending in the root."""

    hidden: Tensor
    logits: Tensor
    known: list[int]

    @property
    def slots_left(self) -> int:
        return len(self.hidden) - len(self.known)


def _shortlist(logits: Tensor) -> Tensor:
    """Returns the likeliest tokens of all slots. Ranking groups of tokens by their best spares ranking them all."""
    slots, vocabulary = logits.shape
    size = max(1, vocabulary // (8 * _SHORTLIST))
    groups = logits[:, : vocabulary // size * size].view(slots, size, -1).amax(1)
    least = groups.topk(min(_SHORTLIST, groups.shape[1])).values[:, -1:]
    return (~((logits - least).amax(0) < 0)).nonzero()[:, 0]


class _DraftReader:
    """Gives the likeliest tokens of a draft's remaining slots, one slot after the other."""

    def __init__(self, step: Step, draft: Draft) -> None:
        self.draft, self.embed, self.correct = draft, step.embed, step.correct
        self.slot = len(draft.known)
        if self.correct is None:
            return
        self.shortlist = _shortlist(draft.logits[self.slot :].float())
        self.head = step.head.restricted(self.shortlist)
        self.states = draft.hidden[:1]
        for slot, token in enumerate(draft.known[:-1], 1):
            self._advance(slot, [0], [token])

    def _advance(self, slot: int, parents: list[int], tokens: list[int]) -> None:
        parent, token = torch.tensor([parents, tokens], device=self.states.device)
        self.states = self.correct(
            self.draft.hidden[slot].expand(len(tokens), -1), self.states[parent], self.embed(token)
        )

    def next(self, parents: list[int], tokens: list[int], width: int) -> list[dict[int, float]]:
        """Returns probabilities by token, after each of `tokens`. `parents` index the tokens of the last call."""
        if self.correct is None:
            logits = self.draft.logits[self.slot : self.slot + 1]
        else:
            self._advance(self.slot, parents, tokens)
            logits = self.head(self.states)
        self.slot += 1
        chances, ids = logits.float().softmax(-1).topk(min(width, logits.shape[1]))
        ids = ids if self.correct is None else self.shortlist[ids]
        found = [dict(zip(*pair, strict=True)) for pair in zip(ids.tolist(), chances.tolist(), strict=True)]
        return found * len(tokens) if self.correct is None else found


@torch.inference_mode()  # Each of its many small operators then costs less.
def grow(
    root: Guess,
    step: Step,
    draft: Draft | None,
    lookup: Lookup | None,
    trust: dict[str, float],
    depth: int,
    width: int,
    floor: float,
) -> list[Guess]:
    """Hangs guesses below `root` and returns them, likeliest first.

    Each of at most `depth` levels keeps its `width` likeliest guesses, of those with a chance of `floor` or more.
    """
    slots_left = draft.slots_left if draft else 0
    slots = _DraftReader(step, draft) if draft and slots_left and depth > 0 else None
    guesses: list[Guess] = []
    level: list[tuple[Guess, int, tuple[int, ...]]] = [(root, 0, lookup.ending if lookup else ())]
    for reached in range(depth):
        opinions: list[dict[int, float]] = [{}] * len(level)
        if slots and reached < slots_left:
            opinions = slots.next([parent for _, parent, _ in level], [guess.token for guess, *_ in level], width)
        candidates = []
        for index, ((parent, _, ending), opinion) in enumerate(zip(level, opinions, strict=True)):
            sequel, say = (lookup and lookup.sequel(ending)) or (None, 0.0)
            say *= _LOOKUP_SHARE if opinion else 1
            for token in opinion if sequel is None else {*opinion, sequel}:
                from_mask, from_lookup = (1 - say) * opinion.get(token, 0.0), say if token == sequel else 0.0
                chance = parent.chance * min(from_mask * trust["mask"] + from_lookup * trust["lookup"], 0.97)
                if chance >= floor:
                    source = "mask" if from_mask >= from_lookup else "lookup"
                    guess = Guess(token, parent, chance, source, from_mask + from_lookup)
                    candidates.append((guess, index, (*ending, token)[-CONTEXT:]))
        if not candidates:
            break
        parents = [guess for guess, *_ in level]
        level = sorted(candidates, key=lambda candidate: -candidate[0].chance)[:width]
        for guess, index, _ in level:
            parents[index].children[guess.token] = guess
            guesses.append(guess)
    return sorted(guesses, key=lambda guess: -guess.chance)
