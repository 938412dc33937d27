"""The sizes of attention's heads, which may differ from layer to layer, as in Gemma 4."""

from transformers import PreTrainedConfig


def key_heads_of(config: PreTrainedConfig) -> list[tuple[int, int]]:
    """Returns for each layer how many key heads it has, and their width."""
    found = []
    for layer in config.per_layer_config:
        heads = getattr(layer, "num_attention_heads", 1)
        count = getattr(layer, "num_key_value_heads", None) or heads
        found.append((count, getattr(layer, "head_dim", None) or layer.hidden_size // heads))
    return found
