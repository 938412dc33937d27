"""Writes a Llama model as GGUF files, with the tensors that llama.cpp's converter and quantizer give."""

import ctypes
import sys
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .llama import library


def _interleaved(weight: Tensor, head_size: int) -> Tensor:
    """Reorders each head's rows: llama.cpp rotates neighbours, where Transformers rotates the head's two halves."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)


def _write_bfloat16(stock: PreTrainedModel, path: Path) -> None:
    import gguf

    config = stock.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")  # The benchmark gives and takes token ids.
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in stock.named_parameters():
        weight, new_name = parameter.detach().cpu(), names.get_name(name, try_suffixes=(".weight", ".bias"))
        if new_name is None:
            raise ValueError(f"llama.cpp has no place for the model's {name}.")
        if ".q_proj." in name or ".k_proj." in name:
            weight = _interleaved(weight, config.head_dim)
        if weight.ndim == 1:
            writer.add_tensor(new_name, weight.float().numpy())
        else:
            raw = weight.bfloat16().contiguous().view(torch.uint8).numpy()
            writer.add_tensor(new_name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(source: Path, path: Path, file_type: str) -> None:
    llama = library()
    settings = llama.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}"), torch.get_num_threads()
    if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise OSError(f"llama.cpp could not write {path}. Is the disk full?")


def write_gguf_files(stock: PreTrainedModel, file_types: Collection[str], folder: Path) -> list[Path]:
    """Returns a new file in `folder` for each of `file_types`, such as "BF16" and "Q8_0"."""
    config = stock.config
    if config.model_type != "llama" or (config.hidden_act, config.rope_parameters["rope_type"]) != ("silu", "default"):
        raise ValueError(
            "GGUF files are written only for Llama models with unscaled rotary positions. Convert this one with "
            "llama.cpp's convert_hf_to_gguf.py, and give --gguf."
        )
    print(f"Writing the model for llama.cpp as {', '.join(file_types)}.", file=sys.stderr)
    _write_bfloat16(stock, folder / "BF16.gguf")
    for file_type in set(file_types) - {"BF16"}:
        _quantize(folder / "BF16.gguf", folder / f"{file_type}.gguf", file_type)
    return [folder / f"{file_type}.gguf" for file_type in file_types]
