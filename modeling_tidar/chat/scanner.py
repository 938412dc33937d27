"""Finds where an answer passes between reasoning, content and calls. The parser and the grammars both go by it."""

import enum
import re
from typing import NamedTuple

from .marks import (
    ANY_SPACE,
    NAME,
    compiled,
    count_shared,
    ends_with,
    pattern_of,
    split_after,
    starts_with_tag,
    words_of,
)
from .syntax import JSON, CallSyntax, Syntax


class Place(enum.Enum):
    """Where an answer is. It is at a `START` before its first part, and again once a part has been closed."""

    START = enum.auto()
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALLS = enum.auto()


class Found(NamedTuple):
    """A mark in a text, and the place that it `leads_to`. That is None if only more text can tell."""

    start: int
    end: int
    leads_to: Place | None


def _trigger(opening: str, calls: CallSyntax, other_marks: list[str]) -> str:
    """Returns the start of a call that is enough to tell it from the syntax's other marks, and from plain text."""
    words = words_of(opening)
    shared = max((count_shared(words, words_of(mark)) for mark in other_marks), default=0)
    # A tag that is not closed, such as "<function", may be the start of any word.
    telling = shared + (2 if shared < len(words) and re.fullmatch(r"<.*\w", words[shared]) else 1)
    if telling <= len(words) and starts_with_tag(opening):
        return split_after(opening, telling)[0]
    if shared < len(words) and opening in calls.only_at_start:
        return opening
    return opening + NAME + calls.heads[0] + ("{" if calls.arguments is JSON else "")


def _pattern_of_whole(mark: str) -> str:
    """A mark that ends with a word and white space is not the start of a longer word."""
    return pattern_of(mark) + (r"(?=\s)" if re.search(r"\w\s+\Z", mark) else "")


class Scanner:
    """Looks for the marks of one syntax. Where several start at one position, the first in its lists wins."""

    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax
        opening, closing = ([mark] for mark in syntax.reasoning) if syntax.reasoning else ([], [])
        at_start, anywhere = [], []
        if calls := syntax.calls:
            others = [*opening, *closing, *syntax.content_openings, *syntax.content_closings]
            triggers = {mark: _trigger(mark, calls, others) for mark in calls.openings}
            at_start = [(trigger, Place.CALLS) for trigger in triggers.values()]
            anywhere = [(triggers[mark], Place.CALLS) for mark in triggers if mark not in calls.only_at_start]
        marks = {
            Place.START: [
                *((mark, Place.REASONING) for mark in opening),
                *((mark, Place.CONTENT) for mark in syntax.content_openings),
                *at_start,
            ],
            Place.REASONING: [*((mark, Place.START) for mark in closing), *anywhere],
            Place.CONTENT: [*anywhere, *((mark, Place.START) for mark in syntax.content_closings)],
        }
        self._patterns = {
            place: [(compiled(_pattern_of_whole(mark)), leads_to) for mark, leads_to in listed]
            for place, listed in marks.items()
        }

    def place_after(self, prompt_end: str) -> Place:
        """Returns where the answer to a prompt begins."""
        reasoning = self.syntax.reasoning
        is_open = reasoning and ends_with(prompt_end, reasoning[0]) and not ends_with(prompt_end, reasoning[1])
        return Place.REASONING if is_open else Place.START

    def has_closed_reasoning(self, prompt_end: str) -> bool:
        """With channels, what closes reasoning only starts another message, as any prompt does."""
        reasoning = None if self.syntax.content_openings else self.syntax.reasoning
        return reasoning is not None and ends_with(prompt_end, reasoning[1])

    def find(self, text: str, place: Place, is_last: bool = False) -> Found:
        """Returns the next mark that counts in this place. Without one, it is empty and lies at the text's end."""
        if place is Place.START:
            return self._find_at_start(text, is_last)
        first = Found(len(text), len(text), None)
        for pattern, leads_to in self._patterns[place]:
            match = pattern.search(text, partial=not is_last)
            if match and not match.partial and place is Place.REASONING and leads_to is Place.START:
                return Found(match.start(), match.end(), leads_to)  # So any call before it was only a thought.
            if match and match.start() < first.start:
                first = Found(match.start(), match.end(), None if match.partial else leads_to)
        return first

    def _find_at_start(self, text: str, is_last: bool) -> Found:
        start = compiled(ANY_SPACE).match(text).end()
        if start == len(text) and not is_last:
            return Found(0, start, None)
        for pattern, leads_to in self._patterns[Place.START]:
            if match := pattern.match(text, start, partial=not is_last):
                return Found(0, match.end(), None) if match.partial else Found(start, match.end(), leads_to)
        return Found(0, 0, Place.CONTENT)
