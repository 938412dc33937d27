"""The prefix cache: lets a prompt start from the KV cache of an earlier text that starts with the same tokens."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..drafting.proposer import Prefix
from ..engine.request import Request
from ..engine.row_store import RowStore
from ..engine.shared_starts import WORTH_WAITING
from .answer import Answer
from .privacy import Privacy

_USUAL_BYTES = 2**30


@dataclass
class _Text:
    """The text of a cache row.

    Attributes:
        ends: The positions at which its prompt and its answer end.
        frequencies: Tells apart the rotary frequencies that it was prefilled with, where they depend on its length.
        computed: For a parked row, how many of the tokens it holds.
        size: For a parked row, its bytes.
        has_prediction: Whether its lookup has read text from outside the conversation.
    """

    tokens: np.ndarray
    privacy: Privacy
    ends: tuple[int, ...]
    frequencies: int
    computed: int = 0
    size: int = 0
    has_prediction: bool = False

    def match(self, earlier: "_Text") -> int:
        """Returns how many of its tokens may come from the KV cache of an `earlier` text."""
        if self.frequencies != earlier.frequencies:
            return 0
        length = min(len(self.tokens), len(earlier.tokens))
        differences = np.flatnonzero(self.tokens[:length] != earlier.tokens[:length])
        return self.privacy.allowed(earlier.privacy, int(differences[0]) if len(differences) else length, earlier.ends)


def _keyed(tokens: list[int], answer: Answer) -> np.ndarray:
    """Returns tokens in which each image's placeholders are a negative number made from its key."""
    keyed = np.array(tokens, np.int64)
    for span in answer.spans:
        assert span.key is not None
        keyed[span.start : span.end] = -1 - int.from_bytes(span.key[:8]) // 2
    return keyed


class Prefixes:
    """The engine's `PrefixCache`. Past `max_bytes` or `max_rows`, the parked row that was used longest ago goes.

    Without `max_bytes` it holds 1 GiB besides its largest row, since one agent's conversation may take more.

    Attributes:
        size: The bytes of all parked rows.
    """

    def __init__(
        self, store: RowStore, answers: Mapping[Request, Answer], max_bytes: float | None, max_rows: int
    ) -> None:
        self._store = store
        self._runner = store.runner
        self._answers = answers
        self._max_bytes = max_bytes
        self._max_rows = max_rows
        self._parked: dict[int, _Text] = {}
        self._admitted = weakref.WeakKeyDictionary[Request, _Text]()
        self.size = 0
        if max_bytes != 0:
            self._runner.expect_copies()

    def find(self, request: Request, running: Sequence[Request]) -> Prefix | None:
        """Returns the parked or running row that gives the most tokens, and how many. None is to wait for more."""
        answer, tokens, positions = self._answers[request], request.rows[0].tokens, self._runner.limits.positions
        frequencies = 0
        if positions.rescales_at(len(tokens)):
            frequencies = len(tokens) if positions.rope_type == "dynamic" else 1
        text = _Text(_keyed(tokens, answer), answer.privacy, (len(answer.prompt),), frequencies)
        earlier = [(row, parked, parked.computed) for row, parked in self._parked.items()]
        earlier += [(other.rows[0].number, self._admitted[other], other.rows[0].computed) for other in running]
        length = row = coming = 0
        for number, other, computed in earlier:
            match = min(text.match(other), len(tokens) - 1)  # The last token must run, for its logits.
            length, row = max((length, row), (self._runner.reusable(number, min(match, computed)), number))
            if computed < match and number not in self._parked and not self._runner.limits.is_recurrent:
                coming = max(coming, match)
        if coming >= length + WORTH_WAITING:
            return None
        is_trusted = False
        if length and row in self._parked:
            self._parked[row] = parked = self._parked.pop(row)
            # Right guesses show what a text holds. So without a secret, the prompt must have all of that text.
            is_trusted = not parked.has_prediction and (answer.privacy.has_secret or length >= parked.ends[1])
        self._admitted[request] = text
        if not answer.tokens:
            answer.cached = length
        return Prefix(row, length, is_trusted)

    def keep(self, request: Request, row: int) -> None:
        """Parks a finished row, unless another holds all that it does. Closes those that it makes needless."""
        answer = self._answers[request]
        # A step may have gone on past the stop string or the token that ended the answer.
        written = answer.prompt + answer.tokens if answer.delta.is_last else request.sampler.ids[0].tolist()
        tokens = _keyed(written, answer)
        ends = len(answer.prompt), max(len(answer.prompt), len(tokens) - 1)
        admitted = self._admitted.pop(request)
        text = _Text(tokens, answer.privacy, ends, admitted.frequencies, self._runner.length(row))
        is_needless = any(self._covers(number, parked, text) for number, parked in self._parked.items())
        text.has_prediction = bool(answer.prediction)
        text.size = 0 if is_needless else self._store.park(row)
        if is_needless or not self._fit([text.size]):
            return self._store.close(row)
        for other in [other for other, parked in self._parked.items() if self._covers(row, text, parked)]:
            self._close(other)
        self._parked[row], self.size = text, self.size + text.size
        while not self._fit([parked.size for parked in self._parked.values()]) or len(self._parked) > self._max_rows:
            self.evict()

    def _fit(self, sizes: list[int]) -> bool:
        if self._max_bytes is None:
            return sum(sizes) - max(sizes, default=0) <= _USUAL_BYTES
        return sum(sizes) <= self._max_bytes

    def evict(self) -> bool:
        """Closes the parked row that was used longest ago. Returns False if there is none."""
        if not self._parked:
            return False
        self._close(next(iter(self._parked)))
        return True

    def _covers(self, row: int, one: _Text, other: _Text) -> bool:
        """Whether `row`, with the text `one`, can give all that `other` holds.

        This keeps to privacy too, since /metrics shows the size.
        """
        return self._runner.reusable(row, min(other.match(one), one.computed)) >= min(other.computed, other.ends[1])

    def _close(self, row: int) -> None:
        self.size -= self._parked.pop(row).size
        self._store.close(row)
