"""Describes a model to the C++ code. `src/model.h` says what each value means."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...drafting.plan import Limits
from ...model.parts import ModelParts
from .library import cpp
from .matrices import Linear, Matrices
from .rotary import RotaryTables
from .runner import NativeModel
from .sublayers import Sublayers, first_of


@contextlib.contextmanager
def refusing_surprises() -> Iterator[None]:
    """Raises `NotImplementedError` where describing a model meets a module or a size that its family does not have."""
    try:
        yield
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise NotImplementedError(f"the model is not built as it expects: {str(error).rstrip('.')}") from error


def describe(model: ModelParts, matrices: Matrices, quantized: str | None) -> NativeModel:
    """Raises `NotImplementedError` for a model that the C++ code cannot take.

    `quantized` may also be "exact", for a model that computes in float32 alone, copies no weight and cannot guess.
    """
    backbone = model.backbone
    with refusing_surprises():
        description, ends, projections = description_of(model, matrices, quantized)
        core = cpp.Model(description)
    rotary = first_of(backbone.decoder, "rotary_emb")
    names = {module: name for name, module in backbone.stock.named_modules(prefix="backbone")}
    return NativeModel(
        core,
        Limits.of(model, pads=False, grain=core.slot_grain),
        None if rotary is None else RotaryTables(rotary, backbone.positions, backbone.position_axes),
        ends,
        backbone.embeddings.embedding_dim,
        backbone.embeddings.weight.dtype,
        [[names[layer] for layer in layers] for layers in projections],
    )


def description_of(
    model: ModelParts, matrices: Matrices, quantized: str | None
) -> tuple[Any, list[int], list[list[nn.Module]]]:
    """Also returns the index at which each layer's sublayers end, and the linear layers of each projection."""
    backbone, sublayers = model.backbone, Sublayers(model, matrices, quantized)
    decoder: Any = backbone.decoder
    layers = getattr(decoder, sublayers.family.layers)[: backbone.config.num_hidden_layers]
    described = list(map(sublayers.of, layers))
    head, output = backbone.head(), sublayers.projection(backbone.output_layer)
    is_bfloat16 = backbone.embeddings.weight.dtype == torch.bfloat16 and quantized != "exact"
    description = cpp.Description(
        embeddings=matrices.in_place(backbone.embeddings.weight),
        mask_embeddings=matrices.in_place(model.drafter.mask_embeddings.weight),
        token_scale=_scale_of(backbone.embeddings),
        input_scale=getattr(decoder, "embedding_multiplier", 1),
        sublayers=[sublayer for layer in described for sublayer in layer],
        norm=sublayers.norm(getattr(decoder, sublayers.family.norm), sublayers.width),
        head=output,
        logit_scale=head.scale,
        logit_cap=head.cap or 0,
        cache_format=cpp.Format.bfloat16 if is_bfloat16 else cpp.Format.float32,
        mask_limit=min(backbone.positions.drafting_limit, 1 << 30),
    )
    if hasattr(decoder, "wpe"):
        description.positions = matrices.in_place(decoder.wpe.weight)
    projections: list[list[nn.Module]] = [*sublayers.projections, [backbone.output_layer]]
    if backbone.reads_ids:
        projections.append([decoder.per_layer_model_projection])
        description.layer_inputs = cpp.LayerInputs(
            table=matrices.in_place(decoder.embed_tokens_per_layer.weight),
            token_scale=_scale_of(decoder.embed_tokens_per_layer),
            projection=sublayers.projection(decoder.per_layer_model_projection),
            projection_scale=decoder.per_layer_model_projection_scale,
            norm=sublayers.norm(decoder.per_layer_projection_norm, decoder.hidden_size_per_layer_input),
            scale=decoder.per_layer_input_scale,
        )
    if quantized != "exact":
        description.guessing = _guessing(model, matrices, output if quantized == "int4" else None)
    return description, list(itertools.accumulate(map(len, described))), projections


def _scale_of(embeddings: Any) -> float:
    scale = getattr(embeddings, "embed_scale", None)
    return 1 if scale is None else float(scale.to(embeddings.weight.dtype))


def _guessing(model: ModelParts, matrices: Matrices, rough_head: Any) -> Any:
    """`rough_head` is the output layer in 4 bits, if there is one already."""
    output, drafter = model.backbone.output_layer.weight, model.drafter
    if rough_head is None or drafter.vocabulary:
        first_rows = output[: drafter.vocabulary]
        rough_head = matrices.projection([Linear(first_rows, first_rows)], "int4")
    guessing = cpp.Guessing(rough_head=rough_head, head_rows=matrices.in_place(output))
    if drafter.head:
        weights = drafter.head.mix, drafter.head.out
        guessing.mix, guessing.out = (matrices.projection([Linear(weight, weight)], "int8") for weight in weights)
    return guessing
