"""Splits the text of an answer into its content, its reasoning and its tool calls."""

import json
import re
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from .delta import Call, Delta

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def call_opening(name: str) -> str:
    """Returns how a call starts that a grammar forces. Its arguments and a closing brace follow."""
    return f'{{"name": "{name}", "arguments": '


class Reader:
    """Takes all text as content.

    Attributes:
        calls: The number of tool calls so far.
        is_done: Whether the answer is to end here.
    """

    sees_special_tokens = False
    calls = 0
    is_done = False

    def feed(self, text: str, delta: Delta) -> None:
        delta.content += text

    def end(self, delta: Delta, is_whole: bool) -> None:
        """Adds what was held back. An answer that was cut off is not `is_whole`."""


class ForcedCallReader(Reader):
    """Reads the one call that a grammar has forced."""

    _text = ""

    def feed(self, text: str, delta: Delta) -> None:
        self._text += text

    def end(self, delta: Delta, is_whole: bool) -> None:
        if opening := re.match(r"\s*" + re.escape(call_opening("@")).replace("@", '([^"]+)'), self._text):
            self.calls = 1
            delta.calls.append(Call(0, opening[1], self._text[opening.end() : -1 if is_whole else None]))


class ParsingReader(Reader):
    """Reads with the model's response template. From a call that cannot be parsed on, all text is content.

    Content and reasoning lose the white space at their ends, as in `tokenizer.parse_response`.
    """

    sees_special_tokens = True

    def __init__(self, parser: ResponseParser, one_call: bool) -> None:
        self._parser: ResponseParser | None = parser
        self._one_call = one_call
        self._unparsed = ""  # What the parser has been fed, and has not yet handed back.
        self._spaces: dict[str, str] = {}  # For each field that has begun, the white space at its end.

    def feed(self, text: str, delta: Delta) -> None:
        self._parse(text, delta, is_last=False)

    def end(self, delta: Delta, is_whole: bool) -> None:
        self._parse("", delta, is_last=True)

    def _parse(self, text: str, delta: Delta, is_last: bool) -> None:
        self._unparsed += text
        if self._parser is not None and not self.is_done:
            try:
                for event in self._parser.finalize()[1] if is_last else self._parser.feed(text):
                    self._take(event, delta)
            except (ValueError, KeyError, TypeError):
                self._parser = None
        if self._parser is None:
            self._write("content", self._unparsed, delta)
            self._unparsed = ""

    def _take(self, event: dict[str, Any], delta: Delta) -> None:
        if event["type"] == "region_chunk" and event["field"] != "tool_calls":
            self._write("reasoning" if event["field"] in _REASONING_FIELDS else "content", event["text"], delta)
            self._unparsed = self._unparsed.partition(event["text"])[2]
        elif event["type"] == "region_close" and event["field"] == "tool_calls":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                self._call(call["function"], delta)
            self._unparsed = ""

    def _write(self, field: str, text: str, delta: Delta) -> None:
        if text := self._spaces[field] + text if field in self._spaces else text.lstrip():
            setattr(delta, field, getattr(delta, field) + text.rstrip())
            self._spaces[field] = text[len(text.rstrip()) :]

    def _call(self, function: dict[str, Any], delta: Delta) -> None:
        name, arguments = function["name"], function.get("arguments", {})
        if not isinstance(name, str):
            raise TypeError("A tool's name is a text.")
        if not self.is_done:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            # JSON can spell half a character, which UTF-8 cannot.
            delta.calls.append(
                Call(self.calls, *(own.encode(errors="backslashreplace").decode() for own in (name, text)))
            )
            self.calls, self.is_done = self.calls + 1, self._one_call
