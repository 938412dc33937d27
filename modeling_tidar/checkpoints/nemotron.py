"""Reads Nemotron-Labs-Diffusion without its remote code. It is Ministral3 under other names, with a mask token."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from ..backbone.adapter import Backbone
from ..model.drafter import Drafter
from .downloads import find_file
from .tensor_files import TensorFiles

_STOCK_NAMES = {"encoder": "model", "diffusion_head": "lm_head"}
KEY_MAPPING = {rf"^{theirs}\.": f"{stock}." for theirs, stock in _STOCK_NAMES.items()}
# Keys of its config that Ministral3 does not need. Biases would show among the tensors.
_OTHER_KEYS = {"mask_token_id", "block_size", "dlm_paradigm", "dlm_loss_weight", "ar_loss_weight"}
_OTHER_KEYS |= {"dp_varying_mask_ratio", "attention_bias", "mlp_bias", "attn_implementation"}
_OTHER_KEYS |= {"model_type", "architectures", "auto_map", "transformers_version"}
_ADAPTER = "linear_spec_lora"
_ADAPTER_KEY = r"base_model\.model\.encoder\.(layers\.\d+\.self_attn\.o_proj)\.lora_([AB])\.weight"


def is_nemotron(config_dict: dict[str, Any]) -> bool:
    return config_dict.get("model_type") == "nemotron_labs_diffusion"


def stock_config(config_dict: dict[str, Any]) -> PreTrainedConfig:
    """Returns the config of the Ministral3 model that it is."""
    if config_dict.get("dlm_paradigm", "bidirectional") != "bidirectional":
        raise ValueError(f"TiDAR does not know the dlm_paradigm {config_dict['dlm_paradigm']!r}.")
    known = {*AutoConfig.for_model("ministral3").to_dict(), "rope_scaling", "rope_theta", "torch_dtype"}
    kept = {key: value for key, value in config_dict.items() if key not in _OTHER_KEYS and not key.startswith("_")}
    if unknown := kept.keys() - known:
        raise ValueError(f"TiDAR does not know the key {min(unknown)!r} in the config of Nemotron-Labs-Diffusion.")
    config = AutoConfig.for_model("ministral3", **kept | {"use_cache": True, "tie_word_embeddings": False})
    if (mask := config_dict.get("mask_token_id")) not in range(config.vocab_size):
        raise ValueError(f"This Nemotron-Labs-Diffusion has mask_token_id={mask!r}, which its vocabulary lacks.")
    return config


def check_tensors(name: str, config_dict: dict[str, Any], **hub: Any) -> None:
    """Refuses files that do not hold just the weights of that model. Only their headers are downloaded."""
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(stock_config(config_dict)).state_dict()
    wanted = {
        theirs + key.removeprefix(stock): tuple(weight.shape)
        for theirs, stock in _STOCK_NAMES.items()
        for key, weight in weights.items()
        if key.startswith(stock)
    }
    found = TensorFiles(name, **hub).shapes()
    if unknown := found.keys() - wanted.keys():
        raise ValueError(f"{name!r} has the tensor {min(unknown)!r}, which TiDAR does not know.")
    if missing := wanted.items() - found.items():
        key, shape = min(missing)
        raise ValueError(f"{name!r} lacks the tensor {key!r} of the shape {shape}.")


class Masks:
    """Its mask token, and its adapter if it has one. That acts on masks alone, as a drafter's LoRAs do.

    Attributes:
        rank: The adapter's, or 0.
    """

    def __init__(self, name: str, config_dict: dict[str, Any], subfolder: str = "", **hub: Any) -> None:
        stock_config(config_dict)  # It checks them, before the adapter is downloaded.
        self._token = config_dict["mask_token_id"]
        self.rank = 0
        self._adapter: dict[tuple[str, ...], Tensor] = {}
        hub["subfolder"] = f"{subfolder}/{_ADAPTER}".lstrip("/")
        if not (path := find_file(name, "adapter_model.safetensors", **hub)):
            return
        if not (described := find_file(name, "adapter_config.json", **hub)):
            raise FileNotFoundError(f"{name!r} lacks {_ADAPTER}/adapter_config.json, which has its adapter's scale.")
        config = json.loads(Path(described).read_bytes())
        if unknown := [key for key in ("use_dora", "rank_pattern", "alpha_pattern") if config.get(key)]:
            raise ValueError(f"The adapter of {name!r} has the setting {unknown[0]!r}, which TiDAR does not know.")
        self.rank = config["r"]
        scale = config["lora_alpha"] / self.rank ** (0.5 if config.get("use_rslora") else 1)
        for key, tensor in load_file(path).items():
            if not (found := re.fullmatch(_ADAPTER_KEY, key)):
                raise ValueError(f"The adapter of {name!r} has the tensor {key!r}, which TiDAR does not know.")
            self._adapter[found.groups()] = tensor * scale if found[2] == "B" else tensor

    @torch.no_grad()
    def put_into(self, drafter: Drafter, backbone: Backbone) -> None:
        """Gives a new drafter its weights. Its other LoRAs stay at zero."""
        drafter.mask_embeddings.weight[:] = backbone.embed(torch.tensor([self._token], device=backbone.device))
        loras = dict(zip(drafter.updates.groups, drafter.updates(), strict=True))
        for (layer, half), tensor in self._adapter.items():
            (loras[layer,].down if half == "A" else loras[layer,].up).copy_(tensor)
