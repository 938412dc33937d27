"""The ways of generating that the benchmark compares. Each takes a batch of prompts and returns their answers."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import CompileConfig, PreTrainedModel, StaticCache

from ..data.batches import answers_of, left_padded
from ..internals import CACHE, compile_on_any_device, frozen_weights
from ..modeling_tidar import TiDARForCausalLM

DESCRIPTIONS = {
    "stock": "stock generate",
    "tidar": "TiDAR",
    "masks": "TiDAR, masks alone",
    "masks-32": "TiDAR, masks alone, trees of up to 32 slots",
    "lookup": "TiDAR, lookup alone",
    "off": 'TiDAR, drafting="off"',
    "plain": "TiDAR, not tuned",
    "prompt-lookup": "stock generate, prompt lookup",
    "compiled": "stock generate, static cache, torch.compile",
    "llama.cpp": "llama.cpp",
}
_OVERRIDES: dict[str, dict[str, Any]] = {
    "tidar": {},
    "plain": {"runner": "plain"},
    "masks": {"draft_lookup": False},
    "masks-32": {"drafting": "tree", "draft_lookup": False, "draft_slots": 32},
    "lookup": {"drafting": "off", "draft_lookup": True},
    "off": {"drafting": "off", "draft_lookup": False},
}
SINGLE_ROW = ("prompt-lookup", "llama.cpp")


@dataclass(frozen=True)
class Answers:
    """`forwards` counts each row's, and is None where the engine does not tell."""

    tokens: list[list[int]]
    forwards: int | None = None


Engine = Callable[[list[list[int]], int], Answers]


def _generate(
    model: PreTrainedModel, options: dict[str, Any], prompts: list[list[int]], max_new_tokens: int
) -> Answers:
    inputs = left_padded(prompts, model.device)
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, return_dict_in_generate=True, **options)  # type: ignore[operator]
    stats = getattr(output, "draft_stats", None)
    return Answers(answers_of(output.sequences, prompts, model), stats and sum(stats.accepted_histogram))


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
            return _generate(own, options, prompts, max_new_tokens)

    return engine


def _llama_cpp(gguf: str, sampling: dict[str, Any], length: int) -> Engine:
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    llama = Llama(gguf, n_ctx=length, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
    options = {"temp": sampling.get("temperature", 0.0), "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}

    def engine(prompts: list[list[int]], max_new_tokens: int) -> Answers:
        llama.reset()
        answer = []
        for token in llama.generate(prompts[0], **options):
            answer.append(token)
            if token == llama.token_eos() or len(answer) == max_new_tokens:
                break
        return Answers([answer])

    return engine


def make_engine(
    name: str,
    model: TiDARForCausalLM,
    sampling: dict[str, Any],
    drafting: dict[str, Any] | None = None,
    length: int = 0,
    gguf: str | None = None,
) -> Engine:
    """`drafting` holds TiDAR's own options. `length` sizes the caches of the two engines that allocate theirs."""
    drafting = drafting or {}
    if name in _OVERRIDES:
        return functools.partial(_generate, model, sampling | drafting | _OVERRIDES[name])
    if name == "compiled":
        return _compiled(model.backbone, sampling, length)
    if name == "llama.cpp":
        return _llama_cpp(str(gguf), sampling, length)
    lookup = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 3} if name == "prompt-lookup" else {}
    return functools.partial(_generate, model.backbone, sampling | lookup)
