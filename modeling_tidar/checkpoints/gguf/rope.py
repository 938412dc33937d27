"""Turns what a file says of rotary positions, in keys and in tensors, into the `rope_parameters` of Transformers."""

import math
from typing import Any

import torch
from torch import Tensor

from .keys import Keys

FREQUENCIES, LONG_FACTORS, SHORT_FACTORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
# Llama 3.1, 3.2 and 3.3 all have these, and differ in their factor.
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_NOT_ROTATED = 1e30  # What the converter divides a frequency by to turn it off.


def rope_parameters(keys: Keys, head_dim: int, may_be_partial: bool = False) -> dict[str, Any]:
    """`may_be_partial` says that the stock model can leave a part of each head as it is."""
    parameters = {"rope_theta": keys.number("rope.freq_base", 1e4)} | _scaling(keys)
    if may_be_partial:
        rotated = keys.size("rope.dimension_count", head_dim)
        share = rotated / head_dim
        # Transformers multiplies it back, and rounds down.
        parameters["partial_rotary_factor"] = share if int(share * head_dim) == rotated else math.nextafter(share, 1)
    else:
        keys.expect("rope.dimension_count", head_dim)
    return parameters


def _scaling(keys: Keys) -> dict[str, Any]:
    keys.ignore("rope.scaling.finetuned")
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0)) or 1.0
    original_length = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    if kind == "yarn":
        return _yarn(keys, factor, original_length)
    if kind not in ("none", "linear", "longrope"):
        keys.refuse("rope.scaling.type", "it reads none, linear, yarn and longrope")
    if keys.has_tensor(LONG_FACTORS) or kind == "longrope":
        keys.expect("rope.scaling.factor", 1)
        return {
            "rope_type": "longrope",
            "factor": keys.size("context_length") / original_length,
            "original_max_position_embeddings": original_length,
            "attention_factor": keys.number("rope.scaling.attn_factor", None),
        }
    keys.expect("rope.scaling.attn_factor", 1)
    if kind == "linear" and factor != 1:
        return {"rope_type": "linear", "factor": factor}
    return {"rope_type": "default"}


def _yarn(keys: Keys, factor: float, original_length: int) -> dict[str, Any]:
    keys.expect("rope.scaling.attn_factor", 1)
    keys.expect("rope.scaling.yarn_ext_factor", 1)
    parameters = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
    for name in ("beta_fast", "beta_slow", "truncate"):
        if (value := keys.number(f"rope.scaling.yarn_{name}", None)) is not None:
            parameters[name] = value
    if multiplier := keys.number("rope.scaling.yarn_log_multiplier", 0):
        parameters |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if (attention_factor := keys.number("rope.scaling.yarn_attn_factor", None)) is not None:
        # The converter also writes a config's `attn_factor` here, which neither Transformers nor llama.cpp applies.
        # Models such as DeepSeek's R1 distill of Qwen3 set that to the inverse of the usual factor.
        usual = 1 + 0.1 * math.log(max(factor, 1))
        if not math.isclose(attention_factor * usual, 1, rel_tol=1e-6):
            parameters["attention_factor"] = attention_factor
    return parameters


def parameters_in_tensors(parameters: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Returns what the factors that a file holds for each frequency add to its `parameters`.

    Raises `ValueError` with the end of a sentence about the file, if no stock model has such factors.
    """
    if parameters["rope_type"] == "longrope":
        if tensors.keys() != {LONG_FACTORS, SHORT_FACTORS}:
            raise ValueError(f"has LongRoPE, which needs the tensors {LONG_FACTORS} and {SHORT_FACTORS}")
        return {"long_factor": tensors[LONG_FACTORS].tolist(), "short_factor": tensors[SHORT_FACTORS].tolist()}
    if not tensors:
        return {}
    if parameters["rope_type"] == "default" and tensors.keys() == {FREQUENCIES}:
        factors = tensors[FREQUENCIES]
        rotated = int((factors == 1).sum())
        if rotated < len(factors) and (factors[rotated:] == _NOT_ROTATED).all():
            return {"rope_type": "proportional", "partial_rotary_factor": rotated / len(factors)}
        largest = float(factors.max())
        if torch.allclose(factors, _llama3_factors(parameters["rope_theta"], largest, len(factors)), rtol=1e-3):
            return {"rope_type": "llama3", "factor": largest} | _LLAMA3_BANDS
    raise ValueError(f"scales its rotary frequencies by {' and '.join(tensors)} in a way that TiDAR does not read")


def _llama3_factors(theta: float, factor: float, count: int) -> Tensor:
    """Returns what Llama 3 divides each frequency by: 1 for the high ones, `factor` for the low, and a ramp between."""
    low, high, length = _LLAMA3_BANDS.values()
    turns = length / (2 * math.pi * theta ** (torch.arange(count, dtype=torch.float32, device="cpu") / count))
    ramp = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / ((1 - ramp) / factor + ramp)
