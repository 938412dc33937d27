"""What is known of a row's next tokens before the model has seen them."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Noise(NamedTuple):
    """The random numbers that will pick a token. A token whose number is near 0 is far more likely to win.

    Attributes:
        uniforms: (vocabulary,) Numbers from 0 to 1, in float64. They are a tensor if a runner picks on its device.
        weight: What to multiply their Gumbel noise by, before it is added to a guesser's logits.
    """

    uniforms: np.ndarray | Tensor
    weight: float


class SamplingHints:
    """The hints of a row of which nothing is known. A sampler gives a subclass."""

    def forced(self, most: int) -> list[int]:
        """Returns up to `most` tokens that a grammar forces after the root."""
        return []

    def noise(self, depth: int) -> Noise | None:
        """Returns the random numbers that will pick the token after a guess at this depth. The root's is 0."""
        return None
