"""Guesses that the text will go on as it did the last time it ended like this."""

# For each length of n-gram, longest first: how often its last sequel comes again, when that sequel has followed it
# once, and when it has followed it twice running. `Row` corrects these by what happens in a call.
_RELIABILITY = {8: (0.8, 0.92), 5: (0.62, 0.85), 3: (0.48, 0.75), 2: (0.33, 0.62), 1: (0.15, 0.42)}
CONTEXT = max(_RELIABILITY)


class Lookup:
    """An index from the n-grams of a growing text to the token that last followed each."""

    def __init__(self) -> None:
        self.ending: tuple[int, ...] = ()
        self._sequels: dict[tuple[int, ...], tuple[int, bool]] = {}

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            for length in _RELIABILITY:
                if length <= len(self.ending):
                    gram = self.ending[-length:]
                    self._sequels[gram] = token, self._sequels.get(gram, (None,))[0] == token
            self.ending = (*self.ending, token)[-CONTEXT:]

    def sequel(self, ending: tuple[int, ...]) -> tuple[int, float] | None:
        """Returns the token that followed the longest known n-gram at the end of `ending`, and its reliability."""
        for length, reliability in _RELIABILITY.items():
            if length <= len(ending) and (found := self._sequels.get(ending[-length:])):
                return found[0], reliability[found[1]]
        return None
