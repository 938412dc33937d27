"""Holds an answer to a JSON schema, with llguidance."""

import functools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from .readers import call_opening

MOST_SCHEMA_BYTES = 64 * 1024
# With free white space, a small model may write nothing else. A keyword that llguidance cannot honour is an error.
_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}}


class _Constraint:
    """Follows the answer that starts at `start`."""

    def __init__(self, matcher: LLMatcher, start: int) -> None:
        self._matcher, self._seen = matcher.deep_copy(), start

    def _follow(self, text: Tensor) -> None:
        self._matcher.consume_tokens(text[self._seen :].tolist())
        self._seen = len(text)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._follow(ids[0])
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: scores.shape[1]]
        if self._matcher.is_error():
            raise ValueError(f"The grammar cannot go on: {self._matcher.get_error()}")
        return scores.masked_fill(torch.from_numpy(mask == 0).to(scores.device), -torch.inf)

    def forced(self, text: Tensor, most: int, ends: Collection[int]) -> list[int]:
        self._follow(text)
        return self._matcher.compute_ff_tokens()[:most]


class Grammars:
    """Compiles schemas for one tokenizer. Each call raises `ValueError` for what it cannot hold an answer to."""

    def __init__(self, tokenizer: Any, vocabulary: int, ends: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._added = [json.dumps(own.content)[1:-1] for own in tokenizer.added_tokens_decoder.values()]
        self._vocabulary: LLTokenizer | str
        try:
            self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), sorted(ends))
        except ValueError as error:
            self._vocabulary = f"llguidance cannot read this model's tokenizer: {error}"

    def bytes_of(self, token: int) -> bytes:
        """Returns what a token stands for, which may be part of a character."""
        if isinstance(self._vocabulary, str) or self._vocabulary.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return self._vocabulary.decode_bytes([token])

    def for_json(self, schema: dict[str, Any]) -> Callable[[int], _Constraint]:
        return self._compiled(f"start: {_rule(schema)}")

    def for_call(self, parameters: dict[str, dict[str, Any]]) -> Callable[[int], _Constraint]:
        """Forces one call to one of the tools, whose `parameters` are keyed by their names."""
        calls = (f'{json.dumps(call_opening(name))} {_rule(schema)} "}}"' for name, schema in parameters.items())
        return self._compiled("start: " + "\n | ".join(calls))

    def _compiled(self, grammar: str) -> Callable[[int], _Constraint]:
        if isinstance(self._vocabulary, str):
            raise ValueError(self._vocabulary)
        if any(text in grammar for text in self._added):
            grammar = (
                '%llguidance {"no_forcing": true}\n' + grammar
            )  # Forced, that text would become the special token.
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            reason = re.split(r"\n\s*\d+ \| ", matcher.get_error())[0]  # The grammar's lines follow.
            reason = re.sub(r"^at \d+\(\d+\): ", "", " ".join(reason.split()))
            raise ValueError("oneOf cannot be honoured here. Use anyOf." if "coerce_one_of" in reason else reason[:500])
        return functools.partial(_Constraint, matcher)


def _rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | _STYLE)
