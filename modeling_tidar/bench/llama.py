"""llama.cpp as an engine. It goes through the C interface, so that a token costs one decode and one argmax.

It runs in a process of its own. It shapes AMX's registers only once, so it cannot share threads with PyTorch.
"""

import ctypes
import functools
import logging
import os
import time
import weakref
from collections.abc import Collection
from typing import Any

import numpy
import torch
from torch import Tensor

from .apart import Apart
from .engines import Answers

_TOP_K = 50  # What Transformers samples with by default.
_TRIAL_TOKENS = 16


@functools.cache
def library() -> Any:
    """Returns llama-cpp-python's bindings, started and without their log."""
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    return llama_cpp


class _Weights:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        llama = library()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = 0
        self.handle = llama.llama_model_load_from_file(os.fsencode(path), settings)
        if not self.handle:
            raise ValueError(f"llama.cpp cannot load {path}.")
        weakref.finalize(self, llama.llama_model_free, self.handle)
        self.vocabulary: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.handle))
        number = ctypes.create_string_buffer(16)
        llama.llama_model_meta_val_str(self.handle, b"general.file_type", number, len(number))
        names = {str(value): name for name, value in vars(llama).items() if name.startswith("LLAMA_FTYPE_")}
        self.file_type = names.get(number.value.decode(), "unknown").split("_", 3)[-1]


class _Context:
    def __init__(
        self, file: _Weights, length: int, ends: Collection[int], temperature: float, flash_attention: bool
    ) -> None:
        self.file, self.ends, self.temperature = file, ends, temperature
        self._llama = llama = library()
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        self._context = llama.llama_init_from_model(file.handle, settings)
        if not self._context:
            raise ValueError(f"llama.cpp cannot make a context of {length} tokens.")
        # The callback holds `file`, whose weights must outlive the context.
        weakref.finalize(self, lambda context, _: llama.llama_free(context), self._context, file)

    def _decode(self, tokens: list[int], wanted: int = 1) -> numpy.ndarray:
        """Appends `tokens`, and returns the (wanted, vocabulary) logits of the last ones, valid until the next call."""
        llama, ids = self._llama, (ctypes.c_int32 * len(tokens))(*tokens)
        batch = llama.llama_batch_get_one(ids, len(tokens))
        if wanted > 1:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[0] * (len(tokens) - wanted), *[1] * wanted)
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}.")
        return numpy.ctypeslib.as_array(llama.llama_get_logits(self._context), (wanted, self.file.vocabulary))

    def _clear(self) -> None:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), False)

    def _pick(self, logits: numpy.ndarray) -> int:
        if not self.temperature:
            return int(logits.argmax())
        top = torch.from_numpy(logits).topk(min(_TOP_K, len(logits)))
        return int(top.indices[torch.multinomial((top.values / self.temperature).softmax(0), 1)])

    def answer(self, prompts: list[list[int]], max_new_tokens: int) -> Answers:
        self._clear()
        answer = [self._pick(self._decode(prompts[0])[0])]
        first_token_at = time.perf_counter()
        while len(answer) < max_new_tokens and answer[-1] not in self.ends:
            answer.append(self._pick(self._decode(answer[-1:])[0]))
        return Answers([answer], first_token_at=first_token_at)

    def logits(self, prompt: list[int], answer: list[int]) -> numpy.ndarray:
        self._clear()
        return self._decode(prompt + answer[:-1], len(answer))


class LlamaFile(Apart):
    """The weights of a GGUF file. `file_type` is llama.cpp's name for their precision, such as "Q8_0"."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(_Weights, path)
        self.file_type: str = self.run(getattr, "file_type")


class LlamaEngine(Apart):
    """Answers one prompt at a time, with as many threads as PyTorch has.

    Args:
        file: The weights.
        length: The most tokens of a prompt and its answer.
        ends: The tokens that end an answer.
        temperature: 0 is greedy.
        flash_attention: llama.cpp's setting of that name.
    """

    def __init__(
        self, file: LlamaFile, length: int, ends: Collection[int], temperature: float, flash_attention: bool
    ) -> None:
        super().__init__(_Context, file, length, ends, temperature, flash_attention)
        self.flash_attention = flash_attention

    def __call__(self, prompts: list[list[int]], max_new_tokens: int) -> Answers:
        return self.run(_Context.answer, prompts, max_new_tokens)

    def logits(self, prompt: list[int], answer: list[int]) -> Tensor:
        """Returns the (tokens, vocabulary) logits from which each token of `answer` would be picked."""
        return torch.from_numpy(self.run(_Context.logits, prompt, answer))


def _estimate(engine: LlamaEngine, prompt: list[int], max_new_tokens: int) -> float:
    """Returns the seconds that a whole answer would take, at the pace of its first tokens."""
    start = time.perf_counter()
    answers = engine([prompt], min(_TRIAL_TOKENS, max_new_tokens))
    end, first = time.perf_counter(), answers.first_token_at or start
    return first - start + (end - first) * (max_new_tokens - 1) / max(1, len(answers.tokens[0]) - 1)


def fastest(engines: list[LlamaEngine], prompt: list[int], max_new_tokens: int) -> LlamaEngine:
    """Returns the engine that answers fastest. They take turns five times, or until that has taken a few seconds."""
    for engine in engines:
        engine([prompt[:1]], 1)
    best, deadline = dict.fromkeys(engines, float("inf")), time.perf_counter() + 4
    for _ in range(5):
        for engine in engines:
            best[engine] = min(best[engine], _estimate(engine, prompt, max_new_tokens))
        if time.perf_counter() > deadline:
            break
    return min(engines, key=best.__getitem__)
