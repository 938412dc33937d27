"""Turns the experts of gpt-oss into packed weights in MXFP4, which have the very values of its files."""

import torch
from torch import Tensor

from ....checkpoints.prequantized import BLOCKS, SCALES
from .. import library
from .deferred import values_of
from .packed import PackedWeight


def _as_in_gguf(blocks: Tensor, scales: Tensor) -> Tensor:
    """Returns the bytes of an expert's rows, from (rows, blocks, 16) levels and (rows, blocks) exponents.

    A byte of Transformers holds two neighbours. In GGUF it holds the same place in both halves of a block.
    """
    first, second = blocks.chunk(2, -1)
    even = (first & 15) | (second << 4)
    odd = (first >> 4) | (second & 240)
    return torch.cat([scales[..., None], torch.stack([even, odd], -1).flatten(-2)], -1).flatten(1)


def with_packed_experts(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns a checkpoint's tensors, with one packed weight in the place of each pair of blocks and scales."""
    arena = library.cpp.Arena()
    state = {name: tensor for name, tensor in tensors.items() if not name.endswith((BLOCKS, SCALES))}
    for name in [name.removesuffix(BLOCKS) for name in tensors if name.endswith(BLOCKS)]:
        experts = map(_as_in_gguf, values_of(tensors[name + BLOCKS]), values_of(tensors[name + SCALES]))
        matrices = [arena.from_gguf(library.instruction_set(), "MXFP4", rows, library.threads()) for rows in experts]
        state[name] = PackedWeight.of(matrices, dtype, is_transposed=True, is_stacked=True)
    return state
