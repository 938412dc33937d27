"""Decides how much of one prompt's KV cache another may reuse.

A client can tell from `cached_tokens`, or from the time, how far its prompt matched. If a match could end at any token,
it could so find another's prompt one token at a time.
"""

from collections.abc import Collection, Hashable, Set
from dataclasses import dataclass


@dataclass(frozen=True)
class Privacy:
    """Who has sent a prompt, and where its messages lie.

    Attributes:
        owner: Prompts of different owners share nothing. Its `repr` must tell it apart in any process.
        has_secret: Whether only the owner can claim to be the owner. Then a match may end at any token.
        message_edges: For a chat, the positions at which a message starts or ends.
    """

    owner: Hashable = None
    has_secret: bool = True
    message_edges: Set[int] | None = None

    def allowed(self, earlier: "Privacy", shared: int, ends: Collection[int]) -> int:
        """Returns how many tokens a prompt may reuse, of the `shared` ones that it starts with like an earlier text.

        `ends` has the positions at which whole prompts and answers end in that text.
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
