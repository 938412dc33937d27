"""The vision-language models whose images we read, and how each one's processor packs several images together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .digests import digest_of


@dataclass(frozen=True)
class Image:
    """What the tower takes for one image, or for one tile of it.

    Attributes:
        inputs: The arguments of the stock model's `forward` that hold it.
        num_tokens: How many placeholders stand for it in the text.
    """

    inputs: dict[str, Tensor]
    num_tokens: int

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.inputs.items())


def _tiles(config: Any, pixel_values: Tensor, pixel_attention_mask: Tensor | None = None) -> list[Image]:
    """(texts, tiles, channels, height, width) pixels. Tiles of zeros fill up the texts that have fewer."""
    patch = config.vision_config.patch_size
    tiles = []
    for index, pixels in enumerate(pixel_values.flatten(0, 1)):
        inputs = {"pixel_values": pixels[None, None]}
        if pixel_attention_mask is not None:
            inputs["pixel_attention_mask"] = pixel_attention_mask.flatten(0, 1)[index][None, None].bool()
        _, height, width = pixels.shape
        if pixels.any():
            tiles.append(Image(inputs, (height // patch) * (width // patch) // config.scale_factor**2))
    return tiles


def _padded_pictures(config: Any, pixel_values: Tensor, image_sizes: Tensor) -> list[Image]:
    """(images, channels, height, width) pixels, of which each image fills the upper left."""
    side = config.vision_config.patch_size * config.spatial_merge_size
    images = []
    for pixels, size in zip(pixel_values, torch.as_tensor(image_sizes), strict=True):
        height, width = size.tolist()
        inputs = {"pixel_values": pixels[None, :, :height, :width], "image_sizes": size[None]}
        images.append(Image(inputs, (height // side) * (width // side)))
    return images


def _squares(config: Any, pixel_values: Tensor) -> list[Image]:
    """(images, channels, side, side) pixels."""
    return [Image({"pixel_values": pixels[None]}, config.mm_tokens_per_image) for pixels in pixel_values]


def _padded_patches(config: Any, pixel_values: Tensor, image_position_ids: Tensor) -> list[Image]:
    """(images, patches, values) pixels. A patch that only fills up has the position -1."""
    images = []
    for patches, positions in zip(pixel_values, image_position_ids, strict=True):
        inputs = {"pixel_values": patches[None], "image_position_ids": positions[None]}
        num_patches = int((positions != -1).all(-1).sum())
        images.append(Image(inputs, num_patches // config.vision_config.pooling_kernel_size**2))
    return images


def _joined_patches(config: Any, pixel_values: Tensor, image_grid_thw: Tensor) -> list[Image]:
    """(patches, values) pixels of one image after the other."""
    merged = config.vision_config.spatial_merge_size**2
    return [
        Image({"pixel_values": patches, "image_grid_thw": grid[None]}, len(patches) // merged)
        for patches, grid in zip(pixel_values.split(image_grid_thw.prod(-1).tolist()), image_grid_thw, strict=True)
    ]


@dataclass(frozen=True)
class Family:
    """What differs between vision-language models.

    Attributes:
        parts: The names of the tower and the projector in the stock model.
        split: Takes the stock config and the processor's tensors by name, and returns the images in the text's order.
        token_types: The name under which the processor marks the placeholders, if the model reads that.
    """

    parts: tuple[str, ...]
    split: Callable[..., list[Image]]
    token_types: str | None = None


_IDEFICS3 = Family(("vision_model", "connector"), _tiles)
_QWEN3_5 = Family(("visual",), _joined_patches, "mm_token_type_ids")
FAMILIES = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "mistral3": Family(("vision_tower", "multi_modal_projector"), _padded_pictures),
    "gemma3": Family(("vision_tower", "multi_modal_projector"), _squares, "token_type_ids"),
    "gemma4": Family(("vision_tower", "embed_vision"), _padded_patches, "mm_token_type_ids"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
}
FAMILY_NAMES = "Idefics3, SmolVLM, Mistral 3, Gemma 3, Gemma 4 and Qwen3.5"


def family_of(config_dict: Mapping[str, Any]) -> Family | None:
    """Takes the config of a stock model. Returns None unless it has a tower that we know."""
    return FAMILIES.get(config_dict.get("model_type", "")) if config_dict.get("vision_config", True) else None
