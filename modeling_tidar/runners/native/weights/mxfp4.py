"""Loads gpt-oss with its experts as packed weights in MXFP4, which have the very values of its files."""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from ....checkpoints import prequantized
from ....checkpoints.conversion import Report, note_loaded_from
from ....checkpoints.downloads import find_file, hub_options_in, place_in
from ....checkpoints.prequantized import BLOCKS, SCALES
from ....checkpoints.tensor_files import TensorFiles
from .. import library
from .packed import PackedWeight

# With these, the caller says itself how the files are to be read.
_OTHER_WAYS = {"config", "quantization_config", "variant", "key_mapping"}


def is_kept(settings: dict[str, Any], options: dict[str, Any]) -> bool:
    """Whether `load_mxfp4` takes a model with this config, and these options of `from_pretrained`."""
    is_mxfp4 = prequantized.quantization_in(settings).get("quant_method") == "mxfp4"
    return is_mxfp4 and settings.get("model_type") == "gpt_oss" and not options.keys() & _OTHER_WAYS


def _as_in_gguf(blocks: Tensor, scales: Tensor) -> Tensor:
    """Returns the bytes of an expert's rows, from (rows, blocks, 16) levels and (rows, blocks) exponents.

    A byte of Transformers holds two neighbours. In GGUF it holds the same place in both halves of a block.
    """
    first, second = blocks.chunk(2, -1)
    even = (first & 15) | (second << 4)
    odd = (first >> 4) | (second & 240)
    return torch.cat([scales[..., None], torch.stack([even, odd], -1).flatten(-2)], -1).flatten(1)


def _experts(files: TensorFiles, name: str, arena: Any, dtype: torch.dtype) -> PackedWeight:
    tensors = files.read([name + BLOCKS, name + SCALES])
    rows = map(_as_in_gguf, tensors[name + BLOCKS], tensors[name + SCALES])
    matrices = [arena.from_gguf(library.instruction_set(), "MXFP4", expert, library.threads()) for expert in rows]
    return PackedWeight.of(matrices, dtype, is_transposed=True, is_stacked=True)


def load_mxfp4(name: str, options: dict[str, Any], report: Report | None) -> PreTrainedModel:
    """Takes what `load_backbone` does. The other weights keep the dtype that they were saved in."""
    hub = hub_options_in(options) | place_in(options)
    given = {key: value for key, value in options.items() if key != "dtype"}
    config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **given)
    prequantized.check_tensors(name, vars(config).pop("quantization_config"), **hub)

    files, arena = TensorFiles(name, **hub), library.cpp.Arena()
    dtype = config.dtype or torch.bfloat16
    names = list(files.shapes())
    tensors = files.slices(key for key in names if not key.endswith((BLOCKS, SCALES)))
    for weight in (key.removesuffix(BLOCKS) for key in names if key.endswith(BLOCKS)):
        tensors[weight] = _experts(files, weight, arena, dtype)

    loading = {"dtype": dtype, "use_kernels": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
    if "generation_config" not in options and find_file(name, GENERATION_CONFIG_NAME, **hub):
        loading["generation_config"] = GenerationConfig.from_pretrained(name, **hub)
    unused = {key: value for key, value in unused.items() if key in options and key not in hub}
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    stock, found = model_class.from_pretrained(None, config=config, state_dict=tensors, **unused | loading)
    prequantized.check_loaded(name, stock, found)
    if report is not None:
        report.update(found)
    stock.name_or_path = stock.config.name_or_path = name
    note_loaded_from(stock, name, hub.get("subfolder"))
    return stock
