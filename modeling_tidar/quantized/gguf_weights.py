"""Builds a stock model around the tensors of a GGUF file. Its blocks become packed weights, with the same values."""

import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

from ..checkpoints.gguf_file import FAMILIES, FLOATS, GgufFile
from ..drafter.parts import ModelParts
from ..internals import gguf_conversions
from ..runners.native import library
from ..runners.native.packed import PackedWeight
from .packing import groups_of, replace

_REPACKED = "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0"
# The `gguf` package does not know the names of experts and routers in Transformers 5.
_OF_EXPERTS = {
    "experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "experts.down_proj": ("ffn_down_exps",),
    "router.weight": ("ffn_gate_inp",),
    "gate.weight": ("ffn_gate_inp",),
}


class _Stored(NamedTuple):
    """A tensor as a file has it: floats, or the bytes of its rows in the type `kind`."""

    data: Tensor
    kind: str | None = None

    def floats(self) -> Tensor:
        if self.kind is None:
            return self.data
        return torch.from_numpy(gguf.dequantize(self.data.numpy(), gguf.GGMLQuantizationType[self.kind]))


def _read(file: GgufFile, name: str) -> _Stored:
    if name not in file.tensors:
        raise ValueError(f"{file.path} lacks the tensor {name}.")
    kind, data = file.tensors[name].kind, torch.from_numpy(file.bytes_of(name))
    if kind not in FLOATS:
        return _Stored(data, kind)
    return _Stored(data.view(getattr(torch, FLOATS[kind])).clone())  # Each mapping that stayed would hold a file open.


def _joined(parts: list[_Stored]) -> _Stored:
    """Joins the rows of each expert."""
    if len({part.kind for part in parts}) > 1:
        parts = [_Stored(part.floats()) for part in parts]
    return parts[0] if len(parts) == 1 else _Stored(torch.cat([part.data for part in parts], 1), parts[0].kind)


def _by_gguf_names(file: GgufFile, stock: Any) -> Iterator[tuple[str, _Stored]]:
    """Yields each weight with its name in the model, and undoes what llama.cpp's converter has done to it."""
    config, left = stock.config, file.tensors.keys() - {"rope_freqs.weight"}
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, _ in list(stock.named_parameters()):
        sources = [names.get_name(name, (".weight", ".bias")) or name]
        if (found := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.(.*)", name)) and found[2] in _OF_EXPERTS:
            sources = [f"blk.{found[1]}.{source}.weight" for source in _OF_EXPERTS[found[2]]]
        stored, left = _joined([_read(file, source) for source in sources]), left - {*sources}
        if re.search(r"[qk]_proj", name) and not file.architecture.startswith(("qwen", "gemma")):
            # The file has the two halves of each head in turn, since llama.cpp rotates neighbours.
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            stored = _Stored(stored.data.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2), stored.kind)
        yield name, _Stored(stored.data.float() - 1) if "norm" in name and file.architecture == "gemma3" else stored
    for name in sorted(left):
        raise ValueError(f"{file.path} has the tensor {name}, which TiDAR does not know.")
    if "rope_freqs.weight" in file.tensors:
        scaled, factors = stock.model.rotary_emb.inv_freq, _read(file, "rope_freqs.weight").floats()
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(factors)) / len(factors))
        if not torch.allclose(scaled * factors, plain, rtol=1e-3, atol=0):
            raise ValueError(f"{file.path} scales its rotary frequencies in another way than Llama 3 does.")


def _by_transformers_names(file: GgufFile, stock: Any) -> Iterator[tuple[str, _Stored]]:
    """The same where Transformers knows what to undo."""
    known = dict(stock.named_parameters()).keys()
    for name, sources, keeps_blocks, convert in gguf_conversions(file.architecture, stock.config, file.tensors):
        if name in known:
            parts = [_read(file, source) for source in sources]
            if not keeps_blocks or len({part.kind for part in parts}) > 1:
                parts = [_Stored(part.floats()) for part in parts]
            yield name, _Stored(convert([part.data for part in parts]), parts[0].kind)


def _packed(stored: _Stored, arena: Any) -> PackedWeight:
    """A type without a tile is rounded to Q8_0, some rows at a time."""
    blocks, kind, eight_bits = (
        stored.data.reshape(-1, stored.data.shape[-1]),
        stored.kind,
        gguf.GGMLQuantizationType.Q8_0,
    )
    if kind not in _REPACKED:
        parts = (_Stored(rows, kind).floats().float().numpy() for rows in blocks.split(4096))
        blocks, kind = torch.from_numpy(np.concatenate([gguf.quantize(part, eight_bits) for part in parts])), "Q8_0"
    experts = blocks.view(-1, stored.data.shape[-2], blocks.shape[1])
    matrices = [arena.from_gguf(library.instruction_set(), kind, own, library.threads()) for own in experts]
    return PackedWeight.of(matrices, torch.float32, is_stacked=stored.data.ndim == 3)


def load_gguf(file: GgufFile, dtype: Any = None, attn_implementation: str | None = None) -> PreTrainedModel:
    """Returns the stock model. Without a `dtype`, its other weights get bfloat16 if that holds them."""
    with init_empty_weights(), no_init_weights():
        stock = AutoModelForCausalLM.from_config(file.config, attn_implementation=attn_implementation)
    stock.tie_weights()
    arena, weights, others = library.cpp and library.cpp.Arena(), {}, set()
    for name, stored in (_by_gguf_names if file.architecture in FAMILIES else _by_transformers_names)(file, stock):
        is_packed = arena and stored.kind and stored.data.ndim > 1
        weights[name] = _packed(stored, arena) if is_packed else stored.floats()
        others |= {stored.kind} - {None, *(_REPACKED if arena else ())}
    for name, weight in stock.named_parameters():
        if name not in weights or weights[name].shape != weight.shape:
            raise ValueError(f"{file.path} has no tensor of the shape {tuple(weight.shape)} for {name}.")
    if others:
        how = "to 8 bits, which takes more memory" if arena else f"to floats: {library.why_missing}"
        warnings.warn(
            f"The {', '.join(sorted(map(str, others)))} tensors of {file.path} are widened {how}.", stacklevel=1
        )
    if dtype in (None, "auto"):
        floats = (weight for weight in weights.values() if not isinstance(weight, PackedWeight))
        fits = all((own.bfloat16() == own).all() for own in floats)
        dtype = "bfloat16" if fits else "float16" if file.kinds == {"F16", "F32"} else "float32"
    stock.config.dtype = dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    stock.load_state_dict({name: weights.pop(name).to(dtype) for name in list(weights)}, strict=False, assign=True)
    stock.tie_weights()
    stock.generation_config, stock.name_or_path = file.generation_config(), file.path
    return stock.eval()


def pack_the_rest(model: ModelParts) -> None:
    """Rounds to 8 bits each layer that a file has as floats, and that shares its input with a packed one."""
    arena, packed = library.cpp.Arena(), dict[int, Tensor]()
    for group in groups_of(model):
        if len(left := [weight for weight, _ in group if type(weight) is nn.Parameter]) < len(group):
            packed |= {id(weight): _packed(_Stored(weight.detach()), arena).to(weight.dtype) for weight in left}
    replace(model.backbone.stock, packed)
