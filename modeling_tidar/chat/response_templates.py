"""Parses with one of Transformers' response templates, for a tokenizer or a user that brings one."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from .known import json_between
from .parsers import Parser, Part, call_part
from .scanner import Place
from .schemas import Schema, choices_for_arguments
from .syntax import CallSyntax

ResponseTemplate = dict[str, Any]
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_PARSE_ERRORS = (ValueError, KeyError, TypeError, RecursionError)


def _plain_marks(rule: Mapping[str, Any]) -> tuple[str, str] | None:
    opening, closing = rule.get("open"), rule.get("close")
    return (opening, closing) if isinstance(opening, str) and isinstance(closing, str) else None


def reasoning_in(template: ResponseTemplate) -> tuple[str, str] | None:
    """Returns what opens and closes reasoning, if those are plain texts and more than white space."""
    fields = template["fields"]
    marks = next((_plain_marks(fields[name]) for name in _REASONING_FIELDS if name in fields), None)
    return marks if marks and all(map(str.strip, marks)) else None


def reads(template: ResponseTemplate, calls: CallSyntax) -> bool:
    """Whether a response template reads a call in this syntax."""
    sample = {"name": "a", "arguments": {"b": "c"}}
    try:
        parser = ResponseParser(template, prefix="")
        parser.feed(calls.write([sample]))
        found = parser.finalize()[0]["tool_calls"][0]
        return bool((found[0] if isinstance(found, list) else found)["function"] == sample)
    except (ValueError, LookupError, TypeError):
        return False


def calls_in(template: ResponseTemplate, likely: CallSyntax | None) -> CallSyntax | None:
    """Returns a syntax that a response template is seen to read: the `likely` one, or JSON between its marks."""
    marks = _plain_marks(template["fields"].get("tool_calls", {}))
    candidates = [likely, json_between(*marks) if marks else None]
    return next((calls for calls in candidates if calls and reads(template, calls)), None)


def _with_plain_types(name: str, parameters: Schema) -> dict[str, Any]:
    """Returns a tool for Transformers' parser, which casts an argument by its `type` and follows no reference."""
    keys = parameters["properties"] if isinstance(parameters.get("properties"), dict) else {}
    properties = {
        key: {"anyOf": [{"type": choice["type"]} for choice in choices]}
        for key, choices in choices_for_arguments(parameters, keys).items()
    }
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def _held_back(parser: ResponseParser) -> str:
    """Ends a new parser, and returns the last text of its prefix that it had taken for the possible start of a mark."""
    with contextlib.suppress(*_PARSE_ERRORS):
        return "".join(event.get("text", "") for event in parser.finalize()[1])
    return ""


class TemplateParser(Parser):
    """From a call that cannot be parsed on, all text is content.

    So it is from the start of content that `is_json`, whose strings may spell the template's marks. If the answer
    `is_begun`, the `prompt` ends with its start.
    """

    def __init__(
        self, template: ResponseTemplate, prompt: str, tools: Mapping[str, Schema], is_begun: bool, is_json: bool
    ) -> None:
        # Where no tool is offered, what looks like a call is text.
        fields = {name: rule for name, rule in template["fields"].items() if tools or name != "tool_calls"}
        template = template | {"fields": fields}
        typed: list[Any] = [_with_plain_types(*tool) for tool in tools.items()]
        parser = ResponseParser(template, prompt, tools=typed)
        self._parser: ResponseParser | None = parser
        self._held = _held_back(ResponseParser(template, prompt, tools=typed)) if is_begun else ""
        self._is_json = is_json
        self._unparsed = ""  # What the parser has been fed, and has not yet handed back.
        self.trims = not is_begun  # As `tokenizer.parse_response` does.
        self.place = Place.CONTENT if is_begun else Place.START
        for event in parser.initial_events:  # The prompt may have opened the reasoning.
            self._follow(event)

    def feed(self, text: str) -> Iterator[Part]:
        return self._parse(text, is_last=False)

    def end(self, is_cut: bool = False) -> Iterator[Part]:
        if is_cut and self.place is Place.CALLS:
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
            except _PARSE_ERRORS:
                self._parser = None
                self.place = Place.CONTENT
        if self._parser is None:
            yield Part("unparsed", self._unparsed)
            self._unparsed = ""

    def _follow(self, event: dict[str, Any]) -> None:
        if event["type"] == "region_close":
            self.place = Place.START
        elif event["field"] in _REASONING_FIELDS:
            self.place = Place.REASONING
        elif event["field"] == "tool_calls":
            self.place = Place.CALLS
        elif self.place is not Place.START:
            self.place = Place.CONTENT

    def _parts(self, event: dict[str, Any]) -> Iterator[Part]:
        if event["type"] == "region_chunk" and event["field"] != "tool_calls":
            text, self._held = event["text"][len(self._held) :], self._held[len(event["text"]) :]
            yield Part("content" if self.is_in_content else "reasoning", text)
            self._unparsed = self._unparsed.partition(text)[2] if text else self._unparsed
        elif event["type"] == "region_close" and event["field"] == "tool_calls":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                yield call_part(call["function"]["name"], call["function"].get("arguments", {}))
            self._unparsed = ""
