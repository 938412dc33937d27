"""Turns a row, in any of the usual formats, into one form of chat."""

import ast
import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from .files import find_column
from .tables import cell_of, text_of

Turn: TypeAlias = dict[str, Any]
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_MEDIA = ("image", "audio", "video")
# A chat that ends with one of these waits for an answer.
ASKING = ("user", "tool", "function", "ipython")


@dataclass(frozen=True)
class Chat:
    """Turns with a `role` and a text as their `content`. An answer with the `weight` 0 is only context."""

    turns: list[Turn]
    tools: list[Any] | None = None


def _parsed(value: Any) -> Any:
    """Returns the list or object that a text spells out, in JSON or as Python prints it. All else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and isinstance(cell_of(turn, "role") or cell_of(turn, "from"), str) for turn in value
    )


def check_no_media(cells: dict[str, Any]) -> None:
    """Refuses a row or a message with images, audio or video beside its text, which would lose its sense alone."""
    for name, value in cells.items():
        is_empty = value is None or (isinstance(value, str | list) and value in ("", "[]", []))
        if name.strip().lower().removesuffix("s") in _MEDIA and not is_empty:
            raise ValueError(f"only text can be trained on, and it has {name!r}. Remove that if the text stands alone.")


def _content(value: object) -> str:
    if not isinstance(value, list):
        return text_of(value, "content")
    parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in value]
    for part, text in zip(value, parts, strict=True):
        is_media = isinstance(part, dict) and any(word in str(part.get("type")) for word in _MEDIA)
        if is_media or not isinstance(text, str):
            raise ValueError(f"only text can be trained on, and a message holds {part!r:.80}.")
    return text_of("".join(parts), "content")


def _tool_call(call: object) -> dict[str, Any]:
    """Returns a call as chat templates take it. Logs of OpenAI's API hold its arguments as a text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and "name" in function):
        raise ValueError(f"a tool call needs a name and arguments, got {call!r:.80}.")
    function = function | {"arguments": _parsed(function.get("arguments") or {})}
    return {"type": "function"} | (call if "function" in call else {}) | {"function": function}


def _turn(saved: Turn) -> Turn:
    check_no_media(saved)
    turn = {key.strip().lower(): value for key, value in saved.items() if value is not None}
    role = (turn.pop("from", "") or turn["role"]).strip().lower()
    content, calls = turn.pop("value", turn.get("content")), turn.pop("tool_calls", turn.pop("function_call", None))
    if role == "function_call":
        content, calls = None, content
    elif content is None and not calls and turn.keys() & {"text", "parts", "message"}:
        raise ValueError(f"a message needs content, got {saved!r:.80}.")
    turn |= {"role": _ROLES.get(role, role), "content": _content(content)}
    if calls := _parsed(calls):
        turn["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    return turn


def _spelled_chat(value: object) -> object:
    """Returns the chat that a text spells out, as in a CSV file. Any other value stays, even if it is JSON."""
    if not (isinstance(value, str) and (turns := _parsed(value)) and _is_chat(turns)):
        return value
    roles = {(cell_of(turn, "role") or cell_of(turn, "from")).strip().lower() for turn in turns}
    are_turns = all(any(find_column(turn, key) for key in ("content", "value", "tool_calls")) for turn in turns)
    return turns if are_turns and roles <= {*_ROLES, *ASKING, "system", "developer", "assistant"} else value


def _turns(value: Any, role: str, column: str) -> list[Turn]:
    """Returns the turns in a cell that holds a chat, or a text of this `role`."""
    if _is_chat(value):
        return list(map(_turn, value))
    text = text_of(value, column)
    return [{"role": role, "content": text}] if text.strip() else []


def _exchange(cells: dict[str, Any]) -> list[Turn]:
    """Returns the turns of a prompt and its completion, or none if either is empty."""
    asked, answered = _spelled_chat(cells["prompt"]), cells.get("completion")
    prompt = _turns(asked, "user", "prompt")
    if prompt and (more := text_of(cells.get("input"), "input")).strip():
        prompt[-1]["content"] += "\n\n" + more
    completion = _turns(_spelled_chat(answered) if isinstance(asked, list) else answered, "assistant", "completion")
    if not prompt or ("completion" in cells and not completion):
        return []
    if not completion and prompt[-1]["role"] == "assistant":
        return prompt
    history = _parsed(cells.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ValueError(f"history must be a list of [question, answer], got {history!r:.80}.")
    earlier = [{"role": role, "content": pair[i]} for pair in history for i, role in enumerate(("user", "assistant"))]
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    return [*map(_turn, earlier), *context, *completion]


def chat_of(cells: dict[str, Any], note: Callable[[str], None]) -> Chat | None:
    """Returns the chat in a row, or None for an empty one. `cells` are keyed by their meaning."""
    if "messages" not in cells:
        turns = _exchange(cells)
    elif _is_chat(messages := _parsed(cells["messages"]) or []):
        turns = list(map(_turn, messages))
    else:
        raise ValueError(f"messages must be a list of role and content, got {messages!r:.80}.")
    if not any(turn["content"].strip() or "tool_calls" in turn for turn in turns):
        return None
    if turns[-1]["role"] not in (*ASKING, "system") and all(turn["role"] != "assistant" for turn in turns):
        raise ValueError(f"the role {turns[-1]['role']!r} is neither 'user' nor 'assistant'. Rename it.")
    if turns[0]["role"] != "system":
        turns = _turns(cells.get("system"), "system", "system") + turns
    tools = _parsed(cells.get("tools")) or []
    tools = list(map(_parsed, tools if isinstance(tools, list) else [tools]))
    if not all(isinstance(tool, dict) for tool in tools):
        note("Cells of the column `tools` that are not JSON schemas are not read.")
        tools = []
    return Chat(turns, tools or None)
