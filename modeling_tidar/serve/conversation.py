"""Puts a chat with tools into a form of which a model's chat template leaves nothing out."""

import contextlib
import functools
import json
from typing import Any

from ..data.chats import Chat, Turn
from ..data.rendering import MARK, Template
from .dialects import PLAIN, Dialect

_USER, _SYSTEM, _ANSWER = ({"role": role, "content": "a"} for role in ("user", "system", "assistant"))
_FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ID = "a" * 9
_CALL = _ANSWER | {"tool_calls": [{"id": _ID, "type": "function", "function": {"name": "f", "arguments": {}}}]}
_RESULT = {"role": "tool", "content": "a", "tool_call_id": _ID, "name": "f"}
_EXAMPLE = {"name": "the_name", "arguments": {"parameter": "value"}}
# The efforts of reasoning, from the least. A template that takes one knows the middle three, and any that it names.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def _with_system_text(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] in ("system", "developer"):
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _from_the_user(turns: list[Turn], role: str, start: int = 0, form: str = "{}") -> list[Turn]:
    """Makes the messages of a role from index `start` on the user's, each joined with any of the user's beside it."""
    result, may_join = list(turns[:start]), False
    for turn in turns[start:]:
        is_moved = turn["role"] == role
        turn = {"role": "user", "content": form.format(turn["content"])} if is_moved else turn
        if (is_moved or may_join) and result and result[-1]["role"] == turn["role"] == "user":
            result[-1] = result[-1] | {"content": f"{result[-1]['content']}\n\n{turn['content']}"}
        else:
            result.append(turn)
        may_join = is_moved
    return result


class Conversations:
    """Knows what one model's chat template shows. Any thread may call it."""

    def __init__(self, template: Template, dialect: Dialect) -> None:
        self._template, self._dialect, self._calls = template, dialect, dialect.calls or PLAIN.calls
        self._source = str(template.tokenizer.chat_template)

    def _shows(self, turns: list[Turn], tools: list[Any] | None = None) -> bool:
        """Whether it takes a chat, and shows the `MARK` in it."""
        with contextlib.suppress(ValueError):
            return MARK in self._template.render_unescaped(turns, tools, opens=True)
        return False

    @functools.cached_property
    def _shown(self) -> dict[str, bool]:
        marked, tools = {"content": MARK}, [{"type": "function", "function": _FUNCTION | {"name": MARK}}]
        system, developer = _SYSTEM | marked, {"role": "developer"} | marked
        before_result = ([_USER, _CALL], [_USER, _CALL | {"content": None}], [_USER, _ANSWER])
        return {
            "tools": self._shows([_USER], tools),
            "system": self._shows([system, _USER]),
            "developer": "developer" in self._source and self._shows([_SYSTEM, _USER, _ANSWER, developer, _USER]),
            "user twice": self._shows([_USER, _USER | marked]),
            "later system": all(map(self._shows, ([_USER, _ANSWER, _USER, system], [_SYSTEM, system, _USER]))),
            "tool": any(self._shows([*start, _RESULT | marked], _TOOLS) for start in before_result),
        }

    def fitted(self, turns: list[Turn], tools: list[Any] | None) -> tuple[list[Turn], list[Any] | None]:
        """Returns the messages and the tools to give the template."""
        shown, calls = self._shown, self._calls
        assert calls is not None
        if not shown["developer"]:
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        how = f"To call a tool, answer in this form, and wait for its result:\n{calls.write([_EXAMPLE])}"
        if tools and not shown["tools"]:
            described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            turns, tools = _with_system_text(turns, f"You may use these tools:\n{described}\n\n{how}"), None
        elif tools and self._dialect.needs_telling and turns[0]["role"] == "system":
            turns = _with_system_text(turns, f"You have access to the following tools. {how}")
        if not shown["later system"]:
            while len(turns) > 1 and turns[0]["role"] == turns[1]["role"] == "system":
                turns = _with_system_text([turns[0], *turns[2:]], turns[1]["content"])
            turns = _from_the_user(turns, "system", start=shown["system"])
        if not shown["user twice"]:
            turns = _from_the_user(turns, "user")
        if not shown["tool"]:
            turns = _from_the_user(turns, "tool", form="<tool_response>\n{}\n</tool_response>")
        if any("tool_calls" in turn for turn in turns):
            with contextlib.suppress(ValueError):  # Some take only one call in a message.
                if showing := shown["tool"] and self._template.showing_calls(Chat(turns, tools)):
                    return showing, tools
            turns = [self._with_calls_written(turn) for turn in turns]
        return turns, tools

    def _with_calls_written(self, turn: Turn) -> Turn:
        if "tool_calls" not in turn or self._calls is None:
            return turn
        text = self._calls.write([call["function"] for call in turn["tool_calls"]])
        content = f"{turn['content']}\n{text}" if turn["content"] else text
        return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": content}

    def variables_for(self, effort: str | None) -> dict[str, Any]:
        """Returns what tells the template of an effort of reasoning, or else of the nearest one that it takes."""
        if effort is None:
            return {}
        variables: dict[str, Any] = {"enable_thinking": effort != "none"}
        if "reasoning_effort" not in self._source:
            return variables
        named = [own for own in EFFORTS if own in EFFORTS[2:5] or f"'{own}'" in self._source.replace('"', "'")]
        nearest = sorted(
            named, key=lambda own: ((own == "none") != (effort == "none"), abs(_rank(own) - _rank(effort)))
        )
        for own in nearest:
            with contextlib.suppress(ValueError):
                self._template.having(reasoning_effort=own).render_unescaped([_USER], None, opens=True)
                return variables | {"reasoning_effort": own}
        return variables


def _rank(effort: str) -> int:
    return EFFORTS.index(effort)
