"""Splits what a model writes into content, reasoning and tool calls."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from .call_reader import Call, Unfinished, read_calls
from .scanner import Found, Place, Scanner
from .schemas import Schema

# Text that is held back is read again only once it has grown by this factor, so a long call takes linear time.
_GROWTH = 1.05
# Tells whether a request allows some calls, given as texts that each reach from an opening to its closing.
CallCheck = Callable[[list[str]], bool]


class Part(NamedTuple):
    """A piece of text, or a whole call with its tool's `name` and its arguments as JSON text.

    "unparsed" is content that keeps its special tokens: JSON, or what was meant to be a call.
    """

    kind: Literal["content", "unparsed", "reasoning", "call"]
    text: str
    name: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        """A call's, as an object. Any other text that the model gave becomes the value of "input"."""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(self.text), dict):
                return parsed
        return {"input": self.text}


def call_part(name: Any, arguments: Any) -> Part:
    if not isinstance(name, str):
        raise TypeError("A tool's name is a text.")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    # JSON can spell half a character, which UTF-8 cannot.
    return Part("call", *(part.encode(errors="backslashreplace").decode() for part in (text, name)))


class Parser:
    """Takes all text as content.

    Attributes:
        trims: Whether content and reasoning are to lose the white space at their ends.
        place: Where the answer is.
    """

    trims = False
    place = Place.CONTENT

    @property
    def is_in_content(self) -> bool:
        """Whether the model is outside its reasoning and its calls."""
        return self.place in (Place.START, Place.CONTENT)

    def feed(self, text: str) -> Iterator[Part]:
        """Yields the parts that have become certain with this text."""
        yield Part("content", text)

    def end(self, is_cut: bool = False) -> Iterator[Part]:
        """Yields what was held back. If the answer `is_cut`, a call that is still open may lack arguments."""
        yield from ()


class SyntaxParser(Parser):
    """Parses by a syntax. What starts like a call and is none stays text.

    Args:
        scanner: Has the syntax.
        tools: The parameters of each tool, by its name.
        place: Where the prompt has left the answer.
        begun: The start of the answer, if the prompt ends with that.
        is_json: Whether the content is JSON, whose strings may spell the syntax's marks.
        allows: Checks the calls that end unclosed reasoning, since no grammar has held those.
    """

    def __init__(
        self,
        scanner: Scanner,
        tools: Mapping[str, Schema],
        place: Place,
        begun: str = "",
        is_json: bool = False,
        allows: CallCheck | None = None,
    ) -> None:
        self._allows, self._is_cut = allows, False
        self._scanner, self._tools, self._is_json = scanner, tools, is_json
        self.place = place
        self.trims = not begun
        self._held = begun
        self._held_at_last_reading = 0
        self._held_of_prompt = 0  # So many characters at the start of what is held are not the model's.
        self._is_in_call = False
        for _ in self._parse(is_last=False):
            pass
        self._held_of_prompt = len(self._held)

    @property
    def is_in_content(self) -> bool:
        return super().is_in_content and not self._is_in_call

    def feed(self, text: str) -> Iterator[Part]:
        self._held += text
        if len(self._held) >= self._held_at_last_reading * _GROWTH:
            yield from self._parse(is_last=False)
            self._held_at_last_reading = len(self._held)

    def end(self, is_cut: bool = False) -> Iterator[Part]:
        self._is_cut = is_cut
        yield from self._parse(is_last=True)

    def _parse(self, is_last: bool) -> Iterator[Part]:
        while self._held:
            if self._is_json and self.place is Place.CONTENT:
                yield Part("unparsed", self._take(len(self._held)))
                return
            mark = self._scanner.find(self._held, self.place, is_last)
            if mark.start:
                yield Part("reasoning" if self.place is Place.REASONING else "content", self._take(mark.start))
            self._is_in_call = mark.leads_to is Place.CALLS
            if mark.leads_to is None:
                return
            if mark.leads_to is not Place.CALLS:
                self._take(mark.end - mark.start)
                self.place = mark.leads_to
                continue
            try:
                yield from self._calls_or_text(mark, is_last)
            except Unfinished:
                return
            self._is_in_call = False

    def _take(self, length: int) -> str:
        text, self._held = self._held[self._held_of_prompt : length], self._held[length:]
        self._held_of_prompt = max(0, self._held_of_prompt - length)
        return text

    def _calls_or_text(self, trigger: Found, is_last: bool) -> list[Part]:
        is_reasoning = self.place is Place.REASONING
        try:
            calls, length = self._last_calls(is_last) if is_reasoning else self._calls_at(0, is_last)
        except (ValueError, RecursionError):
            if is_reasoning:
                return [Part("reasoning", self._take(trigger.end - trigger.start))]
            self.place = Place.CONTENT
            return [Part("unparsed", self._take(len(self._held) if is_last else trigger.end - trigger.start))]
        self._take(length)
        self.place = Place.START if self._is_json else Place.CONTENT
        return [call_part(*call) for call in calls]

    def _calls_at(self, start: int, is_last: bool) -> tuple[list[Call], int]:
        syntax = self._scanner.syntax.calls
        assert syntax is not None
        calls, length = read_calls(self._held[start:], syntax, self._tools, is_last)
        return calls, start + length

    def _last_calls(self, is_last: bool) -> tuple[list[Call], int]:
        """Reads calls within reasoning. They count only if they are valid, and the model ends its answer with them."""
        calls, texts, end = list[Call](), list[str](), 0
        while self._held[end:].strip():
            start = end
            more, end = self._calls_at(start, is_last)
            calls += more
            texts.append(self._held[start:end])
        if not is_last:
            raise Unfinished
        if self._is_cut or (self._allows and not self._allows(texts)):
            raise ValueError("These calls are only a thought.")
        return calls, end
