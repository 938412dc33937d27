"""Turns an answer's tokens into text as they come, and ends it at a stop string."""

from collections.abc import Collection, Sequence

from transformers import PreTrainedTokenizerBase

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# After this many tokens without a whole character at their end, the bytes are taken to be no text.
_MOST_WAITING = 32


class Text:
    """Gives out text once it is certain: its characters are whole, and it is not the start of a stop string.

    Args:
        tokenizer: Decodes.
        before: The tokens that the text continues, if any. They decide whether its first word has a space.
        stops: The text ends before the first of these.
        hidden: Tokens that give no text.

    Attributes:
        decoded: The number of characters so far.
        given: How many of them have been given out.
        is_stopped: Whether a stop string has come.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, before: list[int], stops: Sequence[str], hidden: Collection[int]
    ) -> None:
        self._tokenizer, self._stops, self._hidden = tokenizer, stops, hidden
        self.decoded, self.given, self.is_stopped = 0, 0, False
        self._waiting: list[int] = []
        self._held = ""
        # A character has at most four bytes, so one of these starts with a whole one.
        ends = (before[-count:] for count in range(1, 5))
        self._go_on_from(next((end for end in ends if not self._decode(end).startswith(_BROKEN)), []))

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _go_on_from(self, tokens: list[int]) -> None:
        self._context, self._known = tokens, len(self._decode(tokens))

    def add(self, token: int) -> str:
        """Returns the text that has become certain."""
        if token in self._hidden:
            return ""
        self._waiting.append(token)
        new = self._decode(self._context + self._waiting)[self._known :]
        if new.endswith(_BROKEN) and len(self._waiting) < _MOST_WAITING:
            return ""
        self._go_on_from(self._waiting)
        self._waiting = []
        return self._give(new, is_last=False)

    def end(self) -> str:
        """Returns what was held back."""
        if self.is_stopped:
            return ""
        return self._give(self._decode(self._context + self._waiting)[self._known :], is_last=True)

    def _give(self, new: str, is_last: bool) -> str:
        text, self.decoded = self._held + new, self.decoded + len(new)
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            end, self.is_stopped = min(found), True
        elif is_last or not self._stops:
            end = len(text)
        else:
            end = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in self._stops))
        self._held, self.given = text[end:], self.given + end
        return text[:end]
