"""What suits the machine that trains."""

import torch


def fast_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16 where the device has instructions for it, and otherwise float32."""
    if device.type == "cpu":
        flags = torch.cpu.get_capabilities()
        is_fast = any(flags.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))
    else:
        is_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_fast else torch.float32


def batch_size_on(device: torch.device) -> int:
    """Returns how many texts to write at once. On a CPU, more are no faster."""
    return 64 if device.type == "cpu" else 256
