"""Samples of weights, to tell whether they are still the same."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_ROUNDING = 0.004  # Rounding to bfloat16 moves a weight by less than this share.


def sample_values(matrix: Tensor) -> list[float]:
    """Returns 8 evenly spaced values, or none if they cannot be read."""
    # Reading a sharded weight would wait for the other processes, which need not be saving. A quantized one is packed.
    if matrix.is_meta or not matrix.is_floating_point() or type(matrix) not in (Tensor, nn.Parameter):
        return getattr(matrix, "sample_of_original", [])
    return matrix.flatten()[:: max(1, matrix.numel() // 8) | 1][:8].tolist()


def _sample_matrices(matrices: Sequence[Tensor]) -> list[float]:
    """Returns the samples of 8 evenly spaced matrices."""
    return [value for matrix in matrices[:: max(1, len(matrices) // 8)][:8] for value in sample_values(matrix)]


def fingerprint(backbone: PreTrainedModel) -> list[float]:
    """Returns up to 64 values from the backbone's matrices: enough to tell it from a fine-tuned copy.

    The matrices are taken in the order of their names. The embeddings are left out, since they may be resized.
    """
    weights, embeddings = dict(backbone.base_model.named_parameters()), backbone.get_input_embeddings().weight
    return _sample_matrices(
        [weight for _, weight in sorted(weights.items()) if weight.ndim > 1 and weight is not embeddings]
    )


def has_other_weights(backbone: PreTrainedModel, saved: list[float]) -> bool:
    """Whether a `saved` fingerprint is of another model. Where weights are offloaded or packed, there is no telling."""
    as_in_format_1 = _sample_matrices([weight for weight in backbone.base_model.parameters() if weight.ndim > 1][1:])
    expected = torch.tensor(saved)
    found = [torch.tensor(sample) for sample in (fingerprint(backbone), as_in_format_1) if len(sample) == len(saved)]
    return bool(found) and all((expected - sample).norm() > _ROUNDING * expected.norm() for sample in found)
