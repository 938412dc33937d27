"""Tries a vision-language model out: for a prompt with images, its decoder must get from us what stock hands it.

Neither the decoder's layers nor the tower run. So the probe is quick at any size, and as sharp in any precision.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ..backbone.adapter import Backbone
from ..backbone.attention_masks import RECURRENT, layer_kinds, window_of
from ..backbone.decoder_inputs import decoder_inputs, stopping_at_decoder
from ..drafting.plan import Embedded, Plan
from ..drafting.tree import Guess, Tree
from ..internals import CACHE
from ..model.parts import ModelParts
from ..vision.inputs import positions_of, sees_itself
from ..vision.tower import Tower
from .chain import plain_runner

# Two images of 2 by 3 tokens, each with text on both sides. The last token stands for one that was generated.
_STARTS = (1, 8)
_HEIGHT = 2
_WIDTH = 3
_LENGTH = 16


def _from_stock(tower: Tower, backbone: Backbone, ids: Tensor, grids: list[Tensor]) -> dict[str, Any]:
    stock = tower.stock_model(stopping_at_decoder(backbone), with_tower=False)
    inputs: dict[str, Any] = {"image_grid_thw": torch.cat(grids)} if grids else {}
    if tower.family.token_types:
        inputs[tower.family.token_types] = (ids[None] == stock.config.image_token_id).long()
    return decoder_inputs(functools.partial(stock, input_ids=ids[None], use_cache=False, **inputs))


def _from_runner(tower: Tower, model: ModelParts, ids: Tensor, grids: list[Tensor], embeds: Tensor) -> dict[str, Any]:
    """The spans get their part of the (length, width) `embeds`."""
    backbone = model.backbone
    is_two_way = sees_itself(tower, backbone)
    spans = [Embedded(start, embeds[start : start + _HEIGHT * _WIDTH], is_two_way) for start in _STARTS]
    *prompt, root = ids.where(ids != tower.config(backbone).image_token_id, backbone.span_token).tolist()
    positions = positions_of(tower, backbone, ids[:-1], grids) if grids else None
    shift = 0 if positions is None else int(positions.max()) + 1 - len(prompt)
    runner = plain_runner(dataclasses.replace(model, backbone=stopping_at_decoder(backbone)))
    tree = Tree([Guess(root)], [-1], [])
    plan = Plan().add(runner.open(), tree, prompt, spans=spans, positions=positions, shift=shift)
    return decoder_inputs(functools.partial(runner.run, plan))


def _seen(backbone: Backbone, mask: Any, kind: str | None) -> Tensor:
    """Returns who sees whom in one kind of layer, under any form of attention mask."""
    if isinstance(mask, dict):
        mask = mask[kind]
    if isinstance(mask, BlockMask):
        mask = create_mask(mask.mask_mod, 1, 1, _LENGTH, _LENGTH, backbone.device)
    if mask is None:
        window = window_of(backbone.config, kind) or _LENGTH
        return torch.ones(_LENGTH, _LENGTH, dtype=torch.bool).tril().triu(1 - window)
    return (mask == 0 if mask.is_floating_point() else mask)[0, 0].cpu()


def _comparable(backbone: Backbone, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors among a decoder's arguments, with its positions and its attention masks spelled out."""
    found = {name: value.cpu() for name, value in arguments.items() if isinstance(value, Tensor) and name != CACHE}
    found.pop("attention_mask", None)
    kinds: list[str | None] = [*(layer_kinds(backbone.config) - RECURRENT)]
    for kind in kinds or [None]:
        found[f"attention_mask for {kind or 'all layers'}"] = _seen(backbone, arguments.get("attention_mask"), kind)
    positions = found.get("position_ids", torch.arange(_LENGTH))
    found["position_ids"] = positions.reshape(-1, _LENGTH)[-3:].expand(3, -1)
    return found


@torch.no_grad()
def why_images_differ(tower: Tower, model: ModelParts) -> str | None:
    """Returns how the model fails the probe, if it does."""
    backbone = model.backbone
    try:
        config = tower.config(backbone)
        special = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
        words = [token for token in range(min(2 * _LENGTH, backbone.vocabulary)) if token not in special]
        ids = torch.tensor([words[(7 * index + 3) % len(words)] for index in range(_LENGTH)], device=backbone.device)
        for start in _STARTS:
            ids[start : start + _HEIGHT * _WIDTH] = config.image_token_id
        grids = []
        if backbone.position_axes > 1:
            merge = config.vision_config.spatial_merge_size
            grids = [torch.tensor([[1, _HEIGHT * merge, _WIDTH * merge]], device=backbone.device)] * len(_STARTS)
        arguments = _from_stock(tower, backbone, ids, grids)
        expected = _comparable(backbone, arguments)
        found = _comparable(backbone, _from_runner(tower, model, ids, grids, arguments["inputs_embeds"][0]))
    except Exception as error:
        return f"it fails on a probe with images ({error!r})"
    for name in sorted(expected.keys() | found.keys()):
        if name not in expected or name not in found or not torch.equal(found[name], expected[name]):
            return f"on a probe with images, the stock model gives its decoder another {name} than TiDAR does"
    return None
