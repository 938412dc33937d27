"""Builds and loads the native operators in `kernel.cpp`, and packs weights for them."""

import contextlib
import hashlib
import math
import mmap
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

PANEL = 32
_SOURCES = [Path(__file__).with_name(name) for name in ("kernel.cpp", "kernel.h")]
_FLAGS = "-O3 -std=c++20 -ffp-contract=fast -shared -fPIC -fopenmp"


def cache_folder() -> Path:
    """Returns the folder for compiled code."""
    return Path(torch.hub.get_dir()).parent / "tidar"


def _instruction_flags() -> str | None:
    """Follows PyTorch's own choice of instructions, which `ATEN_CPU_CAPABILITY` can lower."""
    bf16 = " -mavx512bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else ""
    flags = {"AVX2": "-mfma -mavx2", "AVX512": f"-mfma -mavx512f -mavx512bw -mavx512vl -mavx512dq{bf16}"}
    return flags.get(torch.backends.cpu.get_cpu_capability())


def kernel_is_supported() -> bool:
    """Whether the kernel can run here. Code loaded from a checkpoint comes without its source."""
    return sys.platform == "linux" and _SOURCES[0].exists() and _instruction_flags() is not None


def load_kernel() -> None:
    """Makes `torch.ops.tidar_native` available. Raises `OSError` where it cannot be compiled."""
    if hasattr(torch.ops.tidar_native, "linear"):
        return
    flags = f"{_FLAGS} {_instruction_flags()}"
    recipe = b"".join(map(Path.read_bytes, _SOURCES)) + f"{flags} {torch.__version__}".encode()
    library = cache_folder() / f"kernel-{hashlib.sha256(recipe).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        home = Path(torch.__file__).parent
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch) / library.name
            command = [os.environ.get("CXX", "g++"), *flags.split(), f"-I{home / 'include'}", str(_SOURCES[0])]
            command += [f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10", "-o", str(built)]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                raise OSError(f"{command[0]} could not compile the kernel: {result.stderr[-2000:]}")
            built.replace(library)
    torch.ops.load_library(str(library))

    @torch.library.register_fake("tidar_native::linear")
    def _(input: Tensor, weight: Tensor, bias: Tensor, down: Tensor, is_mask: Tensor, width: int) -> Tensor:
        return input.new_empty(*input.shape[:-1], width)

    torch.library.register_fake("tidar_native::attention", attention_shape)


def attention_shape(query: Tensor, *others: object) -> Tensor:
    """Tells the compiler what an attention operator returns."""
    return query.new_empty(query.shape[1], query.shape[0], query.shape[2])


class Arena:
    """Memory in huge pages. A step reads all of the weights, and small pages cost it a third more time."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def take(self, shape: tuple[int, ...]) -> Tensor:
        """Returns bfloat16 zeros."""
        size = 2 * math.prod(shape)
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, 1 << 28), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # Linux can be built without huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(memory)
        taken, self._free = self._free[:size], self._free[size:]
        return torch.frombuffer(taken, dtype=torch.bfloat16).view(shape)


def pack(weights: list[Tensor], into: Tensor | Arena) -> Tensor:
    """Returns (outputs, inputs) weights, side by side, as (panels, pairs of inputs, PANEL, 2), filled up with zeros."""
    parts = []
    for weight in weights:
        if weight.shape[1] % 2 or len(weight) % PANEL:
            weight = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2, 0, -len(weight) % PANEL))
        parts.append(weight.reshape(-1, PANEL, weight.shape[1] // 2, 2).transpose(1, 2))
    pairs = [part.shape[1] for part in parts]
    packed = into.take((len(parts[0]), sum(pairs), PANEL, 2)) if isinstance(into, Arena) else into
    for place, part in zip(packed.split(pairs, 1), parts, strict=True):
        place.data.copy_(part)
    return packed
