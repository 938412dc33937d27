"""Builds a stock model around the tensors of a GGUF file. Its blocks become packed weights, with the same values."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import gguf
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

from ....checkpoints.gguf.file import GgufFile
from ....checkpoints.gguf.placement import Piece, Placement, placements_in
from ....model.parts import ModelParts
from .. import library
from ..families import FAMILIES
from .groups import groups_of
from .packed import PackedWeight
from .quantize import replace_weights

_GROUP = 32  # The columns that share a scale in a packed weight.
_ROWS_AT_ONCE = 4096  # Of a matrix that passes through float32.


def _rows_of(piece: Piece, axis: int) -> Tensor:
    """Maps a piece into memory: floats, or the bytes of its blocks."""
    content = piece.tensor.mapped()
    return content[..., piece.rows] if axis == -1 else content[..., piece.rows, :]


def _as_floats(rows: Tensor, kind: str) -> Iterator[Tensor]:
    """Yields the values of a matrix in float32, some rows at a time."""
    for some in rows.split(_ROWS_AT_ONCE):
        if some.is_floating_point():
            yield some.float()
        else:
            yield torch.from_numpy(gguf.dequantize(some.numpy(), gguf.GGMLQuantizationType[kind]))


def _in_eight_bits(parts: Iterable[Tensor]) -> Tensor:
    """Returns the blocks of these rows in Q8_0."""
    return torch.cat([torch.from_numpy(gguf.quantize(part.numpy(), gguf.GGMLQuantizationType.Q8_0)) for part in parts])


def _from_blocks(arena: Any, kind: str, blocks: Tensor) -> Any:
    return arena.from_gguf(library.instruction_set(), kind, blocks, library.threads())


def _plain(placement: Placement, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a weight in floating point. Blocks are widened to `dtype`, and floats stay as the file has them."""
    parts = []
    for piece in placement.pieces:
        rows = _rows_of(piece, placement.axis)
        if not piece.tensor.is_float:
            widened = [some.to(dtype) for some in _as_floats(rows.reshape(-1, rows.shape[-1]), piece.tensor.kind)]
            rows = torch.cat(widened).view(*rows.shape[:-1], -1)
        parts.append(rows)
    values = torch.cat(parts, placement.axis)  # This copies. Each mapping that stayed would hold a file open.
    for axis, order in ((placement.axis, placement.row_order), (-1, placement.column_order)):
        if order is not None:
            values = values.index_select(axis, order)
    if placement.undo:
        values = placement.undo(values.float())
    return (values.mT.contiguous() if placement.is_transposed else values).view(placement.shape)


def _keeps_levels(placement: Placement) -> bool:
    """Whether the runner can take the blocks as they are."""
    kinds = {piece.tensor.kind for piece in placement.pieces}
    if len(kinds) > 1 or not kinds <= {*library.cpp.gguf_types()}:
        return False
    if placement.column_order is None:
        return True
    groups = placement.column_order.view(-1, _GROUP)
    return groups.equal(groups[:, :1] // _GROUP * _GROUP + torch.arange(_GROUP, device="cpu"))


def _packed(placement: Placement, arena: Any, dtype: torch.dtype) -> PackedWeight:
    """Packs one matrix, or one expert after another. What cannot keep its levels is rounded to Q8_0."""
    keeps_levels = _keeps_levels(placement)
    columns = placement.column_order
    kinds = [piece.tensor.kind for piece in placement.pieces]
    is_stacked = len(placement.shape) == 3
    stacks = [_rows_of(piece, -2) if is_stacked else _rows_of(piece, -2)[None] for piece in placement.pieces]
    if columns is not None:
        arena = library.cpp.Arena()  # `with_columns` makes a copy, and then this memory can go.
    matrices = []
    for parts in zip(*stacks, strict=True):
        if keeps_levels:
            blocks = torch.cat(parts) if len(parts) > 1 else parts[0]
        else:
            floats = (some for part, kind in zip(parts, kinds, strict=True) for some in _as_floats(part, kind))
            blocks = _in_eight_bits(some if columns is None else some[:, columns] for some in floats)
        if placement.row_order is not None:
            blocks = blocks[placement.row_order]
        matrices.append(_from_blocks(arena, kinds[0] if keeps_levels else "Q8_0", blocks))
    weight = PackedWeight.of(matrices, dtype, None, placement.is_transposed, is_stacked)
    return weight.with_columns(columns) if keeps_levels and columns is not None else weight


def _dtype_for(file: GgufFile, floats: dict[str, Tensor]) -> torch.dtype:
    """Returns bfloat16 if the model was most likely made in it. A file with any 16-bit tensor never gets float32."""
    kinds = {tensor.kind for tensor in file.tensors.values()}
    # Makers keep these in float32 beside bfloat16 weights, and Transformers rounds them as it loads the original.
    in_float32 = ("A_log", "dt_bias", "linear_attn.norm.weight", "mamba.D")
    others = (weight for name, weight in floats.items() if not name.endswith(in_float32))
    if "BF16" in kinds or all((weight.bfloat16() == weight).all() for weight in others):
        return torch.bfloat16
    if "F16" not in kinds:
        return torch.float32
    # Float16 may overflow, as it does in Gemma, and beside blocks its last bits are worth nothing.
    return torch.bfloat16 if file.is_quantized or file.config.model_type.startswith("gemma") else torch.float16


def why_widened(file: GgufFile) -> str | None:
    """Returns why a file's blocks cannot become packed weights, if they cannot."""
    if library.why_missing:
        return library.why_missing
    model_type = file.config.model_type
    return None if model_type in FAMILIES else f"it does not know {model_type} models"


def _warn_of_growth(file: GgufFile, quantized: Iterable[Placement]) -> None:
    if reason := why_widened(file):
        how = f"to floats. They need the native runner, but {reason}"
    else:
        how = "to 8 bits, which takes more memory"
        quantized = [placement for placement in quantized if not _keeps_levels(placement)]
    if kinds := sorted({piece.tensor.kind for placement in quantized for piece in placement.pieces}):
        warnings.warn(f"{', '.join(kinds)} tensors of {file.path} are widened {how}.", stacklevel=1)


def load_gguf(file: GgufFile, dtype: Any = None, attn_implementation: str | None = None) -> PreTrainedModel:
    """Returns the stock model."""
    with init_empty_weights(), no_init_weights():
        stock = AutoModelForCausalLM.from_config(file.config, attn_implementation=attn_implementation)
    stock.tie_weights()
    placements = placements_in(file, stock)
    quantized = {name: placement for name, placement in placements.items() if placement.is_quantized}
    _warn_of_growth(file, quantized.values())
    parameters = dict(stock.named_parameters()).keys()
    # Buffers, such as the bias by which experts are chosen, stay in float32.
    state = {name: _plain(placements[name], torch.float32) for name in placements.keys() - parameters}
    floats = {name: _plain(placements[name]) for name in parameters if name not in quantized}
    if dtype in (None, "auto"):
        dtype = _dtype_for(file, floats)
    elif isinstance(dtype, str):
        dtype = getattr(torch, dtype)
    stock.config.dtype = dtype
    state |= {name: floats.pop(name).to(dtype) for name in list(floats)}
    arena = None if why_widened(file) else library.cpp.Arena()
    for name, placement in quantized.items():
        is_packed = arena is not None and placement.axis == -2
        state[name] = _packed(placement, arena, dtype) if is_packed else _plain(placement, dtype).to(dtype)
    stock.load_state_dict(state, strict=False, assign=True)
    stock.tie_weights()
    stock.generation_config = file.generation_config()
    stock.name_or_path = file.path
    return stock.eval()


def pack_the_rest(model: ModelParts) -> None:
    """Rounds to 8 bits each layer that a file has as floats, and that shares its input with a packed one."""
    arena = library.cpp.Arena()
    packed: dict[int, Tensor] = {}
    for group in groups_of(model):
        weights = [weight.parameter for weight in group]
        if not any(isinstance(weight, PackedWeight) for weight in weights):
            continue
        for weight in weights:
            if type(weight) is nn.Parameter:
                matrix = _from_blocks(arena, "Q8_0", _in_eight_bits(_as_floats(weight.detach(), "F32")))
                packed[id(weight)] = PackedWeight.of([matrix], weight.dtype)
    replace_weights(model.backbone.stock, packed, in_embeddings=False)
