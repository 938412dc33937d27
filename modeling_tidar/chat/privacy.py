"""Decides how much of one prompt's KV cache another may reuse.

A client can tell from `cached_tokens`, or from the time, how far its prompt matched. If a match could end at any token,
it could so find another's prompt one token at a time.
"""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.chats import Turn
from ..data.parts import with_texts_changed
from ..data.rendering import MARK, Template

_START, _END = f"{MARK}0", f"{MARK}1"
_SPACES = b" \t\r\n"


@dataclass(frozen=True)
class Privacy:
    """Who has sent a prompt, and where its messages lie.

    Attributes:
        owner: Prompts of different owners share nothing.
        has_secret: Whether only the owner can claim to be the owner. Then a match may end at any token.
        message_edges: For a chat, the positions at which the content of a message starts or ends.
    """

    owner: Hashable = None
    has_secret: bool = True
    message_edges: set[int] | None = None

    def allowed(self, earlier: "Privacy", shared: int, ends: Sequence[int]) -> int:
        """Returns how many tokens a prompt may reuse, of the `shared` ones that it starts with like an earlier text.

        `ends` has the positions at which that text's prompt and answer end.
        """
        if self.owner != earlier.owner:
            return 0
        if self.has_secret:
            return shared
        edges = earlier.message_edges or set()
        if self.message_edges is not None:
            # The earlier text may be a guess at half a message of this chat, and /metrics would show that it was used.
            if earlier.message_edges is None:
                return 0
            edges = edges & self.message_edges
        return max((edge for edge in (*ends, *edges) if edge <= shared), default=0)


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
