"""The small model that `drafter="auto"` takes: for which models, and how it is fetched."""

import logging
import os
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, is_offline_mode, try_to_load_from_cache
from transformers import PreTrainedModel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
MEGABYTES = 271
_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors")
# The Hub's client would go on trying for half a minute. One request with this limit decides whether it gets a turn.
_SECONDS_TO_ANSWER = 3.0
# Below this many parameters for a token, a step of the small model costs more than a fifth of the model's own in int4,
# and the model's 4-bit copy guesses as cheaply and better in other precisions.
LEAST_ACTIVE_PARAMETERS = 900_000_000

logger = logging.getLogger(__name__)


def should_pay(stock: PreTrainedModel) -> bool:
    """Whether a model is large enough to gain from it."""
    return active_parameters(stock) >= LEAST_ACTIVE_PARAMETERS


def active_parameters(stock: PreTrainedModel) -> float:
    """Returns how many weights a step multiplies for one token. That leaves out embeddings and unused experts."""
    config = stock.config
    chosen_experts = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    count = 0.0
    for name, weight in stock.named_parameters(remove_duplicate=False):
        if chosen_experts and weight.ndim == 3:
            count += weight.numel() * min(1.0, chosen_experts / len(weight))
        elif "embed" not in name and "wte" not in name:
            count += weight.numel()
    return count


def fetch(**hub: Any) -> str:
    """Returns the folder that holds it. Raises `OSError`, with the reason, if it is neither cached nor to be had."""
    cached = [try_to_load_from_cache(NAME, name, hub.get("cache_dir"), REVISION) for name in _FILES]
    stays_local = hub.get("local_files_only") or is_offline_mode()
    if all(isinstance(path, str) for path in cached) and (stays_local or not hub.get("force_download")):
        return os.path.dirname(str(cached[0]))
    if stays_local:
        raise FileNotFoundError("it is not in the cache, and is not to be downloaded")
    try:
        url = hf_hub_url(NAME, _FILES[0], revision=REVISION)
        get_hf_file_metadata(url, token=hub.get("token"), timeout=_SECONDS_TO_ANSWER)
        logger.warning('Downloading %s (%d MB), which guesses for drafter="auto".', NAME, MEGABYTES)
        paths = [hf_hub_download(NAME, name, revision=REVISION, **hub) for name in _FILES]
    except Exception as error:  # The errors of the Hub's HTTP client have no base class in common with its own.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise ConnectionError(f"it cannot be downloaded ({reason})") from error
    return os.path.dirname(paths[0])
