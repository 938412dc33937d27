"""The settings that training reads."""

from typing import Protocol

from transformers import PreTrainedConfig


class LossSettings(Protocol):
    """The part of `TiDARConfig` that decides the loss. That class says what each setting means."""

    text_config: PreTrainedConfig
    block_size: int
    training_mask: str
    distillation: float
    num_anchors: int | None
    slot_weights: list[float] | None
    loss_chunk_size: int | None
    loss_vocabulary: int | None
