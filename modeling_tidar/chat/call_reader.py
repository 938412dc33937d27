"""Reads tool calls from a model's text, by their syntax."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import regex

from .marks import ANY_SPACE, NAME, compiled, pattern_of, words_of
from .schemas import KINDS, Schema, choices_for_arguments, kind_in, kind_of
from .syntax import ESCAPING_QUOTES, JSON, CallSyntax, Members

# A tool's name, and its arguments.
Call = tuple[str, dict[str, Any]]
LITERALS = {"false": False, "true": True, "null": None, "False": False, "True": True, "None": None}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "/": "/", "\\": "\\", '"': '"', "'": "'"}


class Unfinished(Exception):
    """The text ends within what may yet become a call."""


def _unescaped(text: str) -> str:
    """Reads the escapes of JSON and of Python."""

    def meaning(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])

    halves = _ESCAPE.sub(meaning, text)
    return halves.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


class _Cursor:
    """Reads on from a position in a text. It raises `ValueError` where that departs from the syntax."""

    def __init__(self, text: str, is_last: bool) -> None:
        self.text, self.position, self._is_last = text, 0, is_last

    def take(self, pattern: str) -> regex.Match[str] | None:
        """Goes past a regex, if the text goes on with it."""
        match = compiled(pattern).match(self.text, self.position, partial=not self._is_last)
        if match and match.partial:
            raise Unfinished
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str) -> regex.Match[str]:
        if match := self.take(pattern):
            return match
        raise ValueError(f"{self.text[self.position :][:40]!r} departs from the syntax.")

    def take_mark(self, *spellings: str) -> regex.Match[str] | None:
        """Goes past the longest of a mark's spellings that the text goes on with, after any white space."""
        for mark in sorted(spellings, key=lambda mark: -len(words_of(mark))):
            if match := self.take(ANY_SPACE + pattern_of(mark) if mark.strip() else ""):
                return match
        return None

    def expect_mark(self, *spellings: str) -> regex.Match[str]:
        return self.take_mark(*spellings) or self.expect("(?!)")

    def value(self, style: Members) -> Any:
        """Reads a value as JSON or Python spells it, or with the style's tag for a quote."""
        if (string := self._string(style)) is not None:
            return string
        if self.take_mark("{"):
            return self.nested_members(style)
        if self.take_mark("["):
            items: list[Any] = []
            while not self.take_mark("]"):
                if items:
                    self.expect_mark(",")
                items.append(self.value(style))
            return items
        word = self.expect(ANY_SPACE + r"([-+.\w]++)(?=.)")[1]
        if word in LITERALS:
            return LITERALS[word]
        if isinstance(number := json.loads(word), float) and not math.isfinite(number):
            raise ValueError(f"{word} is no number in JSON.")
        return number

    def _string(self, style: Members) -> str | None:
        if style.quote_tag and self.take_mark(style.quote_tag):
            return self.expect("(.*?)" + re.escape(style.quote_tag))[1]
        for quote in ESCAPING_QUOTES:
            if self.take_mark(quote):
                return _unescaped(self.expect(rf"((?:[^{quote}\\]++|\\.)*+){quote}")[1])
        return None

    def members(self, style: Members, read_member: Callable[[], tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while True:
            opening = style.separator + style.before_key if members else style.before_key
            # A bare string ends only with the mark that follows it. So where the schema needs the other of the two
            # marks there, a grammar can only add that one.
            is_lenient = bool(members) and not style.quote
            if self.take_mark(style.end):
                if not (is_lenient and self.take_mark(opening)):
                    return members
            else:
                self.expect_mark(opening)
                if is_lenient and self.take_mark(style.end):
                    return members
            key, value = read_member()
            members[key] = value
            self.expect_mark(style.after_value)

    def nested_members(self, style: Members) -> dict[str, Any]:
        """Reads an object after its `{`."""
        return self.members(style.nested, lambda: self._nested_member(style))

    def _nested_member(self, style: Members) -> tuple[str, Any]:
        key = self._string(style)
        if key is None:
            key = self._bare_key(style.nested)
        self.expect_mark(":")
        return key, self.value(style)

    def _bare_key(self, style: Members) -> str:
        """Reads up to what stands before a value. A key may hold that too, where no value follows it."""
        befores = dict.fromkeys(pattern_of(style.before(kind)) for kind in KINDS)
        value_start = ""
        if style.quote:
            value_start = rf"""{ANY_SPACE}(?:[-0-9\[{{"']|{re.escape(style.quote)}|(?:{"|".join(LITERALS)})\W)"""
        return self.expect(rf"{ANY_SPACE}([^\n]+?)(?={ANY_SPACE}(?:{'|'.join(befores)}){value_start})")[1]

    def argument(self, style: Members, parameters: Schema) -> tuple[str, Any]:
        """Reads a member of arguments that are no JSON object."""
        key = self._bare_key(style)
        before = self.expect_mark(*map(style.before, KINDS))[0]
        if style.quote:
            return key, self.value(style)
        kinds = [kind for kind in KINDS if words_of(style.before(kind)) == words_of(before)]
        choices = [choice for choice in choices_for_arguments(parameters, [key])[key] if kind_in(choice) in kinds]
        if "string" not in ([kind_in(choice) for choice in choices] or kinds):
            return key, self.value(style)
        return key, _meaning(self._bare_string(style), choices, style)

    def _bare_string(self, style: Members) -> str:
        start = self.position
        end = compiled("|".join(style.string_ends)).search(self.text, start)
        if end is None:
            raise ValueError("A string has no end.") if self._is_last else Unfinished
        self.position = end.start()
        return self.text[start : end.start()].removeprefix(style.padding[0]).removesuffix(style.padding[1])


def _meaning(text: str, choices: Iterable[Schema], style: Members) -> Any:
    """Returns the value that a bare text spells. It is a string, unless the schema allows another reading."""
    opening, closing = style.wrapper
    if opening and text.startswith(opening) and text.endswith(closing):
        return text[len(opening) : -len(closing)]
    others = [choice for choice in choices if choice["type"] != "string"]
    if not others or any(text in choice.get("enum", ()) for choice in choices):
        return text
    with contextlib.suppress(ValueError, RecursionError):
        cursor = _Cursor(text + " ", is_last=True)
        value = cursor.value(style)
        for choice in others:
            is_of_type = type(value) is int if choice["type"] == "integer" else kind_of(value) == choice["type"]
            if is_of_type and value in choice.get("enum", [value]) and not text[cursor.position :].strip():
                return value
    return text


def read_calls(text: str, syntax: CallSyntax, tools: Mapping[str, Schema], is_last: bool) -> tuple[list[Call], int]:
    """Returns the calls between the opening that a text starts with and its closing, and where that ends.

    Args:
        text: What the model has written from the opening on.
        syntax: The model's.
        tools: The parameters of each tool, by its name.
        is_last: Whether no more text will come. If more may, and only that can tell, this raises `Unfinished`.

    Raises:
        ValueError: The text holds no such calls.
    """
    cursor, style, calls = _Cursor(text, is_last), syntax.arguments, list[Call]()

    def up_to_arguments(starts: Iterable[str]) -> list[str]:
        return [start + NAME + head for start in starts for head in syntax.heads]

    joints = [] if syntax.are_separate else up_to_arguments(syntax.joints)
    start: regex.Match[str] | None = cursor.expect_mark(*up_to_arguments(syntax.openings))
    while start:
        name = start.captures("name")[0]
        if name not in tools:
            raise ValueError(f"There is no tool {name!r}.")
        if style is JSON:
            cursor.expect_mark("{")
            calls.append((name, cursor.nested_members(JSON)))
        else:
            calls.append((name, cursor.members(style, functools.partial(cursor.argument, style, tools[name]))))
        start = cursor.take_mark(*joints)
    cursor.expect_mark(*syntax.closings)
    return calls, cursor.position
