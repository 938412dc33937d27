"""PyTorch in place of vLLM's compiled CPU operators. `.ci/vllm` copies this over vLLM's extension modules."""

import torch
import triton
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def write_entries(key, value, keys, values, places, *_):
    kept = (places >= 0).nonzero()[:, 0]
    block, offset = places[kept] // keys.shape[2], places[kept] % keys.shape[2]
    assert block.all(), "Block 0 belongs to no request."
    keys[block, :, offset], values[block, :, offset] = key[kept], value[kept]


def attend(query, keys, values, output, starts, lengths, scale, is_causal, slopes, window, tables, softcap, *_):
    assert is_causal and slopes is None and not softcap
    for start, end, length, table in zip(starts.tolist(), starts[1:].tolist(), lengths.tolist(), tables, strict=False):
        blocks = table[: -(-length // keys.shape[2])]
        key, value = (own[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for own in (keys, values))
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        seen = (behind >= 0) & (behind < (window if window > 0 else length))
        own = query[start:end].transpose(0, 1)
        own = torch.nn.functional.scaled_dot_product_attention(own, key, value, seen, scale=scale, enable_gqa=True)
        output[start:end] = own.transpose(0, 1)


def store(builder, places, values, mask, *options, stock=InterpreterBuilder.create_masked_store):
    """Triton's interpreter gives integers for a mask that is combined with a scalar, and then refuses them."""
    return stock(builder, places, values, TensorHandle(mask.data.astype(bool), mask.dtype), *options)


InterpreterBuilder.create_masked_store = store
libdevice.log1p = lambda values: triton.language.log(1 + values)  # The interpreter has no such library.
vars(torch.ops._C).update(
    gelu_new=None,  # A layer looks it up, and with no custom operators never calls it.
    init_cpu_memory_env=lambda *_: None,
    get_scheduler_metadata=lambda *_: torch.empty(0),
    cpu_attn_has_isa=lambda name: name == "vec",
    cpu_attn_reshape_and_cache=write_entries,
    cpu_attention_with_kv_cache=attend,
)
