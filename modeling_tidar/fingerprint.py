"""Samples of weights, to tell whether they are still the same."""

from collections.abc import Iterable

from torch import Tensor
from transformers import PreTrainedModel


def sample_weights(weights: Iterable[Tensor], per_tensor: int) -> list[Tensor]:
    """Returns a few evenly spaced values from each weight that is not offloaded."""
    flat = [weight.detach().flatten() for weight in weights if not weight.is_meta]
    return [weight[:: max(1, len(weight) // per_tensor) | 1][:per_tensor] for weight in flat]


def fingerprint(backbone: PreTrainedModel) -> list[float]:
    """Returns up to 64 values from the backbone's matrices: enough to tell it from a fine-tuned copy."""
    matrices = [weight for weight in backbone.base_model.parameters() if weight.ndim > 1][1:]
    # Reading a sharded weight would wait for the other processes, which need not be saving.
    whole = [weight for weight in matrices[:: max(1, len(matrices) // 8)][:8] if not hasattr(weight, "device_mesh")]
    return [value for sample in sample_weights(whole, 8) for value in sample.tolist()]
