"""Has a model's own layers compute in float32, whatever the dtype of their weights, without a copy of those."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode


class InFloat32(TorchFunctionMode):
    """Holds for this thread alone. `product` gets the input and the weight of each linear layer."""

    def __init__(self, product: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._product = product

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = (self._linear if function is linear else function)(*args, **kwargs or {})
        return output.float() if function is embedding else output

    def _linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self._product(hidden, weight)
        return output if bias is None else output + bias
