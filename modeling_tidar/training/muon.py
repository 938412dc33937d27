"""The Muon optimizer, with AdamW for what is not a matrix.

`torch.optim.Muon` takes only matrices, one at a time, and works in bfloat16, which many CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

# Five rounds of this polynomial bring a matrix's singular values near 1 (Jordan et al., 2024).
_POLYNOMIAL, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
# The size of an update's entries beside the learning rate. It is about that of AdamW's (Liu et al., 2025).
_SIZE = 0.2


def fast_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16 where the device has instructions for it, and otherwise float32."""
    if device.type == "cpu":
        flags = torch.cpu.get_capabilities()
        is_fast = any(flags.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))
    else:
        is_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_fast else torch.float32


def _orthogonal(matrices: Tensor) -> Tensor:
    """Returns, for (count, rows, columns) matrices, nearly the nearest ones with orthonormal rows or columns."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = (wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(fast_dtype(matrices.device))
    a, b, c = _POLYNOMIAL
    for _ in range(_ROUNDS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.mT if is_tall else wide


class Muon(torch.optim.AdamW):
    """Moves each matrix of a model along its momentum, made orthogonal. Embeddings and vectors get AdamW."""

    def __init__(self, model: nn.Module, args: TrainingArguments) -> None:
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        tables.add(model.get_output_embeddings().weight)  # type: ignore[operator]
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in weights if (weight.ndim == 2 and weight not in tables) == is_matrix]}
            | {"is_matrix": is_matrix, "weight_decay": args.weight_decay * is_matrix}
            for is_matrix in (True, False)
        ]
        super().__init__(groups, args.learning_rate, (args.adam_beta1, args.adam_beta2), args.adam_epsilon)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        matrices = self.param_groups[0]
        by_shape = defaultdict(list)
        for weight in matrices["params"]:
            if weight.grad is not None:
                by_shape[weight.shape, weight.device].append(weight)
        for (shape, _), weights in by_shape.items():
            directions = torch.stack([self._direction(weight, matrices["betas"][0]) for weight in weights])
            for weight, update in zip(weights, _orthogonal(directions), strict=True):
                weight.mul_(1 - matrices["lr"] * matrices["weight_decay"])
                weight.add_(update, alpha=-matrices["lr"] * _SIZE * max(shape) ** 0.5)
                weight.grad = None  # So that AdamW passes over it.
        return super().step(closure)

    def _direction(self, weight: Tensor, momentum: float) -> Tensor:
        """Returns Nesterov's momentum. AdamW asks each state that it loads for a step."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state.update(momentum=torch.zeros_like(weight), step=torch.tensor(0.0))
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - momentum), momentum)
