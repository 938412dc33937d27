"""The interface of a block of masks that has been through the model."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Noise(NamedTuple):
    """The random numbers that will pick a token. A token whose number is near 0 is far more likely to win.

    Attributes:
        uniforms: (vocabulary,) Numbers from 0 to 1, in float64.
        weight: What to multiply their Gumbel noise by, before it is added to a mask's logits.
    """

    uniforms: np.ndarray
    weight: float


class Block(ABC):
    """Each runner reads guesses from its blocks in the way that it computes fastest."""

    @abstractmethod
    def logits(self) -> Tensor:
        """Returns the (block_size, vocabulary) logits of the masks, without the previous-token head."""

    @abstractmethod
    def start_from(self, state: Any) -> None:
        """For a head with a reach: gives it the `RowOutput.state` of the token before the root."""

    @abstractmethod
    def offer(
        self, known: list[int], parents: list[int], tokens: list[int], width: int, noise: Noise | None
    ) -> list[dict[int, float]]:
        """Returns, for each of `tokens`, the `width` likeliest tokens of the mask after it, with their probabilities.

        A tree takes one call for each level. The first passes as `known` the tokens that the block's first masks
        turned out to be, and the last of those as its only token. Later calls pass no `known` tokens. Their `parents`
        are indices in the `tokens` of the call before. A head with a reach may go past the last mask.
        """
