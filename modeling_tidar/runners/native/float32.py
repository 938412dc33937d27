"""Has a model's own layers compute in float32, whatever the dtype of their weights, without a copy of those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode


class InFloat32(TorchFunctionMode):
    """Holds for this thread alone. `observe`, if given, sees the input and the weight of each linear layer."""

    def __init__(self, observe: Callable[[Tensor, Tensor], None] | None = None) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = (self._linear if function is linear else function)(*args, **kwargs or {})
        return output.float() if function is embedding else output

    def _linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # A few rows at a time, all in one place: `malloc` often fails to use a freed one again.
        parts = weight.split(max(1, (1 << 19) // weight.shape[1]))
        room = torch.empty_like(parts[0], dtype=torch.float32)
        output = torch.cat([linear(hidden, room[: len(part)].copy_(part)) for part in parts], -1)
        if self._observe:
            self._observe(hidden, weight)
        return output if bias is None else output + bias
