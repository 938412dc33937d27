"""Lookup: guesses that the text will go on as it did the last time it ended like this."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .constants import LOOKUP_RELIABILITY
from .proposer import Draft, Offer, Outcome, Prefix, Proposer, RowStart
from .tree import Guess

LONGEST_GRAM = max(LOOKUP_RELIABILITY)
_BYTES_PER_GRAM = 200  # What an entry of a table takes, with its key.
Gram = tuple[int, ...]


class NGramTable:
    """An index from the n-grams of a growing text to their sequels.

    Attributes:
        ending: The last tokens of the text.
        sequels: The token that last followed each n-gram, and whether it also followed it the time before.
    """

    def __init__(self, text: Iterable[int] = ()) -> None:
        self.ending: Gram = ()
        self.sequels: dict[Gram, tuple[int, bool]] = {}
        self.extend(text)

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            for length in LOOKUP_RELIABILITY:
                if length <= len(self.ending):
                    gram = self.ending[-length:]
                    self.sequels[gram] = token, self.sequels.get(gram, (None,))[0] == token
            self.ending = (*self.ending, token)[-LONGEST_GRAM:]

    def offer_after(self, ending: Gram) -> Offer:
        """Returns the sequel of the longest known n-gram at the end of `ending`, with its reliability."""
        for length, (once, twice) in LOOKUP_RELIABILITY.items():
            if length <= len(ending) and ending[-length:] in self.sequels:
                token, is_repeated = self.sequels[ending[-length:]]
                return {token: twice if is_repeated else once}
        return {}


class _ParkedTable(NamedTuple):
    sequels: dict[Gram, tuple[int, bool]]

    def bytes(self) -> int:
        return _BYTES_PER_GRAM * len(self.sequels)


class _Row:
    def __init__(self, table: NGramTable, has_prediction: bool = False) -> None:
        self.table = table
        self.has_prediction = has_prediction  # Whether the table holds text from outside the conversation.
        self.endings: dict[Guess | None, Gram] = {}  # How the text would end after each guess of the last level.


class LookupProposer(Proposer[_Row]):
    name = "lookup"

    def open(self, row: int, start: RowStart) -> None:
        if start.uses_lookup:
            self.states[row] = _Row(NGramTable([*start.prediction, *start.text]), bool(start.prediction))

    def copy(self, row: int, start: RowStart, prefix: Prefix) -> None:
        """A row starts from the table of a trusted prefix, and adds only the rest of its text."""
        if not (start.uses_lookup and prefix.is_trusted and prefix.state) or start.prediction:
            self.open(row, start)
            return
        table = NGramTable(start.text[max(0, start.text_within(prefix.length) - LONGEST_GRAM) :])
        table.sequels = prefix.state.sequels | table.sequels
        self.states[row] = _Row(table)

    def park(self, row: int) -> _ParkedTable | None:
        state = self.states.get(row)
        return _ParkedTable(dict(state.table.sequels)) if state and not state.has_prediction else None

    def propose(self, drafts: Sequence[Draft]) -> list[list[Offer]]:
        return [self._offers(draft) if draft.row in self.states else draft.nothing for draft in drafts]

    def _offers(self, draft: Draft) -> list[Offer]:
        state = self.states[draft.row]
        if draft.depth:
            before = state.endings
            state.endings = {guess: (*before[guess.parent], guess.token)[-LONGEST_GRAM:] for guess in draft.level}
        else:
            state.endings = {draft.root: state.table.ending}
        return [state.table.offer_after(ending) for ending in state.endings.values()]

    def observe(self, row: int, outcome: Outcome) -> None:
        if row in self.states:
            self.states[row].table.extend(outcome.new_tokens)
