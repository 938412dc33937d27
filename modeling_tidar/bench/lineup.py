"""The models and GGUF files of one benchmark, by precision, and the engines that they give."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..packaged.model import TiDARForCausalLM
from .engines import DESCRIPTIONS, Engine, make_engine
from .llama import LlamaEngine, LlamaFile, fastest

QUANTIZED = {"int8": "Q8_0", "int4": "Q4_0"}
# The other ways run in the main precision only.
_IN_EACH_PRECISION = ("tidar", "off")
_STOCK_WAYS = ("stock", "compiled", "prompt-lookup")


def file_types_for(precision: str) -> tuple[str, ...]:
    """Returns the types of GGUF file that a precision is compared with, the best match first."""
    return (QUANTIZED[precision],) if precision in QUANTIZED else ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Entry:
    """One engine of the lineup.

    Attributes:
        name: Its key in results, such as "off" or "off:int8".
        description: Its name in tables.
        way: A key of `DESCRIPTIONS`.
        precision: That of its weights. For llama.cpp, the type of the file.
        peer: The name of the llama.cpp engine that it is compared with, if there is one.
    """

    name: str
    description: str
    way: str
    precision: str
    peer: str | None


@dataclass
class Lineup:
    """All that a measurement needs to make engines.

    Attributes:
        load: Loads the model afresh in a dtype. It can be pickled.
        dtype: That of the model as the user loads it.
        precisions: Dtypes and keys of `QUANTIZED`. The first is the main one.
        tunes: If not, TiDAR uses the plain runner.
        sampling: The arguments of `generate` that any model takes.
        drafting: TiDAR's own.
        files: llama.cpp's weights, by file type.
        models: Those loaded so far, by precision.
        flash_attention: The setting found to be faster, by file type.
    """

    load: Callable[[str], TiDARForCausalLM]
    dtype: str
    precisions: list[str]
    tunes: bool
    sampling: dict[str, Any]
    drafting: dict[str, Any]
    files: dict[str, LlamaFile] = field(default_factory=dict)
    models: dict[str, TiDARForCausalLM] = field(default_factory=dict)
    flash_attention: dict[str, bool] = field(default_factory=dict)

    def model(self, precision: str | None = None) -> TiDARForCausalLM:
        """Returns the model of a precision, by default the main one. Each is loaded and prepared once."""
        precision = precision or self.precisions[0]
        if precision not in self.models:
            weights = precision if precision in QUANTIZED else None
            model = self.load(self.dtype if weights else precision)
            self.models[precision] = model.optimize_for_generation(weights=weights) if self.tunes else model
        return self.models[precision]

    @property
    def runner(self) -> str:
        """The name of the runner of the main precision."""
        model = self.model()
        return model._runners.prepare(model._parts) if self.tunes else "plain"

    @property
    def options(self) -> dict[str, Any]:
        """TiDAR's own arguments of `generate`."""
        return self.drafting | ({} if self.tunes else {"runner": "plain"})

    def _file_type(self, precision: str) -> str | None:
        return next((own for own in file_types_for(precision) if own in self.files), None)

    def _llama_name(self, file_type: str) -> str:
        is_main = len(self.files) == 1 or file_type == self._file_type(self.precisions[0])
        return "llama.cpp" if is_main else f"llama.cpp:{file_type}"

    def _entry(self, way: str, precision: str, is_main: bool) -> Entry:
        file_type = self._file_type(precision)
        description = DESCRIPTIONS[way] + ("" if precision == self.dtype else f", {precision}")
        name = way if is_main else f"{way}:{precision}"
        return Entry(name, description, way, precision, file_type and self._llama_name(file_type))

    def entries(self, ways: Iterable[str]) -> list[Entry]:
        """Returns the engines of `ways` in all their precisions. "llama.cpp" gives one for each file."""
        entries = []
        for way in ways:
            if way == "llama.cpp":
                for file_type in self.files:
                    name = self._llama_name(file_type)
                    entries.append(Entry(name, f"llama.cpp, {file_type}", way, file_type, name))
            elif way in (*_STOCK_WAYS, "plain"):
                entries.append(self._entry(way, self.dtype, is_main=True))
            else:
                precisions = self.precisions if way in _IN_EACH_PRECISION else self.precisions[:1]
                entries += [self._entry(way, own, own == self.precisions[0]) for own in precisions]
        return entries

    def llama_engine(self, file_type: str, length: int, flash_attention: bool) -> LlamaEngine:
        """Returns llama.cpp, set to sample and to stop as our model does."""
        eos = self.model().generation_config.eos_token_id
        ends, temperature = eos if isinstance(eos, list) else [eos], self.sampling.get("temperature", 0.0)
        return LlamaEngine(self.files[file_type], length, ends, temperature, flash_attention)

    def _fastest_llama_engine(self, file_type: str, prompts: list[list[int]], max_new_tokens: int) -> LlamaEngine:
        """Returns llama.cpp with or without flash attention, whichever is faster on a prompt of middling length."""
        prompts = sorted(prompts, key=len)
        settings = [self.flash_attention[file_type]] if file_type in self.flash_attention else [True, False]
        engines = [self.llama_engine(file_type, len(prompts[-1]) + max_new_tokens, own) for own in settings]
        best = fastest(engines, prompts[len(prompts) // 2], max_new_tokens) if engines[1:] else engines[0]
        self.flash_attention[file_type] = best.flash_attention
        return best

    def engine(self, entry: Entry, prompts: list[list[int]], max_new_tokens: int) -> Engine:
        """Returns an engine with room for any of `prompts` and its answer."""
        if entry.way == "llama.cpp":
            return self._fastest_llama_engine(entry.precision, prompts, max_new_tokens)
        # Every model holds the stock backbone, so those engines need no model of their own.
        model = self.model(None if entry.way in _STOCK_WAYS else entry.precision)
        return make_engine(entry.way, model, self.sampling, self.options, max(map(len, prompts)) + max_new_tokens)


@dataclass(frozen=True)
class Workload:
    """The prompts of a benchmark, and how they are answered. `with_stock` is whether stock `generate` is timed."""

    prompts: list[list[int]]
    max_new_tokens: int
    repeats: int = 1
    with_stock: bool = True
