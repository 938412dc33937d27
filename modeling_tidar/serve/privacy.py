"""Decides how much of one prompt's KV cache another may reuse.

A client can tell from `cached_tokens`, or from the time, how far its prompt matched. If a match could end at any token,
it could so find another's prompt one token at a time.
"""

import bisect
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.chats import Turn
from ..data.rendering import MARK, Template

_START, _END = f"{MARK}0", f"{MARK}1"
_MARKS = re.compile(f"{_START}|{_END}")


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


def _marked(turn: Turn) -> Turn:
    """Puts marks around a message's content, within the white space that a template may trim."""
    if not (text := (turn["content"] or "").strip()):
        return turn
    return turn | {"content": turn["content"].replace(text, _START + text + _END, 1)}


def message_edges(template: Template, turns: list[Turn], tools: Any, text: str, prompt: list[int]) -> set[int]:
    """Returns the positions in a chat's `prompt` just outside the content of each message, as far as they are sure.

    `text` is what the template has rendered for that prompt.
    """
    tokenizer = template.tokenizer
    marked = template.render(list(map(_marked, turns)), tools, True)
    if not tokenizer.is_fast or _MARKS.sub("", marked) != text:
        return set()
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, (starts, ends) = encoding["input_ids"], np.reshape(encoding["offset_mapping"], (-1, 2)).T
    # These tokens differ from the prompt's within a message that spells a special token. So each edge is counted
    # from the nearest added token outside its message, which both have.
    added = list(tokenizer.added_tokens_decoder)
    here, there = ([0, *np.flatnonzero(np.isin(ids, added)).tolist(), len(ids)] for ids in (tokens, prompt))
    edges = set()
    for count, mark in enumerate(_MARKS.finditer(marked) if len(here) == len(there) else ()):
        character = mark.start() - count * len(_START)
        if mark[0] == _START:  # A token that lies across an edge belongs to the message.
            nearest = bisect.bisect_right(here, edge := bisect.bisect_right(ends, character)) - 1
        else:
            nearest = bisect.bisect_left(here, edge := bisect.bisect_left(starts, character))
        (first, last), shift = sorted([edge, here[nearest]]), there[nearest] - here[nearest]
        if tokens[first:last] == prompt[first + shift : last + shift]:
            edges.add(edge + shift)
    return edges
