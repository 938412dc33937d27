"""Draws the random numbers of sampling ahead of time, and still gives the tokens of `torch.multinomial`.

That function gives each token an exponential number, and picks the token with the largest probability over its number.
So a guesser that knows the numbers can tell much better which token will be picked.
"""

import functools
import os
import threading
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Threads that sample from one generator must not both take the same numbers.
_TAKING = threading.Lock()
# A process captures one CUDA graph at a time. Meanwhile, PyTorch 2.11 lets no thread draw from the GPU's own generator.
CAPTURING = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_TAKING.acquire, after_in_parent=_TAKING.release, after_in_child=_TAKING.release)


def _uniforms(count: int, generator: torch.Generator) -> np.ndarray:
    """Takes from `generator` what `exponential_` would, and leaves out its slow logarithms."""
    return torch.rand(count, dtype=torch.float64, generator=generator, device="cpu").numpy()


def _exponentials(uniforms: np.ndarray) -> np.ndarray:
    return (-np.log1p(-uniforms)).astype(np.float32)


@functools.cache
def can_draw_ahead() -> bool:
    """Whether this PyTorch samples on a CPU in the way that this module does."""
    ours, its = (torch.Generator().manual_seed(0) for _ in range(2))
    weights = torch.rand(64, 50, generator=torch.Generator().manual_seed(1), dtype=torch.float32, device="cpu")
    tokens = (weights.numpy() / _exponentials(_uniforms(weights.numel(), ours)).reshape(weights.shape)).argmax(1)
    expected = torch.multinomial(weights, 1, generator=its)[:, 0]
    return tokens.tolist() == expected.tolist() and torch.equal(ours.get_state(), its.get_state())


class _Draw(NamedTuple):
    """The numbers for one token, and the generator's state before and after them."""

    before: Tensor
    uniforms: np.ndarray
    after: Tensor


class NoiseAhead:
    """Samples one row on a CPU. It reads ahead on a copy of `generator`, which moves only when a token is picked."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._copy = generator, torch.Generator()
        self._draws: deque[_Draw] = deque()
        self._is_foreseeable = True

    def peek(self, index: int, vocabulary: int) -> np.ndarray | None:
        """Returns the uniform numbers for the token `index` places after the next, unless others draw numbers too."""
        while self._is_foreseeable and len(self._draws) <= index:
            before = self._draws[-1].after if self._draws else self._generator.get_state()
            uniforms = _uniforms(vocabulary, self._copy.set_state(before))
            self._draws.append(_Draw(before, uniforms, self._copy.get_state()))
        return self._draws[index].uniforms if self._is_foreseeable else None

    def sample(self, probabilities: Tensor) -> Tensor:
        """Returns the (1,) token for (1, vocabulary) probabilities."""
        if probabilities.dtype == torch.float32 and probabilities.is_cpu:
            values = probabilities[0].numpy()
            ids = (values != 0).nonzero()[0]
            if values[ids].sum() > 0:  # Otherwise `multinomial` has an error to raise.
                return torch.tensor(
                    [ids[(values[ids] / _exponentials(self._take(len(values))[ids])).argmax()]], device="cpu"
                )
        self._is_foreseeable = False
        return torch.multinomial(probabilities, 1, generator=self._generator)[:, 0]

    def _take(self, vocabulary: int) -> np.ndarray:
        with _TAKING:
            if self._draws:
                draw = self._draws.popleft()
                if len(draw.uniforms) == vocabulary and torch.equal(draw.before, self._generator.get_state()):
                    self._generator.set_state(draw.after)
                    return draw.uniforms
                self._is_foreseeable = False
                self._draws.clear()
            return _uniforms(vocabulary, self._generator)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


class NoiseRing:
    """Draws ahead on the generator's own device, for a runner that picks there. None of it waits for the device."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator, self._copy = generator, torch.Generator(generator.device)
        self._states: deque[Tensor] = deque()  # The generator's before each line that is drawn, and after the last.
        self._next, self._address = 0, 0

    def _is_current(self) -> bool:
        return bool(self._states) and np.array_equal(self._states[0].numpy(), self._generator.get_state().numpy())

    def fill(self, ring: Tensor) -> int:
        if ring.data_ptr() != self._address or not self._is_current():
            self._states, self._address = deque([self._generator.get_state()]), ring.data_ptr()
            self._copy.set_state(self._states[0])
        for line in range(self._next + len(self._states) - 1, self._next + len(ring)):
            ring[line % len(ring)].exponential_(generator=self._copy)
            self._states.append(self._copy.get_state())
        return self._next % len(ring)

    def take(self, count: int) -> bool:
        """Moves the generator past `count` tokens. Returns False, and does not, if someone else has moved it."""
        with _TAKING:
            if not self._is_current():
                return False
            for _ in range(count):
                self._states.popleft()
            self._generator.set_state(self._states[0])
        self._next += count
        return True
