"""Tries a vision-language model out: a prompt with spans must give the logits that the stock model gives."""

from typing import Any

import torch
from torch import Tensor

from ..backbone.adapter import Backbone
from ..drafting.plan import Embedded, Plan
from ..drafting.tree import Guess, Tree
from ..model.parts import ModelParts
from ..vision.inputs import positions_of, sees_itself
from ..vision.tower import Tower
from .chain import plain_runner
from .eval_mode import in_eval_mode
from .probe import differ

# Two images of 2 by 3 tokens, each with text on both sides. The last token is run in a step of its own.
_STARTS = (1, 8)
_HEIGHT = 2
_WIDTH = 3
_LENGTH = 16


def _stock_logits(tower: Tower, backbone: Backbone, ids: Tensor, embeds: Tensor, grids: list[Tensor]) -> Tensor:
    """Runs the stock model without its tower, with `embeds` at the placeholders."""
    is_image = ids[None] == tower.config(backbone).image_token_id

    def decode(*, inputs_embeds: Tensor, **arguments: Any) -> Any:
        inputs_embeds = inputs_embeds.masked_scatter(is_image[..., None], embeds)
        return backbone.decoder(inputs_embeds=inputs_embeds, **arguments)

    inputs: dict[str, Any] = {tower.family.token_types: is_image.long()} if tower.family.token_types else {}
    if grids:
        inputs["image_grid_thw"] = torch.cat(grids)
    stock = tower.stock_model(backbone, with_tower=False, in_place_of_decoder=decode)
    return stock(input_ids=ids[None], use_cache=False, **inputs).logits[0, -2:]


def _our_logits(tower: Tower, model: ModelParts, ids: Tensor, embeds: Tensor, grids: list[Tensor]) -> Tensor:
    backbone = model.backbone
    spans = [Embedded(start, part, sees_itself(tower, backbone)) for start, part in zip(_STARTS, embeds, strict=True)]
    *before, root, last = ids.where(ids != tower.config(backbone).image_token_id, backbone.span_token).tolist()
    positions = positions_of(tower, backbone, ids[:-1], grids) if grids else None
    shift = 0 if positions is None else int(positions.max()) + 1 - positions.shape[1]
    runner = plain_runner(model)
    row = runner.open()
    prefill = Plan().add(row, Tree([Guess(root)], [-1], []), before, spans=spans, positions=positions, shift=shift)
    first = runner.run(prefill)[0].logits.clone()
    runner.keep([[0]])
    (second,) = runner.run(Plan().add(row, Tree([Guess(last)], [-1], []), shift=shift))
    return torch.cat([first, second.logits])


@torch.no_grad()
def why_images_differ(tower: Tower, model: ModelParts) -> str | None:
    """Returns how the model fails with images, if it does. The tower is not loaded for this."""
    backbone = model.backbone
    config = tower.config(backbone)
    size = _HEIGHT * _WIDTH
    special = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")}
    words = [token for token in range(3, 3 + 2 * _LENGTH) if token not in special]
    ids = torch.tensor(words[:_LENGTH], device=backbone.device) % backbone.vocabulary
    embeds = torch.stack([backbone.embed(ids[start : start + size]) for start in _STARTS])
    for start in _STARTS:
        ids[start : start + size] = config.image_token_id
    grids = []
    if backbone.position_axes > 1:
        merge = config.vision_config.spatial_merge_size
        grids = [torch.tensor([[1, _HEIGHT * merge, _WIDTH * merge]], device=backbone.device)] * len(_STARTS)
    try:
        with in_eval_mode(model.whole):
            expected = _stock_logits(tower, backbone, ids, embeds, grids)
            found = _our_logits(tower, model, ids, embeds, grids)
    except Exception as error:
        return f"it fails on a probe with images ({error!r})"
    is_rough = backbone.stock.dtype.itemsize < 4 or getattr(backbone.config, "quantization_config", None)
    if differ(found, expected, 0.1 if is_rough else None):
        return "on a probe with images, its logits are not those of the stock model"
    return None
