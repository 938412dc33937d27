"""The ways of generating that the benchmark compares. Each takes a batch of prompts and returns their answers."""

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
from ..internals import CACHE, compile_on_any_device, frozen_weights
from ..packaged.model import TiDARForCausalLM

DESCRIPTIONS = {
    "stock": "stock generate",
    "tidar": "TiDAR",
    "masks": "TiDAR, masks alone",
    "masks-32": "TiDAR, masks alone, trees of up to 32 slots",
    "lookup": "TiDAR, lookup alone",
    "off": 'TiDAR, drafting="off"',
    "sampled": "TiDAR, temperature 0.7",
    "plain": "TiDAR, plain runner",
    "prompt-lookup": "stock generate, prompt lookup",
    "compiled": "stock generate, static cache, torch.compile",
    "llama.cpp": "llama.cpp",
}
OVERRIDES: dict[str, dict[str, Any]] = {
    "tidar": {},
    "sampled": {"do_sample": True, "temperature": 0.7},
    "plain": {"runner": "plain"},
    "masks": {"draft_lookup": False},
    "masks-32": {"drafting": "tree", "draft_lookup": False, "draft_slots": 32},
    "lookup": {"drafting": "off", "draft_lookup": True},
    "off": {"drafting": "off", "draft_lookup": False},
}
SINGLE_ROW = ("prompt-lookup", "llama.cpp")


@dataclass(frozen=True)
class Answers:
    """What an engine wrote. The other fields are None where it does not tell.

    Attributes:
        tokens: The new tokens of each row.
        forwards: The sum of the rows' forwards.
        first_token_at: The `time.perf_counter()` at which the first token was known.
    """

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
    """Calls `model.generate` with `options`."""
    # A streamer would make the rows of a batch advance together.
    watch = Stopwatch() if len(prompts) == 1 else None
    inputs = left_padded(prompts, model.device) | {"max_new_tokens": max_new_tokens, "streamer": watch}
    output = model.generate(**inputs, return_dict_in_generate=True, **options)  # type: ignore[operator]
    stats = getattr(output, "draft_stats", None)
    tokens = answers_of(output.sequences, prompts, model)
    return Answers(tokens, stats and sum(stats.accepted_histogram), watch.readings[0] if watch else None)


def _compiled(stock: PreTrainedModel, sampling: dict[str, Any], length: int) -> Engine:
    on_cpu = stock.device.type == "cpu"
    config = compile_on_any_device(CompileConfig(mode="default" if on_cpu else "reduce-overhead", dynamic=False))
    own = copy.deepcopy(stock)
    # A frozen graph keeps the cache that it was compiled with, so each batch size has one cache for good.
    caches: dict[int, StaticCache] = defaultdict(lambda: StaticCache(own.config, length))

    def engine(prompts: list[list[int]], max_new_tokens: int) -> Answers:
        cache = caches[len(prompts)]
        cache.reset()
        options = sampling | {CACHE: cache, "compile_config": config}
        with frozen_weights(on_cpu):
            return generate_answers(own, options, prompts, max_new_tokens)

    return engine


def make_engine(
    name: str,
    model: TiDARForCausalLM,
    sampling: dict[str, Any],
    drafting: dict[str, Any] | None = None,
    length: int = 0,
) -> Engine:
    """`drafting` holds TiDAR's own options. `length` sizes the static cache of the engine "compiled"."""
    drafting = drafting or {}
    if name in OVERRIDES:
        return functools.partial(generate_answers, model, sampling | drafting | OVERRIDES[name])
    if name == "compiled":
        return _compiled(model.backbone, sampling, length)
    lookup = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 3} if name == "prompt-lookup" else {}
    return functools.partial(generate_answers, model.backbone, sampling | lookup)
