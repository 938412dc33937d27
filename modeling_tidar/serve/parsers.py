"""Splits what a model writes into content, reasoning and tool calls."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Part(NamedTuple):
    """A piece of text, or a whole call with its tool's `name` and its arguments as JSON text.

    "unparsed" is content that was meant to be a call, with its markers.
    """

    kind: Literal["content", "unparsed", "reasoning", "call"]
    text: str
    name: str = ""


def call_opening(name: str) -> str:
    """Returns how a call starts that a grammar forces. Its arguments and a closing brace follow."""
    return f'{{"name": "{name}", "arguments": '


class Parser:
    """Takes all text as content.

    Attributes:
        trims: Whether content and reasoning are to lose the white space at their ends.
        is_in_content: Whether the model is outside its reasoning and its calls.
    """

    trims = False
    is_in_content = True

    def feed(self, text: str) -> Iterator[Part]:
        """Yields the parts that have become certain with this text."""
        yield Part("content", text)

    def end(self, is_whole: bool) -> Iterator[Part]:
        """Yields what was held back. An answer that was cut off is not `is_whole`."""
        yield from ()


class ForcedCallParser(Parser):
    """Parses the one call that a grammar has forced."""

    is_in_content = False
    _text = ""

    def feed(self, text: str) -> Iterator[Part]:
        self._text += text
        yield from ()

    def end(self, is_whole: bool) -> Iterator[Part]:
        if opening := re.match(r"\s*" + re.escape(call_opening("@")).replace("@", '([^"]+)'), self._text):
            yield Part("call", self._text[opening.end() : -1 if is_whole else None], opening[1])


class TemplateParser(Parser):
    """Parses with the model's response template. From a call that cannot be parsed on, all text is content."""

    trims = True  # As `tokenizer.parse_response` does.

    def __init__(self, parser: ResponseParser) -> None:
        self._parser: ResponseParser | None = parser
        self._unparsed = ""  # What the parser has been fed, and has not yet handed back.
        for event in parser.initial_events:  # The prompt may have opened the reasoning.
            self._follow(event)

    def feed(self, text: str) -> Iterator[Part]:
        return self._parse(text, is_last=False)

    def end(self, is_whole: bool) -> Iterator[Part]:
        return self._parse("", is_last=True)

    def _parse(self, text: str, is_last: bool) -> Iterator[Part]:
        self._unparsed += text
        if self._parser is not None:
            try:
                for event in self._parser.finalize()[1] if is_last else self._parser.feed(text):
                    self._follow(event)
                    yield from self._parts(event)
            except (ValueError, KeyError, TypeError, RecursionError):
                self._parser, self.is_in_content = None, True
        if self._parser is None:
            yield Part("unparsed", self._unparsed)
            self._unparsed = ""

    def _follow(self, event: dict[str, Any]) -> None:
        is_aside = event["field"] in (*_REASONING_FIELDS, "tool_calls")
        self.is_in_content = event["type"] == "region_close" or not is_aside

    def _parts(self, event: dict[str, Any]) -> Iterator[Part]:
        if event["type"] == "region_chunk" and event["field"] != "tool_calls":
            yield Part("content" if self.is_in_content else "reasoning", event["text"])
            self._unparsed = self._unparsed.partition(event["text"])[2]
        elif event["type"] == "region_close" and event["field"] == "tool_calls":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                yield _call(call["function"])
            self._unparsed = ""


def _call(function: dict[str, Any]) -> Part:
    name, arguments = function["name"], function.get("arguments", {})
    if not isinstance(name, str):
        raise TypeError("A tool's name is a text.")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    # JSON can spell half a character, which UTF-8 cannot.
    return Part("call", *(part.encode(errors="backslashreplace").decode() for part in (text, name)))
