"""Compiles the grammars of a request, with llguidance."""

import functools
import json
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance.hf
from llguidance import LLMatcher, LLTokenizer

from . import grammar_trial
from .constraint import Rules
from .dialects import Dialect
from .lark import Lark, Schema
from .limits import check_schema

_TRIAL_TIMEOUT = 30  # Seconds by the clock, for a system that cannot cap a process's CPU time.
_SPACE = r"/[ \n]{1,2}/?"
# The parameters of each tool, and whether it is strict, by its name.
Tools = Mapping[str, tuple[Schema, bool]]
# Writes the rules of a grammar for some tools, and returns its start.
_Start = Callable[[Lark, Tools], str]


class Grammars:
    """Compiles schemas for one tokenizer. Each call raises `ValueError` for what it cannot hold an answer to."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._ends = tokenizer, end_tokens
        self._added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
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

    def for_answer(
        self, dialect: Dialect, schema: Schema | None, tools: Tools, is_parallel: bool, is_reasoning: bool | None
    ) -> Rules:
        """Forces JSON that fits `schema`, or calls. The model may reason first, unless `is_reasoning` is None."""
        marks = None if is_reasoning is None else dialect.reasoning

        def answer(lark: Lark, own: Tools) -> str:
            calls = lark.after_opening(dialect.calls, own, is_parallel) if own and dialect.calls else None
            return lark.answer(dialect, schema, calls, is_parallel)

        def first(lark: Lark, own: Tools) -> str:
            return answer(lark, own) + (f" | {_SPACE} {lark.text(marks[0])}" if marks else "")

        def after_reasoning(lark: Lark, own: Tools) -> str:
            return f"{_SPACE} {lark.text(dialect.after_reasoning)} {answer(lark, own)}"

        check_schema(schema or {})
        tools = self._within_reach(answer, tools)
        starts = (first, after_reasoning)[: 1 + bool(marks)]
        matchers = [self._compiled(start, tools, [schema, tools]) for start in starts]
        return self._rules(marks, is_reasoning, first=matchers[0], after_reasoning=matchers[-1])

    def for_free_calls(self, dialect: Dialect, tools: Tools, is_parallel: bool, is_reasoning: bool) -> Rules:
        """Leaves the model free, but holds each call that it opens to one of `tools`."""
        calls = dialect.calls
        assert calls is not None

        def start(lark: Lark, own: Tools) -> str:
            return lark.after_opening(calls, own, is_parallel)

        matcher = self._compiled(start, self._within_reach(start, tools), tools)
        others = dialect.template["fields"]["tool_calls"].get("open")
        openings = tuple(text.encode() for text in {calls.opening, *(others if isinstance(others, list) else ())})
        ways = {"is_last": calls.joint is None, "only_at_start": calls.is_whole_answer}
        return self._rules(dialect.reasoning, is_reasoning, call=matcher, openings=openings, **ways)

    def _rules(self, marks: tuple[str, str] | None, is_reasoning: bool | None, **more: Any) -> Rules:
        assert not isinstance(self._vocabulary, str)
        reasoning = marks and (marks[0].encode(), marks[1].encode())
        return Rules(self._vocabulary, self.bytes_of, self._ends, reasoning, bool(marks and is_reasoning), **more)

    def _within_reach(self, start: _Start, tools: Tools) -> Tools:
        """Returns `tools`, with which a grammar has passed its trial. Those that are not strict may be held to less."""
        try:
            check_schema({name: schema for name, (schema, _) in tools.items()})
            return self._tried(start, tools)
        except ValueError:
            if all(is_strict for _, is_strict in tools.values()):
                raise
        check_schema({name: schema for name, (schema, is_strict) in tools.items() if is_strict})
        loose = {name: (own if is_strict else _loosened(own), is_strict) for name, (own, is_strict) in tools.items()}
        return self._tried(start, loose)

    def _tried(self, start: _Start, tools: Tools) -> Tools:
        lark = Lark({})  # The trial has no tokenizer but that of bytes.
        with self._lock:
            trial = self._trial(lark.grammar(start(lark, tools)))
        if trial.exception():  # No process could start, which may pass.
            self._trial.cache_clear()
        if error := trial.result():
            raise ValueError(grammar_trial.explained(error))
        return tools

    def _compiled(self, start: _Start, tools: Tools, spelled: Any) -> LLMatcher:
        """`spelled` is the user's JSON."""
        if isinstance(vocabulary := self._vocabulary, str):
            raise ValueError(vocabulary)
        lark = Lark({text: index for text, index in self._added.items() if vocabulary.is_special_token(index)})
        grammar, given = lark.grammar(start(lark, tools)), json.dumps(spelled)
        if any(json.dumps(text)[1:-1] in given for text in self._added):  # Forced, it would become the special token.
            grammar = '%llguidance {"no_forcing": true}\n' + grammar
        if (matcher := grammar_trial.new_matcher(vocabulary, grammar)).is_error():
            raise ValueError(grammar_trial.explained(matcher.get_error()))
        return matcher


def _loosened(schema: Schema) -> Schema:
    """Returns a schema with the same properties, all optional. It keeps only which of them are strings."""
    properties = schema.get("properties") if isinstance(schema.get("properties"), dict) else {}
    are_strings = {key: isinstance(own, dict) and own.get("type") == "string" for key, own in properties.items()}  # type: ignore[union-attr]
    return {
        "type": "object",
        "properties": {key: {"type": "string"} if own else {} for key, own in are_strings.items()},
    }


def _run_trial(grammar: str) -> str:
    """Compiles a grammar in a process of its own, and returns why that has failed, or nothing."""
    command = [sys.executable, "-P", grammar_trial.__file__]
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_TRIAL_TIMEOUT, check=True)
    except subprocess.SubprocessError:
        caps = f"{grammar_trial.MAX_SECONDS} seconds and {grammar_trial.MAX_MEGABYTES} MB"
        return f"the schema is too deep or too complex to compile within {caps}."
    return trial.stdout.decode()
