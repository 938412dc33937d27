"""The settings of a TiDAR checkpoint."""

import copy
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

FORMAT_VERSION = 5


def backbone_setting(name: str) -> Any:
    """Returns a property that reads and writes a setting of `text_config`."""
    return property(
        lambda config: getattr(config.text_config, name),
        lambda config, value: setattr(config.text_config, name, value),
    )


class TiDARConfig(PreTrainedConfig):
    """The settings that `modeling_tidar_standalone.py` reads. The others in config.json are kept as they are.

    Attributes:
        text_config: The config of the backbone, a stock causal LM.
        block_size: The number of masks in a block.
        alpha: The weight of the AR loss against the diffusion loss.
        distillation: The share of a mask's target that is the AR distribution. The rest is its label.
        slot_weights: How much each mask of a block counts in the diffusion loss. None weighs them equally.
        freeze_backbone: Whether the drafter trains alone.
        drafter_rank: The rank of the LoRAs that apply to masks. 0 means none.
        previous_token_head: Whether a small head corrects each mask, given the token before it.
        head_reach: Above 0, that head starts from the AR side's state, and can guess so many tokens without a mask.
        head_width: The width of that head's hidden layer. None means twice the model's.
        draft_vocabulary: The drafter guesses only ids below this. None means all.
        d_input: The width of `inputs_embeds`, where they are features that need a linear projection.
        untrained_sample: 16 values of the last mask embedding at creation. While they match, the drafter is untrained.
    """

    model_type = "tidar"
    sub_configs = {"text_config": AutoConfig}
    has_no_defaults_at_init = True
    _auto_class = "AutoConfig"  # Has a save copy this file.
    keys_to_ignore_at_inference = ["cache", "past_key_values", "ar_loss", "diffusion_loss"]

    vocab_size = backbone_setting("vocab_size")
    hidden_size = backbone_setting("hidden_size")
    num_hidden_layers = backbone_setting("num_hidden_layers")
    num_attention_heads = backbone_setting("num_attention_heads")
    max_position_embeddings = backbone_setting("max_position_embeddings")

    def __init__(self, text_config: Any, format_version: int, **settings: Any) -> None:
        if format_version != FORMAT_VERSION:
            raise ValueError(
                f"This config has format version {format_version}, and the code beside it reads {FORMAT_VERSION}. "
                "Install the package modeling-tidar, and import modeling_tidar before loading."
            )
        if isinstance(text_config, dict):
            text_config = AutoConfig.for_model(**text_config)
        self.text_config = copy.deepcopy(text_config)
        self.format_version = format_version
        super().__init__(**settings)  # A checkpoint spells out every setting, so none has a default here.
