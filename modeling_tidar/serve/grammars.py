"""Holds an answer to a JSON schema, with llguidance."""

import functools
import json
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from . import grammar_trial
from .errors import ApiError
from .limits import check_schema
from .parsers import call_opening

# With free white space, a small model may write nothing else. A keyword that llguidance cannot honour is an error.
_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}}
_TRIAL_TIMEOUT = 30  # Seconds by the clock, for a system that cannot cap a process's CPU time.


class _Constraint:
    """A logits processor that allows only what a grammar does, for the answer that starts at the position `start`."""

    def __init__(self, matcher: LLMatcher, start: int) -> None:
        self._matcher, self._seen = matcher.deep_copy(), start

    def _follow(self, text: Tensor) -> None:
        self._matcher.consume_tokens(text[self._seen :].tolist())
        self._seen = len(text)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._follow(ids[0])
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: scores.shape[1]]
        if self._matcher.is_error():
            raise ApiError(f"The answer cannot go on within its schema: {_explained(self._matcher.get_error())}")
        return scores.masked_fill(torch.from_numpy(mask == 0).to(scores.device), -torch.inf)

    def forced(self, text: Tensor, most: int, ends: Collection[int]) -> list[int]:
        self._follow(text)
        return self._matcher.compute_ff_tokens()[:most]


# Makes the constraint of one answer, given the length of its prompt.
NewConstraint: TypeAlias = Callable[[int], _Constraint]


class Grammars:
    """Compiles schemas for one tokenizer. Each call raises `ValueError` for what it cannot hold an answer to."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._added = [json.dumps(token.content)[1:-1] for token in tokenizer.added_tokens_decoder.values()]
        # Two trials run at once, as each may take a core and its cap of memory. Requests with one schema share one.
        pool, self._lock = ThreadPoolExecutor(2), threading.Lock()
        self._trial = functools.lru_cache(maxsize=256)(lambda grammar: pool.submit(_run_trial, grammar))
        self.bytes_of = functools.cache(self._bytes_of)
        self._vocabulary: LLTokenizer | str
        try:
            size = max(vocabulary, len(tokenizer))
            self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, size, sorted(end_tokens))
        except ValueError as error:
            self._vocabulary = f"llguidance cannot read this model's tokenizer: {error}"

    def _bytes_of(self, token: int) -> bytes:
        """Returns what a token stands for, which may be part of a character."""
        if isinstance(self._vocabulary, str) or self._vocabulary.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return self._vocabulary.decode_bytes([token])

    def for_json(self, schema: dict[str, Any]) -> NewConstraint:
        """Forces JSON that fits the schema."""
        check_schema(schema)
        return self._compiled(f"start: {_rule(schema)}")

    def for_call(self, parameters: dict[str, dict[str, Any]]) -> NewConstraint:
        """Forces one call to one of the tools, whose `parameters` are keyed by their names."""
        check_schema(parameters)
        calls = (f'{json.dumps(call_opening(name))} {_rule(schema)} "}}"' for name, schema in parameters.items())
        return self._compiled("start: " + "\n | ".join(calls))

    def _compiled(self, grammar: str) -> NewConstraint:
        if isinstance(self._vocabulary, str):
            raise ValueError(self._vocabulary)
        if any(text in grammar for text in self._added):  # Forced, that text would become the special token.
            grammar = '%llguidance {"no_forcing": true}\n' + grammar
        with self._lock:
            trial = self._trial(grammar)
        if trial.exception():  # No process could start, which may pass.
            self._trial.cache_clear()
        error = trial.result()
        if error or (matcher := grammar_trial.new_matcher(self._vocabulary, grammar)).is_error():
            raise ValueError(_explained(error or matcher.get_error()))
        return functools.partial(_Constraint, matcher)


def _run_trial(grammar: str) -> str:
    """Compiles a grammar in a process of its own, and returns why that has failed, or nothing."""
    command = [sys.executable, "-P", grammar_trial.__file__]
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_TRIAL_TIMEOUT, check=True)
    except subprocess.SubprocessError:
        caps = f"{grammar_trial.MAX_SECONDS} seconds and {grammar_trial.MAX_MEGABYTES} MB"
        return f"the schema is too deep or too complex to compile within {caps}."
    return trial.stdout.decode()


def _rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | _STYLE)


def _explained(error: str) -> str:
    """Returns llguidance's error in words about the schema."""
    if "coerce_one_of" in error:
        return "oneOf cannot be honoured here. Use anyOf."
    if "NoExtensionBias" in error:
        return "no text fits the schema, as when a $ref points to itself."
    reason = re.split(r"\n\s*\d+ \| |<non-verbose", error)[0]  # The grammar's lines follow.
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(reason.split()))[:500]
