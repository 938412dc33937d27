"""llama.cpp as an engine. It goes through the C interface, so that a token costs one decode and one argmax.

It runs in a second process: it shapes AMX's registers only once, so it cannot share threads with PyTorch.
"""

import ctypes
import functools
import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

import numpy
import torch

from .engines import Answers

_TOP_K = 50  # What Transformers samples with by default.
# The trial of llama.cpp's settings: tokens of an answer, and the most rounds and seconds.
_TRIAL_TOKENS, _TRIAL_ROUNDS, _TRIAL_SECONDS = 16, 5, 4


@functools.cache
def library() -> Any:
    """Returns llama-cpp-python's bindings, started and without their log."""
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    return llama_cpp


def _start_process(threads: int) -> None:
    torch.set_num_threads(threads)
    parent: Any = multiprocessing.parent_process()

    def end_with_parent() -> None:
        parent.join()
        signal.raise_signal(signal.SIGTERM)

    Thread(target=end_with_parent, daemon=True).start()


class LlamaProcess(ProcessPoolExecutor):
    """The second process. It starts at the first call, and keeps the weights and contexts that it loads."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start_process, (torch.get_num_threads(),))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise ValueError("llama.cpp has crashed. docs/command-line.md tells how to build it.") from error

    def load(self, paths: Iterable[str | Path]) -> dict[str, str]:
        """Loads GGUF files, and returns their paths by llama.cpp's name for their precision, such as "Q8_0"."""
        files: dict[str, str] = {}
        for path in map(str, paths):
            if (file_type := self.call(_file_type, path)) in files:
                raise ValueError(f"--gguf takes one file of each type, and two are {file_type}.")
            files[file_type] = path
        return files


@functools.cache
def _weights(path: str) -> Any:
    settings = library().llama_model_default_params()
    settings.n_gpu_layers = 0
    if not (weights := library().llama_model_load_from_file(os.fsencode(path), settings)):
        raise ValueError(f"llama.cpp cannot load {path}.")
    return weights


@functools.cache
def _context(path: str, length: int, flash_attention: bool) -> tuple[Any, int]:
    """Returns a context with a KV cache of `length` tokens, and the size of the vocabulary."""
    llama, weights = library(), _weights(path)
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = length
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    settings.flash_attn_type = int(flash_attention)
    if not (context := llama.llama_init_from_model(weights, settings)):
        raise ValueError(f"llama.cpp cannot make a context of {length} tokens.")
    return context, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights))


def _file_type(path: str) -> str:
    number = ctypes.create_string_buffer(16)
    library().llama_model_meta_val_str(_weights(path), b"general.file_type", number, len(number))
    names = {str(value): name for name, value in vars(library()).items() if name.startswith("LLAMA_FTYPE_")}
    return names.get(number.value.decode(), "unknown").split("_", 3)[-1]


@dataclass(frozen=True)
class Llama:
    """A GGUF file, set to answer one prompt at a time. Call its methods in a `LlamaProcess`.

    Prompt and answer have up to `length` tokens. The tokens `ends` end an answer, and a `temperature` of 0 is greedy.
    """

    path: str
    length: int
    ends: frozenset[int]
    temperature: float
    flash_attention: bool

    def _decode(self, tokens: list[int], wanted: int = 1, is_new_text: bool = False) -> numpy.ndarray:
        """Appends `tokens`, and returns the (wanted, vocabulary) logits of the last ones, valid until the next call."""
        llama, ids = library(), (ctypes.c_int32 * len(tokens))(*tokens)
        context, vocabulary = _context(self.path, self.length, self.flash_attention)
        if is_new_text:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        batch = llama.llama_batch_get_one(ids, len(tokens))
        if wanted > 1:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[0] * (len(tokens) - wanted), *[1] * wanted)
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")
        return numpy.ctypeslib.as_array(llama.llama_get_logits(context), (wanted, vocabulary))

    def _draw_token(self, logits: numpy.ndarray) -> int:
        if not self.temperature:
            return int(logits.argmax())
        top = torch.from_numpy(logits).topk(min(_TOP_K, len(logits)))
        return int(top.indices[torch.multinomial((top.values / self.temperature).softmax(0), 1)])

    def answer(self, prompts: list[list[int]], max_new_tokens: int) -> Answers:
        answer = [self._draw_token(self._decode(prompts[0], is_new_text=True)[0])]
        first_token_at = time.perf_counter()
        while len(answer) < max_new_tokens and answer[-1] not in self.ends:
            answer.append(self._draw_token(self._decode(answer[-1:])[0]))
        return Answers([answer], first_token_at=first_token_at)

    def logits(self, prompt: list[int], answer: list[int]) -> numpy.ndarray:
        """Returns the (tokens, vocabulary) logits from which each token of `answer` would be sampled."""
        return self._decode(prompt + answer[:-1], len(answer), is_new_text=True)


def fastest(choices: list[Llama], prompt: list[int], max_new_tokens: int) -> Llama:
    """Times the first tokens of each choice in turn, and returns the one that would finish a whole answer first."""
    for choice in choices:
        choice.answer([prompt[:1]], 1)
    trials, deadline = [], time.perf_counter() + _TRIAL_SECONDS
    for _ in range(_TRIAL_ROUNDS):
        for choice in choices:
            start = time.perf_counter()
            answers = choice.answer([prompt], min(_TRIAL_TOKENS, max_new_tokens))
            first = answers.first_token_at or start
            per_token = (time.perf_counter() - first) / max(1, len(answers.tokens[0]) - 1)
            trials.append((first - start + per_token * (max_new_tokens - 1), choice))
        if time.perf_counter() > deadline:
            break
    return min(trials, key=lambda trial: trial[0])[1]
