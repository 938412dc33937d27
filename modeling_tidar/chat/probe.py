"""Renders sample chats with a chat template, to see what it makes of them."""

import contextlib
import functools
import itertools
import json
from typing import Any

from ..data.chats import Turn
from ..data.rendering import MARK, Template

# Words that no template holds, for the parts of a sample. The ids have the nine characters that Mistral demands.
QUESTION, CONTENT, THOUGHT = "Zq7Question", "Zq7Content", "Zq7Thought"
NAMES = ("zq7_first", "zq7_second")
IDS = ("Zq7idAAAA", "Zq7idBBBB")
KEYS = ("zq7_key_a", "zq7_key_b")
USER: Turn = {"role": "user", "content": QUESTION}
# The names under which templates look for a message's reasoning.
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")


def answer_with(content: str = "", *arguments: dict[str, Any], reasoning: str = "") -> Turn:
    """Returns a message from the assistant, with a call for each of `arguments`."""
    turn: Turn = {"role": "assistant", "content": content}
    if reasoning:
        turn["reasoning_content"] = reasoning
    if arguments:
        turn["tool_calls"] = [
            {"id": IDS[index], "type": "function", "function": {"name": NAMES[index], "arguments": members}}
            for index, members in enumerate(arguments)
        ]
    return turn


def result_with(content: str, index: int = 0) -> Turn:
    return {"role": "tool", "content": content, "tool_call_id": IDS[index], "name": NAMES[index]}


def tool_named(name: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": "A text."} for key in KEYS}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


class Probe:
    """Finds out in which shape one template takes an assistant's message, and renders samples in that shape.

    Attributes:
        source: The template's text.
        tools: The tools of the samples, if the template takes them.
        shows_calls: Whether it shows an assistant's tool calls.
    """

    def __init__(self, template: Template) -> None:
        self.template = template
        source = template.tokenizer.chat_template or ""
        self.source: str = "".join(source.values()) if isinstance(source, dict) else source
        self._reasoning_field = _REASONING_FIELDS[0]
        self._needs_reasoning = False
        self._arguments_as_text = False
        self._no_content: str | None = ""
        tools = list(map(tool_named, NAMES))
        self.tools = tools if self.shows([USER], tools, QUESTION) else None
        self._needs_reasoning = not self.shows([USER, answer_with(MARK), USER])
        self.shows_calls = self._find_shape_of_calls()
        self._find_reasoning_field()

    def _find_shape_of_calls(self) -> bool:
        """Templates differ on whether arguments are a text, and on whether a message without content has None."""
        arguments, shapes = {KEYS[0]: "a"}, []
        for shape in itertools.product((False, True), ("", None)):
            self._arguments_as_text, self._no_content = shape
            with contextlib.suppress(ValueError):
                if NAMES[0] in (text := self.after_question([answer_with("", arguments)])):
                    shapes.append((repr(arguments) in text, shape))  # One that prints a dict as it is expects a text.
        self._arguments_as_text, self._no_content = min(shapes, key=lambda one: one[0])[1] if shapes else (False, "")
        return bool(shapes)

    def _find_reasoning_field(self) -> None:
        samples = [answer_with(CONTENT, reasoning=THOUGHT), answer_with("", {}, reasoning=THOUGHT)]
        for sample, name in itertools.product(samples, _REASONING_FIELDS):
            self._reasoning_field = name
            with contextlib.suppress(ValueError):
                if THOUGHT in self.after_question([sample], thinks=True):
                    return
        self._reasoning_field = _REASONING_FIELDS[0]

    def shaped(self, turn: Turn) -> Turn:
        """Returns a message as the template takes it."""
        if turn["role"] != "assistant":
            return turn
        turn = dict(turn)
        if "reasoning_content" in turn or self._needs_reasoning:
            turn[self._reasoning_field] = turn.pop("reasoning_content", "")
        if "tool_calls" in turn:
            turn["content"] = turn["content"] or self._no_content
            turn["tool_calls"] = list(map(self._shaped_call, turn["tool_calls"]))
        return turn

    def _shaped_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self._arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    @functools.cached_property
    def _thinking(self) -> Template:
        return self.template.having(enable_thinking=True)

    def after_question(self, answers: list[Turn], thinks: bool = False) -> str:
        """Returns what follows the user's question: these answers or, without any, the generation prompt."""
        template = self._thinking if thinks else self.template
        text = template.render_unescaped([USER, *map(self.shaped, answers)], self.tools, opens=not answers)
        return text.rpartition(QUESTION)[2]

    def prompt(self, turns: list[Turn], tools: list[Any] | None = None) -> str:
        """Returns the prompt for a chat, or nothing if the template refuses it."""
        with contextlib.suppress(ValueError):
            return self.template.render_unescaped(list(map(self.shaped, turns)), tools, opens=True)
        return ""

    def shows(self, turns: list[Turn], tools: list[Any] | None = None, *words: str) -> bool:
        """Whether the template takes a chat, and shows these words of it, or else the `MARK`."""
        prompt = self.prompt(turns, tools)
        return all(word in prompt for word in words or [MARK])
