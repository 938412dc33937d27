"""Finds where the messages of a chat lie in its prompt. A match in the prefix cache may end there. See `Privacy`."""

import itertools
import re
from bisect import bisect_left, bisect_right
from typing import Any

from ..data.chats import Turn
from ..data.parts import with_texts_changed
from ..data.rendering import MARK, Template

_START, _END = f"{MARK}0", f"{MARK}1"
_SPACES = b" \t\r\n"


def _between_marks(text: str) -> str:
    """Puts marks around a text, within the white space that a template may trim."""
    trimmed = text.strip()
    return text.replace(trimmed, _START + trimmed + _END, 1) if trimmed else text


def _marked(turn: Turn) -> Turn:
    """Marks a message's content. Where it has images, each text beside them counts as a message."""
    return turn | {"content": with_texts_changed(turn["content"], _between_marks)} if turn["content"] else turn


def message_edges(template: Template, turns: list[Turn], tools: list[Any] | None, tokens: list[bytes]) -> set[int]:
    """Returns the positions in a chat's prompt just outside the content of each message, as far as they are sure.

    `tokens` has the bytes of each of the prompt's tokens. They are compared with a rendering in which the messages are
    marked. White space does not count, since a tokenizer may add or drop it.
    """
    tokens = [token.translate(None, _SPACES) for token in tokens]
    prompt, boundaries = b"".join(tokens), [0, *itertools.accumulate(map(len, tokens))]
    try:
        marked = template.render_unescaped(list(map(_marked, turns)), tools, opens=True)
    except ValueError:  # The template takes apart a last message that is to be continued.
        return set()
    parts, edges, position = re.split(f"({_START}|{_END})", marked), set(), 0
    if MARK.encode() in prompt:  # A message must not put an edge within itself.
        return set()
    for text, mark in zip(parts[::2], parts[1::2], strict=False):
        if not prompt.startswith(expected := text.encode().translate(None, _SPACES), position):
            break
        position += len(expected)
        # A token that lies across an edge belongs to the message.
        edges.add(bisect_right(boundaries, position) - 1 if mark == _START else bisect_left(boundaries, position))
    return edges
