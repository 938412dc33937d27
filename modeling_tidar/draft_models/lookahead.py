"""Guesses what a draft model will predict, so that one of its steps serves several of the model's guesses."""

from ..drafting.constants import DRAFT_LOOKAHEAD, LEAST_LOOKAHEAD, SURE_LOOKUP
from ..drafting.head import Head
from ..drafting.lookup import LONGEST_GRAM
from .readers import Line, Reader


def lookahead(reader: Reader, line: Line, head: Head | None, suggested: dict[Line, float]) -> dict[Line, float]:
    """Returns lines that go on from `line`, with their chances, likeliest first. Each comes after its own start.

    None adds more than `DRAFT_LOOKAHEAD` tokens, for which the caller has left positions free.

    Args:
        reader: The text, whose n-grams are looked up.
        line: The line that the draft model is about to run.
        head: Its previous-token head, if that has a reach.
        suggested: Lines that the model's other proposers expect, with their chances.
    """
    chances: dict[Line, float] = {}

    def add(longer: Line, chance: float) -> None:
        for end in range(len(line) + 1, len(longer) + 1):
            chances[longer[:end]] = max(chance, chances.get(longer[:end], 0.0))

    for longer, chance in suggested.items():
        if longer[: len(line)] == line:
            add(longer[: len(line) + DRAFT_LOOKAHEAD], chance)
    for token, chance in _looked_up(reader, line).items():
        add((*line, token), chance)
    if head is not None and line[:-1] in reader.predictions and max(chances.values(), default=0.0) < SURE_LOOKUP:
        lines = head.alone(reader.predictions[line[:-1]].state)
        for token, chance in lines.offer([line[-1]], [0], [line[-1]], 2, None)[0].items():
            add((*line, token), chance)
    if chances:
        last = max(chances, key=lambda longer: (chances[longer], len(longer)))
        while len(last) < len(line) + DRAFT_LOOKAHEAD and (sequel := _looked_up(reader, last)):
            ((token, reliability),) = sequel.items()
            add((*last, token), chances[last] * reliability)
            last = (*last, token)
    ranked = sorted(chances, key=lambda longer: (-chances[longer], len(longer)))
    return {longer: chances[longer] for longer in ranked if chances[longer] >= LEAST_LOOKAHEAD}


def _looked_up(reader: Reader, line: Line) -> dict[int, float]:
    return reader.table.offer_after((*reader.table.ending, *line)[-LONGEST_GRAM:])
