"""Draws the random numbers of sampling ahead of time, and still gives the tokens of `torch.multinomial`.

That function gives each token an exponential number, and picks the token with the largest probability over its number.
So a guesser that knows the numbers can tell much better which token will be picked.
"""

import functools
import os
import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# Threads that sample from one generator must not both take the same numbers.
_TAKING = threading.Lock()
# A process captures one CUDA graph at a time. Meanwhile, PyTorch 2.11 lets no thread draw from the GPU's own generator.
CAPTURING = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_TAKING.acquire, after_in_parent=_TAKING.release, after_in_child=_TAKING.release)


def uniforms(count: int, generator: torch.Generator) -> Tensor:
    """Takes from a CPU's `generator` what `exponentials` would, and leaves out the slow logarithms."""
    return torch.rand(count, dtype=torch.float64, generator=generator, device="cpu")


def exponentials(count: int, generator: torch.Generator) -> Tensor:
    return torch.empty(count, dtype=torch.float32, device=generator.device).exponential_(generator=generator)


def _winner(probabilities: np.ndarray, numbers: Tensor) -> int:
    """Returns the token that `torch.multinomial` picks on a CPU when it draws these `uniforms`."""
    ids = (probabilities != 0).nonzero()[0]
    return ids[(probabilities[ids] / (-np.log1p(-numbers.numpy()[ids])).astype(np.float32)).argmax()]


@functools.cache
def can_draw_ahead() -> bool:
    """Whether this PyTorch samples on a CPU in the way that this module does."""
    ours, its = (torch.Generator().manual_seed(0) for _ in range(2))
    weights = torch.rand(64, 50, generator=torch.Generator().manual_seed(1), dtype=torch.float32, device="cpu")
    tokens = [_winner(line, uniforms(len(line), ours)) for line in weights.numpy()]
    expected = torch.multinomial(weights, 1, generator=its)[:, 0]
    return tokens == expected.tolist() and torch.equal(ours.get_state(), its.get_state())


class NoiseAhead:
    """The numbers for one row's next tokens. They come from a copy of `generator`, which moves only in `take`.

    Attributes:
        draw: `uniforms` or `exponentials`.
        is_foreseeable: False once someone else has taken numbers that were drawn ahead.
    """

    def __init__(self, generator: torch.Generator, draw: Callable[[int, torch.Generator], Tensor]) -> None:
        self._generator, self._copy = generator, torch.Generator(generator.device)
        self.draw, self.is_foreseeable = draw, True
        self._numbers: list[Tensor] = []
        self._states = [generator.get_state()]  # The generator's before each token's numbers, and after the last.

    def _is_current(self) -> bool:
        return np.array_equal(self._states[0].numpy(), self._generator.get_state().numpy())

    def ahead(self, count: int, vocabulary: int) -> list[Tensor]:
        """Returns the (vocabulary,) numbers for each of the next `count` tokens."""
        if not self._is_current() or any(len(numbers) != vocabulary for numbers in self._numbers):
            self.is_foreseeable &= not self._numbers
            self._numbers, self._states = [], [self._generator.get_state()]
        while len(self._numbers) < count:
            self._numbers.append(self.draw(vocabulary, self._copy.set_state(self._states[-1])))
            self._states.append(self._copy.get_state())
        return self._numbers[:count]

    def take(self, count: int) -> bool:
        """Moves the generator past `count` tokens. Returns False, and does not, if someone else has moved it."""
        with _TAKING:
            if is_current := self._is_current():
                self._generator.set_state(self._states[count])
                del self._numbers[:count], self._states[:count]
        return is_current

    def sample(self, probabilities: Tensor) -> Tensor | None:
        """Returns the (1,) token for (1, vocabulary) probabilities, or None to leave them to `torch.multinomial`."""
        if self.draw is not uniforms or probabilities.dtype != torch.float32 or not probabilities.is_cpu:
            return None
        line = probabilities[0].numpy()
        token = _winner(line, self.ahead(1, len(line))[0]) if line.sum() > 0 else None
        return torch.tensor([token], device="cpu") if token is not None and self.take(1) else None
