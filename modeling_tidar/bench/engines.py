"""The ways of generating that the benchmark compares. An engine takes prompts and a length, and returns answers."""

import copy
import functools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import CompileConfig, PreTrainedModel, StaticCache
from transformers.generation.streamers import BaseStreamer

from ..data.batches import answers_of, left_padded
from ..draft_models.small_model import SmallModel
from ..internals import CACHE, compile_on_any_device, frozen_weights
from ..modeling_tidar import TiDARForCausalLM

# Each prompt is timed several times, and must be prefilled each time.
COLD = {"prefix_cache": False}
# For each name that `--with` takes: its description, and its arguments of `generate`.
WAYS: dict[str, tuple[str, dict[str, Any]]] = {
    "stock": ("stock generate", {}),
    "tidar": ("TiDAR", {}),
    "masks": ("TiDAR, masks alone", {"draft_lookup": False}),
    "masks-32": ("TiDAR, masks alone in 32 slots", {"drafting": "tree", "draft_lookup": False, "draft_slots": 32}),
    "lookup": ("TiDAR, lookup alone", {"drafting": "off", "draft_lookup": True}),
    "off": ('TiDAR, drafting="off"', {"drafting": "off", "draft_lookup": False}),
    "sampled": ("TiDAR, temperature 0.7", {"do_sample": True, "temperature": 0.7}),
    "plain": ("TiDAR, plain runner", {"runner": "plain"}),
    "prompt-lookup": ("stock generate, prompt lookup", {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 3}),
    "assisted": ("stock generate, assistant_model", {}),
    "compiled": ("stock generate, static cache, torch.compile", {}),
}
STOCK_WAYS = ("stock", "compiled", "prompt-lookup", "assisted")


@dataclass(frozen=True)
class Answers:
    """Each row's new tokens and, where known, the sum of the rows' forwards and the first token's `perf_counter()`."""

    tokens: list[list[int]]
    forwards: int | None = None
    first_token_at: float | None = field(default=None, compare=False)


Engine = Callable[[list[list[int]], int], Answers]


class Stopwatch(BaseStreamer):
    """A streamer that reads `clock` at the first new token and at the end. `readings` then holds those two."""

    def __init__(self, clock: Callable[[], Any] = time.perf_counter) -> None:
        self.clock = clock
        self.readings: list[Any] = []
        self._puts = 0

    def put(self, value: Tensor) -> None:
        self._puts += 1
        if self._puts == 2:  # The first is the prompt.
            self.readings.append(self.clock())

    def end(self) -> None:
        self.readings.append(self.clock())


def generate_answers(
    model: PreTrainedModel, options: dict[str, Any], prompts: list[list[int]], max_new_tokens: int
) -> Answers:
    """Answers `prompts` in one call of `model.generate` with `options`."""
    # A streamer would make the rows of a batch advance together.
    watch = Stopwatch() if len(prompts) == 1 else None
    inputs = left_padded(prompts, model.device) | {"max_new_tokens": max_new_tokens, "streamer": watch}
    output = model.generate(**inputs | options, return_dict_in_generate=True)  # type: ignore[operator]
    stats = getattr(output, "draft_stats", None)
    tokens = answers_of(output.sequences, prompts, model)
    return Answers(tokens, stats and sum(stats.accepted_histogram), watch.readings[0] if watch else None)


def _compiled_stock(stock: PreTrainedModel, sampling: dict[str, Any], length: int) -> Engine:
    """Returns stock `generate` under `torch.compile`. It takes a copy of `stock`, which other engines use."""
    on_cpu = stock.device.type == "cpu"
    config = compile_on_any_device(CompileConfig(mode="default" if on_cpu else "reduce-overhead", dynamic=False))
    model = copy.deepcopy(stock)
    # A frozen graph keeps the KV cache that it was compiled with, so each batch size has one cache for good.
    caches: dict[int, StaticCache] = defaultdict(lambda: StaticCache(model.config, length))

    def engine(prompts: list[list[int]], max_new_tokens: int) -> Answers:
        cache = caches[len(prompts)]
        cache.reset()
        with frozen_weights(on_cpu):
            return generate_answers(model, sampling | {CACHE: cache, "compile_config": config}, prompts, max_new_tokens)

    return engine


def _assistant_options(model: TiDARForCausalLM) -> dict[str, Any]:
    """Returns the arguments with which stock `generate` takes the model's small model."""
    small = next((other for other in model.runtime.draft_models if isinstance(other, SmallModel)), None)
    if small is None:
        raise ValueError("--with assisted needs a smaller model as --drafter.")
    options: dict[str, Any] = {"assistant_model": small.stock}
    if small.spellings:
        options |= {"tokenizer": small.spellings[0].tokenizer, "assistant_tokenizer": small.spellings[1].tokenizer}
    return options


def make_engine(
    way: str, model: TiDARForCausalLM, sampling: dict[str, Any], drafting: dict[str, Any] | None = None, length: int = 0
) -> Engine:
    """Returns the engine of one of `WAYS`. `drafting` goes to TiDAR only, and `length` sizes a static KV cache."""
    _, options = WAYS[way]
    if way == "compiled":
        return _compiled_stock(model.backbone, sampling, length)
    if way == "assisted":
        options = _assistant_options(model)
    if way in STOCK_WAYS:
        return functools.partial(generate_answers, model.backbone, sampling | options)
    return functools.partial(generate_answers, model, sampling | (drafting or {}) | options | COLD)
