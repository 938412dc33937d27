"""Turns an answer's tokens into text as they come, and ends it at a stop string."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_BROKEN = "\N{REPLACEMENT CHARACTER}"
# After this many tokens without a whole character at their end, the bytes are taken to be no text.
_MAX_PENDING = 32


class Detokenizer:
    """Decodes token by token, and holds back a character until it is whole.

    `tokenizers.decoders.DecodeStream` cannot take its place: it raises where a byte-fallback token breaks a character,
    as a model may at any time, and it takes no tokenizer that is written in Python.

    Args:
        tokenizer: The model's.
        before: The tokens that the text continues, if any. They decide whether its first word has a space.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, before: list[int]) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []
        # A character has at most four bytes, so one of these starts with a whole one.
        ends = (before[-count:] for count in range(1, 5))
        self._continue_after(next((end for end in ends if not self._decode(end).startswith(_BROKEN)), []))

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _continue_after(self, tokens: list[int]) -> None:
        self._context, self._context_length = tokens, len(self._decode(tokens))

    def add(self, token: int) -> str:
        """Returns the characters that this token completes."""
        self._pending.append(token)
        text = self.pending_text()
        if text.endswith(_BROKEN) and len(self._pending) < _MAX_PENDING:
            return ""
        self._continue_after(self._pending)
        self._pending = []
        return text

    def pending_text(self) -> str:
        """Returns the text of the tokens that are held back."""
        return self._decode(self._context + self._pending)[self._context_length :]


class TextFilter:
    """Passes text on up to the first of `stops`, and holds back what may be the start of one.

    If it `trims`, the white space at both ends of the whole text is dropped.

    Attributes:
        received: The number of characters so far, hidden ones aside.
        released: How many of those are certain to precede any stop string.
        stop: The stop string that has come, if any has.
    """

    def __init__(self, stops: Sequence[str] = (), trims: bool = False) -> None:
        self._stops, self._trims = stops, trims
        self.received, self.released, self.stop = 0, 0, ""
        self._held = ""
        self._shown: list[str] = []  # For each character that is held, itself, or nothing if it is hidden.
        self._trailing_space = ""

    def add(self, text: str, is_hidden: bool = False, is_last: bool = False) -> str:
        """Returns the text that has become certain. Text that `is_hidden` can match a stop string, and is not shown."""
        if self.stop:
            return ""
        if self._trims and not self.received:
            text = text.lstrip()
        self.received += 0 if is_hidden else len(text)
        self._shown += [""] * len(text) if is_hidden else text
        text = self._held + text
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            end, self.stop = min(found)
        elif is_last or not self._stops:
            end = len(text)
        else:
            end = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = "".join(self._shown[:end])
        self._held, self._shown, self.released = text[end:], self._shown[end:], self.released + len(certain)
        return self._trimmed(certain) if self._trims else certain

    def _trimmed(self, text: str) -> str:
        text = self._trailing_space + text
        self._trailing_space = text[len(text.rstrip()) :]
        return text.rstrip()
