"""Splits what a model writes into content, reasoning and tool calls."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from .dialects import REASONING_FIELDS


class Part(NamedTuple):
    """A piece of text, or a whole call with its tool's `name` and its arguments as JSON text.

    "unparsed" is content that was meant to be a call, with its markers.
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

    def end(self, is_cut: bool = False) -> Iterator[Part]:
        """Yields what was held back. If the answer `is_cut`, a call that is still open may lack arguments."""
        yield from ()


def held_back(parser: ResponseParser) -> str:
    """Ends a new parser, and returns the last text of its prefix that it had taken for the possible start of a mark."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        return "".join(event.get("text", "") for event in parser.finalize()[1])
    return ""


class TemplateParser(Parser):
    """Parses with the model's response template. From a call that cannot be parsed on, all text is content.

    So it is from the start of content that `is_json`, whose strings may spell the template's marks. What the
    parser has `held` back of the prompt is no part of the answer.
    """

    def __init__(self, parser: ResponseParser, trims: bool = True, is_json: bool = False, held: str = "") -> None:
        self._is_json, self._held = is_json, held
        self.trims = trims  # As `tokenizer.parse_response` does.
        self._parser: ResponseParser | None = parser
        self._is_in_call = False
        self._unparsed = ""  # What the parser has been fed, and has not yet handed back.
        for event in parser.initial_events:  # The prompt may have opened the reasoning.
            self._follow(event)

    def feed(self, text: str) -> Iterator[Part]:
        return self._parse(text, is_last=False)

    def end(self, is_cut: bool = False) -> Iterator[Part]:
        if is_cut and self._is_in_call:
            self._parser = None
        return self._parse("", is_last=True)

    def _parse(self, text: str, is_last: bool) -> Iterator[Part]:
        self._unparsed += text
        if self._parser is not None:
            try:
                for event in self._parser.finalize()[1] if is_last else self._parser.feed(text):
                    was_in_content = self.is_in_content
                    self._follow(event)
                    if self.is_in_content != was_in_content:
                        self._held = ""  # It was the start of a mark.
                    yield from self._parts(event)
                    if self._is_json and self.is_in_content and event.get("text", "").strip():
                        self._parser = None
                        break
            except (ValueError, KeyError, TypeError, RecursionError):
                self._parser, self.is_in_content = None, True
        if self._parser is None:
            yield Part("unparsed", self._unparsed)
            self._unparsed = ""

    def _follow(self, event: dict[str, Any]) -> None:
        is_aside = event["field"] in (*REASONING_FIELDS, "tool_calls")
        self.is_in_content = event["type"] == "region_close" or not is_aside
        self._is_in_call = not self.is_in_content and event["field"] == "tool_calls"

    def _parts(self, event: dict[str, Any]) -> Iterator[Part]:
        if event["type"] == "region_chunk" and event["field"] != "tool_calls":
            text, self._held = event["text"][len(self._held) :], self._held[len(event["text"]) :]
            yield Part("content" if self.is_in_content else "reasoning", text)
            self._unparsed = self._unparsed.partition(text)[2] if text else self._unparsed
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
