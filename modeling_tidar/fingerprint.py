"""Samples of weights, to tell whether they are still the same."""

from torch import Tensor, nn
from transformers import PreTrainedModel


def sample_weights(module: nn.Module, per_tensor: int) -> list[Tensor]:
    """Returns a few evenly spaced values from each of the module's weights."""
    flat = [weight.detach().flatten() for weight in module.parameters() if not weight.is_meta]
    return [weight[:: max(1, len(weight) // per_tensor) | 1][:per_tensor] for weight in flat]


def fingerprint(backbone: PreTrainedModel) -> list[float]:
    """Returns up to 64 values from the backbone's matrices: enough to tell it from a fine-tuned copy."""
    matrices = [weight for weight in backbone.base_model.parameters() if weight.ndim > 1][1:]
    chosen = nn.ParameterList(matrices[:: max(1, len(matrices) // 8)][:8])
    return [value for sample in sample_weights(chosen, 8) for value in sample.tolist()]
