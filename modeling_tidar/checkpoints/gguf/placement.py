"""Says where each weight of the stock model lies in a file, and how to undo what llama.cpp's converter did to it.

This needs only the file's header, so a missing, unknown or misshapen tensor is refused before any weight is read.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .file import GgufFile
from .header import TensorInfo
from .rope import FREQUENCIES, LONG_FACTORS, SHORT_FACTORS

# The file's name for each module of a stock model, by how the module's name ends. A "+" joins tensors by their rows.
_MODULES = {
    "token_embd": "embed_tokens wte word_embeddings",
    "position_embd": "wpe",
    "output": "lm_head",
    "output_norm": "model.norm ln_f",
    "token_embd_norm": "embedding_norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "attn_norm": "input_layernorm operator_norm ln_1 ln_mlp",
    "attn_norm_2": "ln_attn",
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_qkv": "qkv_proj c_attn query_key_value in_proj_qkv",
    "attn_q_norm": "q_norm q_layernorm",
    "attn_k_norm": "k_norm k_layernorm",
    "attn_output": "o_proj self_attn.out_proj attn.c_proj self_attention.dense",
    "ffn_norm": "pre_feedforward_layernorm ffn_norm ln_2",
    "ffn_gate": "gate_proj w1",
    "ffn_up": "up_proj gate_up_proj w3 c_fc dense_h_to_4h",
    "ffn_down": "down_proj w2 mlp.c_proj dense_4h_to_h",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "gate router router.proj",
    "ffn_gate_inp_shexp": "shared_expert_gate",
    "ffn_gate_shexp": "shared_expert.gate_proj",
    "ffn_up_shexp": "shared_expert.up_proj",
    "ffn_gate_shexp+ffn_up_shexp": "shared_mlp.input_linear",
    "ffn_down_shexp": "shared_expert.down_proj shared_mlp.output_linear",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "mamba.norm linear_attn.norm",
    "ssm_out": "mamba.out_proj linear_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
}
# The same for the tensors that are not a module's `weight` or `bias`.
_TENSORS = {
    "ffn_gate_exps.weight+ffn_up_exps.weight": "experts.gate_up_proj",
    "ffn_gate_exps.bias+ffn_up_exps.bias": "experts.gate_up_proj_bias",
    "ffn_down_exps.weight": "experts.down_proj",
    "ffn_down_exps.bias": "experts.down_proj_bias",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.scale": "router.scale",
    "exp_probs_b.bias": "expert_bias e_score_correction_bias",
    "attn_sinks.weight": "sinks",
    "layer_output_scale.weight": "layer_scalar",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
}
# The tensors that the converter may join by their rows, under the name of the result.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclasses.dataclass(frozen=True)
class Piece:
    """Some rows of a tensor in the file."""

    tensor: TensorInfo
    rows: slice


@dataclasses.dataclass(frozen=True)
class Placement:
    """How one weight is made. The steps come in the order of the attributes.

    Attributes:
        shape: The weight's.
        pieces: They are joined along `axis`.
        axis: Where the rows are: -2 in a matrix, and -1 in a vector or a bias. Experts come before that.
        row_order: For each row of the weight, which of those rows it is.
        column_order: The same for its columns.
        undo: What turns the file's values into the stock model's.
        is_transposed: Whether the stock model holds it as (inputs, outputs).
    """

    shape: tuple[int, ...]
    pieces: list[Piece]
    axis: int
    row_order: Tensor | None
    column_order: Tensor | None
    undo: Callable[[Tensor], Tensor] | None
    is_transposed: bool

    @property
    def is_quantized(self) -> bool:
        return not all(piece.tensor.is_float for piece in self.pieces)


def _swapped(outer: int, inner: int, size: int = 1) -> Tensor:
    """Returns the order that turns (outer, inner) runs of `size` rows into (inner, outer) ones."""
    return torch.arange(outer * inner * size, device="cpu").view(outer, inner, size).transpose(0, 1).flatten()


def _split_name(name: str) -> tuple[str, str, str]:
    """Returns the three parts of a name such as "blk.3." + "attn_q" + ".bias"."""
    return re.fullmatch(r"(blk\.\d+\.|)(.*?)(\.weight|\.bias|)", name).groups()  # type: ignore[union-attr,return-value]


def _names_by_ending(norm_after_attention: str) -> dict[str, list[str]]:
    """Returns the names in a file of the tensors that make up a stock weight, by how that weight's name ends."""
    found = {ending: names.split("+") for names, endings in _TENSORS.items() for ending in endings.split()}
    for names, endings in [*_MODULES.items(), (norm_after_attention, "post_attention_layernorm")]:
        for suffix in (".weight", ".bias"):
            found |= {ending + suffix: [name + suffix for name in names.split("+")] for ending in endings.split()}
    return found


class _Placer:
    def __init__(self, file: GgufFile, stock: PreTrainedModel) -> None:
        self._file, self._stock = file, stock
        self._config: Any = stock.config
        self._names = _names_by_ending(file.architecture.norm_after_attention)
        # A tied weight is there once.
        names = {*dict(stock.named_parameters()), *dict(stock.named_buffers())}
        self.shapes = {name: tuple(weight.shape) for name, weight in stock.state_dict().items() if name in names}
        # The shape that each tensor has in a file in which none is fused.
        self._unfused_shapes = {
            in_file: self._piece_shape(name) for name in self.shapes for in_file in self._names_in_file(name)
        }
        self.used: set[str] = set()

    def _names_in_file(self, name: str) -> list[str]:
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        names = next((self._names[ending] for ending in endings if ending in self._names), None)
        if names is None:
            raise ValueError(f"{self._file.path} has no tensor that TiDAR knows as the model's {name}.")
        if getattr(self._config, "num_local_experts", None) == 0:  # Granite 4 calls its one feed-forward layer shared.
            names = [in_file.replace("_shexp", "") for in_file in names]
        layer = next((f"blk.{part}." for part in parts if part.isdigit()), "")
        return [layer + in_file for in_file in names]

    def _is_transposed(self, name: str) -> bool:
        module = self._stock.get_submodule(name.rpartition(".")[0])
        is_transposing = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        return is_transposing and not name.endswith("bias")

    def _axis(self, name: str) -> int:
        return -1 if name.endswith("bias") or len(self.shapes[name]) == 1 else -2

    def _piece_shape(self, name: str) -> tuple[int, ...]:
        shape = list(self.shapes[name])
        if re.search(r"conv(1d)?\.weight$", name):
            del shape[1]
        if self._is_transposed(name):
            shape[-2:] = shape[-1], shape[-2]
        shape[self._axis(name)] //= len(self._names_in_file(name))
        return tuple(shape)

    def _tensor(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        """Returns a tensor of the file with this shape. The converter gives some vectors a second dimension."""
        tensor = self._file.tensors[name]
        is_vector = math.prod(shape) == max(shape) and tensor.is_float
        if tensor.shape != shape and not (is_vector and math.prod(tensor.shape) == math.prod(shape)):
            raise ValueError(f"{self._file.path} has the tensor {name} in the shape {tensor.shape}, not {shape}.")
        self.used.add(name)
        return dataclasses.replace(tensor, shape=shape)

    def _piece(self, name: str, axis: int) -> Piece:
        if name in self._file.tensors:
            return Piece(self._tensor(name, self._unfused_shapes[name]), slice(None))
        layer, stem, suffix = _split_name(name)
        for fused, stems in _FUSED.items():
            if stem in stems and (tensor := self._file.tensors.get(layer + fused + suffix)):
                shapes = [self._unfused_shapes.get(layer + member + suffix) for member in stems]
                rows = [shape[axis] if shape else 0 for shape in shapes]
                start = sum(rows[: stems.index(stem)])
                whole = list(self._unfused_shapes[name])
                # A layer that reuses another's keys and values does not say how many rows a file has for them.
                whole[axis] = sum(rows) if all(rows) else max(sum(rows), tensor.shape[axis])
                rows_of_piece = slice(start, start + rows[stems.index(stem)])
                return Piece(self._tensor(layer + fused + suffix, tuple(whole)), rows_of_piece)
        raise ValueError(f"{self._file.path} lacks the tensor {name}.")

    def _row_order(self, name: str, rows: int) -> Tensor | None:
        config = self._config
        if self._file.architecture.interleaves_heads and re.search(r"\.[qk]_proj\.", name):
            heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
            return torch.arange(rows, device="cpu").view(heads, -1, 2).mT.flatten()
        if "gate_up_proj" in name and config.model_type == "gpt_oss":  # It has a gate and what that scales in turn.
            return _swapped(2, rows // 2)
        if "query_key_value" in name:  # Falcon has each key and value head after the queries that it serves.
            heads, kv_heads = config.num_attention_heads, config.num_kv_heads
            sizes = [count * config.head_dim for count in (heads, kv_heads, kv_heads)]
            parts = torch.arange(rows, device="cpu").split(sizes)
            return torch.cat([part.view(kv_heads, -1) for part in parts], 1).flatten()
        if re.search(r"linear_attn\.(in_proj_[ab]\.|A_log|dt_bias)", name):
            return self._value_head_order(rows, 1)
        if re.search(r"linear_attn\.(in_proj_qkv|in_proj_z|conv1d)\.", name):
            return self._value_head_order(rows, config.linear_value_head_dim)
        return None

    def _column_order(self, name: str) -> Tensor | None:
        if name.endswith("linear_attn.out_proj.weight"):
            return self._value_head_order(self.shapes[name][1], self._config.linear_value_head_dim)
        return None

    def _value_head_order(self, length: int, head_size: int) -> Tensor | None:
        """Qwen3.5 has the value heads of one key head side by side, and a file has them in rounds. They come last."""
        key_heads, value_heads = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        if key_heads == value_heads:
            return None
        start = length - value_heads * head_size
        values = _swapped(value_heads // key_heads, key_heads, head_size)
        return torch.cat([torch.arange(start, device="cpu"), start + values])

    def _undo(self, name: str) -> Callable[[Tensor], Tensor] | None:
        if name.endswith("A_log"):
            return lambda rates: torch.log(-rates)
        if self._file.architecture.adds_one_to_norms and name.endswith("norm.weight") and "linear_attn" not in name:
            return lambda gains: gains - 1
        return None

    def place(self, name: str) -> Placement:
        axis, names = self._axis(name), self._names_in_file(name)
        return Placement(
            self.shapes[name],
            [self._piece(in_file, axis) for in_file in names],
            axis,
            self._row_order(name, self._piece_shape(name)[axis] * len(names)),
            self._column_order(name),
            self._undo(name),
            self._is_transposed(name),
        )


def _is_needless(name: str, config: Any) -> bool:
    """Whether the stock model does without a tensor, as it does when it loads the original checkpoint."""
    layer, stem, _ = _split_name(name)
    if not layer:
        return name in (FREQUENCIES, LONG_FACTORS, SHORT_FACTORS)  # The config holds them.
    index = int(layer.split(".")[1])
    is_of_mtp_head = index >= config.num_hidden_layers and config.model_type.startswith("qwen3_5")
    reuses_keys = 0 < config.num_hidden_layers - index <= getattr(config, "num_kv_shared_layers", 0)
    return is_of_mtp_head or (reuses_keys and stem in ("attn_k", "attn_v", "attn_k_norm"))


def placements_in(file: GgufFile, stock: PreTrainedModel) -> dict[str, Placement]:
    """Returns the placement of each tensor in the state dict of `stock`, which may be on the meta device.

    Raises `ValueError` unless the file has exactly the tensors that this model needs.
    """
    placer = _Placer(file, stock)
    placements = {name: placer.place(name) for name in placer.shapes}
    if unknown := [name for name in file.tensors if name not in placer.used and not _is_needless(name, stock.config)]:
        raise ValueError(f"{file.path} has tensors that TiDAR does not know: {', '.join(unknown[:5])}.")
    return placements
