"""The source that guesses that the text will go on as it did the last time it ended like this."""

from .constants import LOOKUP_RELIABILITY
from .source import Outcome, Source
from .tree import Guess

_LONGEST = max(LOOKUP_RELIABILITY)


class Lookup(Source):
    """An index from the n-grams of a growing text to their sequels: the token that last followed each."""

    name = "lookup"

    def __init__(self, text: list[int]) -> None:
        self._ending: tuple[int, ...] = ()
        self.sequels: dict[tuple[int, ...], tuple[int, bool]] = {}
        # How the text would end after each guess of the last level.
        self._endings: dict[Guess | None, tuple[int, ...]] = {}
        self._extend(text)

    def offer(self, level: list[Guess], depth: int) -> list[dict[int, float]]:
        self._endings = {
            guess: (*self._endings[guess.parent], guess.token)[-_LONGEST:] if depth else self._ending for guess in level
        }
        return [self._sequel(ending) for ending in self._endings.values()]

    def advance(self, outcome: Outcome) -> None:
        self._extend(outcome.written)

    def _extend(self, tokens: list[int]) -> None:
        for token in tokens:
            for length in LOOKUP_RELIABILITY:
                if length <= len(self._ending):
                    gram = self._ending[-length:]
                    self.sequels[gram] = token, self.sequels.get(gram, (None,))[0] == token
            self._ending = (*self._ending, token)[-_LONGEST:]

    def _sequel(self, ending: tuple[int, ...]) -> dict[int, float]:
        """Returns the sequel of the longest known n-gram at the end of `ending`, with its reliability."""
        for length, reliability in LOOKUP_RELIABILITY.items():
            if length <= len(ending) and (found := self.sequels.get(ending[-length:])):
                return {found[0]: reliability[found[1]]}
        return {}
