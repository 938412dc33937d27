"""What one benchmark compares: its prompts, its models and GGUF files by precision, and their engines."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..data.batches import stops_of
from ..modeling_tidar import TiDARForCausalLM
from .engines import STOCK_WAYS, WAYS, Engine, make_engine
from .llama import Llama, LlamaProcess, fastest

QUANTIZED = {"int8": "Q8_0", "int4": "Q4_0"}


def file_types_for(precision: str) -> tuple[str, ...]:
    """Returns the types of GGUF file that a precision is compared with, the best match first."""
    return (QUANTIZED[precision],) if precision in QUANTIZED else ("BF16", "F16", "F32")


class Entry(NamedTuple):
    """One row of a table: a key of `WAYS` in one precision, or "llama.cpp" on one type of file."""

    name: str  # Its key in JSON, such as "off" or "off:int8".
    description: str
    way: str
    precision: str


@dataclass
class Lineup:
    """All that a measurement needs. A precision is a dtype or a key of `QUANTIZED`, and the first is the main one."""

    model: Callable[[str], TiDARForCausalLM]  # Gives the model of a precision, ready to generate.
    dtype: str  # That of the stock model.
    precisions: list[str]
    sampling: dict[str, Any]  # The arguments of `generate` that any model takes.
    drafting: dict[str, Any]  # Those that only TiDAR takes.
    prompts: list[list[int]]
    max_new_tokens: int
    repeats: int
    llama_process: LlamaProcess
    files: dict[str, str]  # The paths of GGUF files, by file type.
    is_loaded_from_file: bool = False  # Whether the model itself was loaded from the one file.
    flash_attention: dict[str, bool] = field(default_factory=dict)  # llama.cpp's faster setting, by file type.

    @property
    def main(self) -> TiDARForCausalLM:
        return self.model(self.precisions[0])

    @property
    def length(self) -> int:
        """The most tokens of a prompt and its answer."""
        return max(map(len, self.prompts)) + self.max_new_tokens

    def _file_type(self, precision: str) -> str | None:
        fitting = self.files if self.is_loaded_from_file else file_types_for(precision)
        return next((file_type for file_type in fitting if file_type in self.files), None)

    def entries(self, ways: Iterable[str]) -> list[Entry]:
        """Returns TiDAR and "off" in each precision, llama.cpp on each file, and any other of `ways` once."""
        entries = []
        for way in ways:
            if way == "llama.cpp":
                for file_type in self.files:
                    is_main = len(self.files) == 1 or file_type == self._file_type(self.precisions[0])
                    name = way if is_main else f"{way}:{file_type}"
                    entries.append(Entry(name, f"llama.cpp, {file_type}", way, file_type))
                continue
            main = self.dtype if way in (*STOCK_WAYS, "plain") else self.precisions[0]
            for precision in self.precisions if way in ("tidar", "off") else [main]:
                description = WAYS[way][0] + ("" if precision == self.dtype else f", {precision}")
                entries.append(Entry(way if precision == main else f"{way}:{precision}", description, way, precision))
        return entries

    def baselines(self, entry: Entry) -> dict[str, str]:
        """Returns the names of the engines that `entry` is compared with, by their way."""
        alike = (entry.precision, None if entry.way == "llama.cpp" else self._file_type(entry.precision))
        others = self.entries(["off", "llama.cpp"])
        return {"stock": "stock"} | {other.way: other.name for other in others if other.precision in alike}

    def llama(self, file_type: str, flash_attention: bool = True) -> Llama:
        """Returns llama.cpp, set to sample and to stop as the main model does."""
        ends, temperature = frozenset(stops_of(self.main)), self.sampling.get("temperature", 0.0)
        return Llama(self.files[file_type], self.length, ends, temperature, flash_attention)

    def engine(self, entry: Entry) -> Engine:
        """Returns the entry's engine. llama.cpp gets flash attention if that is faster on the median prompt."""
        if entry.way == "llama.cpp":
            choices = [self.llama(entry.precision, flash_attention) for flash_attention in (True, False)]
            prompt = sorted(self.prompts, key=len)[len(self.prompts) // 2]
            best = self.llama_process.call(fastest, choices, prompt, self.max_new_tokens)
            self.flash_attention[entry.precision] = best.flash_attention
            return functools.partial(self.llama_process.call, best.answer)
        # A quantized model holds the stock backbone too.
        model = self.main if entry.way in STOCK_WAYS else self.model(entry.precision)
        return make_engine(entry.way, model, self.sampling, self.drafting, self.length)
