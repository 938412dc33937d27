"""Reads what a processor has returned: which images there are, where they lie in the text, and how they are seen."""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..backbone.adapter import Backbone
from .families import Image
from .tower import Tower

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def is_for_images(name: str) -> bool:
    """Whether a model's argument with this name holds images."""
    return name.startswith(("pixel_", "image_", "mm_encoder_outputs"))


def image_inputs_in(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a model's inputs that hold images."""
    return {name: value for name, value in inputs.items() if is_for_images(name) and value is not None}


def unknown_input(tower: Tower, pixels: Mapping[str, Any]) -> str | None:
    """Returns the name of one of the `image_inputs_in` a call that only the stock model understands, if any."""
    return min(pixels.keys() - inspect.signature(tower.family.split).parameters, default=None)


def images_in(tower: Tower, backbone: Backbone, pixels: Mapping[str, Any]) -> list[Image]:
    """Returns the images of all texts, in their order."""
    config = tower.config(backbone)
    try:
        inspect.signature(tower.family.split).bind(config, **pixels)
        return tower.family.split(config, **{name: torch.as_tensor(value) for name, value in pixels.items()})
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"These are not the inputs of a {config.model_type}'s processor ({error}). Pass all that it returns with "
            'return_tensors="pt".'
        ) from error


def runs_of(marks: list[Tensor], images: list[Image]) -> list[list[list[range]]]:
    """Returns for each text, and each of its images, the stretches that it fills. `marks` are true at placeholders."""
    found = sum(int(mark.sum()) for mark in marks)
    expected = sum(image.num_tokens for image in images)
    if found != expected:
        raise ValueError(
            f"The text has {found} placeholders for images, and the images need {expected}. Give the processor the "
            "text and its images together, and do not truncate them."
        )
    waiting = iter(images)
    rows = []
    for mark in marks:
        indices = mark.nonzero().flatten().tolist()
        runs = []
        while indices:
            count = next(waiting).num_tokens
            if not 0 < count <= len(indices):
                raise ValueError("The placeholders of a text do not fit the sizes of its images.")
            runs.append(_stretches(indices[:count]))
            indices = indices[count:]
        rows.append(runs)
    return rows


def _stretches(indices: list[int]) -> list[range]:
    groups = itertools.groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    return [range(run[0], run[-1] + 1) for run in runs]


def sees_itself(tower: Tower, backbone: Backbone) -> bool:
    """Whether the tokens that the processor has marked as one image see each other both ways."""
    is_two_way = getattr(backbone.config, "use_bidirectional_attention", None) == "vision"
    return is_two_way or tower.settings["model_type"] == "gemma3"


def positions_of(tower: Tower, backbone: Backbone, ids: Tensor, grids: list[Tensor]) -> Tensor:
    """Returns the stock model's (axes, length) rotary positions for one text, with a (1, 3) grid for each image."""
    stock = tower.stock_model(backbone, with_tower=False)
    types = (ids == stock.config.image_token_id).int()
    positions, _ = stock.base_model.get_rope_index(
        ids[None].cpu(), mm_token_type_ids=types[None].cpu(), image_grid_thw=torch.cat(grids).cpu()
    )
    return positions[:, 0].long()
