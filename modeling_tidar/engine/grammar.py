"""Finds the tokens that `prefix_allowed_tokens_fn` forces, before the model gets to them."""

import copy
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor


class Grammar:
    """Stands in for one row's `prefix_allowed_tokens_fn`, and remembers the answers that it got ahead of time.

    It asks ahead only along forced tokens, which are the true text. So the function gets the calls that it would get
    anyway, in the same order, and may keep state. It gets a few more where the text is cut short, or where
    another processor overrides a forced token.
    """

    def __init__(self, allowed: Callable[[int, Tensor], Sequence[int]]) -> None:
        self._allowed = allowed
        # By the length of a text: the text, and what may follow it or the error that asking raised.
        self._answers: dict[int, tuple[Tensor, Sequence[int] | Exception]] = {}

    def __call__(self, row: int, text: Tensor) -> Sequence[int]:
        answer = self._answer(text)
        del self._answers[len(text)]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def forced(self, text: Tensor, most: int, ends: Collection[int]) -> list[int]:
        """Returns up to `most` tokens that must follow `text`. It does not ask what follows one of `ends`."""
        tokens: list[int] = []
        while len(tokens) < most and not (tokens and tokens[-1] in ends):
            answer = self._answer(torch.cat([text, text.new_tensor(tokens)]))
            if isinstance(answer, Exception) or len(answer) != 1:
                break
            tokens.append(int(answer[0]))
        return tokens

    def _answer(self, text: Tensor) -> Sequence[int] | Exception:
        if len(text) not in self._answers or not torch.equal(self._answers[len(text)][0], text):
            try:
                self._answers[len(text)] = text, copy.copy(self._allowed(0, text))
            except Exception as error:
                self._answers[len(text)] = text, error
        return self._answers[len(text)][1]
