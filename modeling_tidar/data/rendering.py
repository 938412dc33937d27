"""Renders a chat with a tokenizer's template, and finds out what the template leaves out."""

import contextlib
import copy
import inspect
import itertools
import json
from typing import Any, Self

import jinja2
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from .chats import Chat, Turn
from .encoding import ChatEncoder, Messages
from .parts import as_parts, image_numbers

# Stands for a message's content, to find where a template puts it.
MARK = "Zq7Mark7qZ"


def _with_calls_as(turn: Turn, no_content: str | None, as_text: bool) -> Turn:
    if "tool_calls" not in turn:
        return turn
    calls = [call | {"function": dict(call["function"])} for call in turn["tool_calls"]]
    for function in (call["function"] for call in calls):
        if as_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return turn | {"content": turn["content"] or no_content, "tool_calls": calls}


def _renamed(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"name": MARK}}


def is_continued(turns: Messages) -> bool:
    """Whether a chat ends with the start of its answer."""
    return (
        bool(turns)
        and turns[-1]["role"] == "assistant"
        and bool(turns[-1]["content"])
        and "tool_calls" not in turns[-1]
    )


class Template:
    """A tokenizer's chat template, with the `variables` that it is given besides the chat."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, **variables: Any) -> None:
        self.tokenizer, self.variables, self.encoder = tokenizer, variables, ChatEncoder(tokenizer)
        # Some templates of models that read images show a message's text only if it comes in a list of parts.
        self._needs_parts = not self._shows(MARK) and self._shows(as_parts(MARK))

    def _shows(self, content: Any) -> bool:
        with contextlib.suppress(jinja2.TemplateError, TypeError, LookupError, AttributeError, ValueError):
            return MARK in self.tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        return False

    def _shaped(self, turn: Turn) -> Turn:
        if isinstance(turn["content"], str) and (self._needs_parts or image_numbers([turn])):
            return turn | {"content": as_parts(turn["content"])}
        return turn

    def having(self, /, **variables: Any) -> Self:
        """Returns a copy with more variables. Refuses a name that would change how the template is run."""
        taken = {*inspect.signature(self.tokenizer.apply_chat_template).parameters, "messages", "self"} - {"documents"}
        taken |= {*inspect.signature(render_jinja_template).parameters, *self.tokenizer.special_tokens_map} - {
            "documents"
        }
        for name in sorted(taken & variables.keys()):
            raise ValueError(f"{name!r} is no variable that a chat template may be given.")
        twin = copy.copy(self)
        twin.variables = self.variables | variables
        return twin

    def render(self, turns: list[Turn], tools: list[Any] | None, opens: bool = False) -> str:
        """Returns the text of a chat, escaped for `encoder.encode`. If it `opens`, it ends with an answer's start."""

        def text_of(messages: Messages, given: Any) -> str:
            twin = copy.copy(self)
            twin.variables = given[1]
            return twin.render_unescaped(messages, given[0], opens)

        return self.encoder.render(text_of, turns, [tools, self.variables])

    def render_unescaped(self, turns: Messages, tools: list[Any] | None, opens: bool) -> str:
        """Returns the text of a chat as the template writes it. It is for measuring, and is not safe to tokenize."""
        tokenizer = self.tokenizer
        options: dict[str, Any] = self.variables | {"add_generation_prompt": opens}
        if opens and is_continued(turns):
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        turns = list(map(self._shaped, turns))
        try:
            # `apply_chat_template` drops a content of None, and R1's template shows a call only beside one.
            if any(turn["content"] is None for turn in turns):
                options |= {"chat_template": tokenizer.get_chat_template(None, tools), **tokenizer.special_tokens_map}
                return render_jinja_template([turns], tools, **options)[0][0]
            return str(tokenizer.apply_chat_template(turns, tools, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"the chat template refuses it: {error}") from error

    def text_to_measure(self, turns: list[Turn], tools: list[Any] | None) -> str:
        """Returns the text of a prompt, escaped only if the template takes it in no other way."""
        try:
            return self.render_unescaped(turns, tools, opens=True)
        except ValueError:
            return self.render(turns, tools, opens=True)

    def prompt(self, turns: list[Turn], tools: list[Any] | None) -> list[int]:
        """Returns the tokens that ask for the next answer."""
        return self.encoder.encode(self.render(turns, tools, opens=True))

    def showing_calls(self, chat: Chat) -> list[Turn] | None:
        """Returns the turns with their tool calls in a form that the template shows, if there is one.

        Templates differ on whether a call's message has None as content, and whether its arguments are a text.
        """
        last = max(index for index, turn in enumerate(chat.turns) if "tool_calls" in turn)
        for as_text, no_content in itertools.product((False, True), ("", None)):
            turns = [_with_calls_as(turn, no_content, as_text) for turn in chat.turns]
            with contextlib.suppress(ValueError):
                marked = turns[last] | {"tool_calls": [_renamed(call) for call in turns[last]["tool_calls"]]}
                if MARK in self.render([*turns[:last], marked], chat.tools):
                    return turns
        self.render(chat.turns[: last + 1], chat.tools)  # Raises if the template has said why.
        return None

    def shows_tools(self, turns: list[Turn], tools: list[Any]) -> bool:
        return self.render(turns, tools, True) != self.render(turns, None, True)

    def shows_role(self, turns: list[Turn], tools: list[Any] | None, role: str) -> bool:
        marked = [turn | {"content": MARK} if turn["role"] == role else turn for turn in turns]
        return MARK in self.render(marked, tools, True)
