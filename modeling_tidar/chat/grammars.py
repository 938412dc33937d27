"""Compiles the grammars of a request, with llguidance."""

import functools
import json
import subprocess
import sys
import threading
from collections.abc import Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher

from . import grammar_trial
from .call_grammar import Tool, calls_rule
from .constraint import Grammar, Rules
from .lark import Lark, regex
from .scanner import Place, Scanner
from .schemas import Schema, check_schema, choices_for_arguments
from .syntax import CallSyntax, Syntax
from .vocabulary import Vocabulary

_TRIAL_TIMEOUT = 30  # Seconds by the clock, for a system that cannot cap a process's CPU time.
# Without this, llguidance also fixes which tokens spell a text that a grammar forces.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_MAX_GUIDED_CHARACTERS = 100_000  # About 100 tools. With more, a guide takes longer to compile than its guesses save.
Tools = Mapping[str, Tool]


class Trials:
    """Compiles grammars in processes of their own, and remembers the results for each owner apart.

    Were they shared, the time of a request would tell its sender which schemas others have sent.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(2)  # Each trial may take a core, and its cap of memory.
        self._lock = threading.Lock()
        self._trial = functools.lru_cache(maxsize=256)(self._start)

    def _start(self, owner: Hashable, grammars: tuple[str, ...]) -> Future[str]:
        return self._pool.submit(_run_trial, grammars)

    def check(self, owner: Hashable, *grammars: str) -> None:
        """Raises `ValueError` unless the grammars are safe to compile."""
        with self._lock:
            trial = self._trial(owner, grammars)
        if trial.exception():  # No process could start, which may pass.
            self._trial.cache_clear()
        if error := trial.result():
            raise ValueError(grammar_trial.explained(error))


def _run_trial(grammars: tuple[str, ...]) -> str:
    """Returns why compiling the grammars has failed, or nothing."""
    command = [sys.executable, "-P", grammar_trial.__file__]
    text = grammar_trial.SEPARATOR.join(grammars).encode()
    try:
        trial = subprocess.run(command, input=text, capture_output=True, timeout=_TRIAL_TIMEOUT, check=True)
    except subprocess.SubprocessError:
        caps = f"{grammar_trial.MAX_SECONDS} seconds and {grammar_trial.MAX_MEGABYTES} MB"
        return f"the schema is too deep or too complex to compile within {caps}."
    return trial.stdout.decode()


def _json_grammar(schema: Schema) -> str:
    lark = Lark()
    return lark.grammar(lark.json(schema))


def _with_types_alone(parameters: Schema) -> Schema:
    """Returns a schema that keeps only the type of each argument, and not even that of one which is past a limit."""
    try:
        check_schema(parameters)
    except ValueError:
        return {"type": "object"}
    keys = parameters["properties"] if isinstance(parameters.get("properties"), dict) else {}
    by_key = choices_for_arguments(parameters, keys)
    types = {key: sorted({choice["type"] for choice in choices}) for key, choices in by_key.items()}
    return {"type": "object", "properties": {key: {"type": names} for key, names in types.items()}}


class Grammars:
    """Compiles for one request of an `owner`. Each method raises `ValueError` for what it cannot hold an answer to."""

    def __init__(self, vocabulary: Vocabulary, trials: Trials, owner: Hashable, syntax: Syntax) -> None:
        self._vocabulary, self._syntax = vocabulary, syntax
        self._try = functools.partial(trials.check, owner)

    def for_free_calls(self, tools: Tools, is_parallel: bool, place: Place) -> Rules:
        """Leaves the model free, but holds each call that it opens to one of `tools`."""
        syntax = self._syntax.calls
        assert syntax is not None
        calls = self._calls(syntax, tools, is_one=syntax.are_separate or not is_parallel)
        ends_with_calls = not (syntax.joints and is_parallel)
        return Rules(self._vocabulary, Scanner(self._syntax), place, calls, ends_with_calls)

    def for_answer(
        self, schema: Schema | None, tools: Tools, is_parallel: bool, place: Place, may_reason: bool
    ) -> Rules:
        """Forces JSON that fits `schema`, or calls."""
        first, after_reasoning, calls = list[Grammar](), list[Grammar](), None
        reasoning = self._syntax.reasoning if may_reason else None
        if schema is not None:
            check_schema(schema)
            lark = Lark()
            openings = [opening.lstrip() for opening in self._syntax.content_openings[:1]]
            content = f"({lark.mark(*openings)} gap)? {lark.json(schema)}" if openings else lark.json(schema)
            self._try(lark.grammar(content))
            options = _NO_FORCING if self._spells_an_end_token(schema) else ""
            first.append(Grammar(self._compiled(options + lark.grammar(content))))
            if reasoning:
                after_reasoning.append(Grammar(self._compiled(options + lark.grammar(f"gap {content}"))))
        if tools and self._syntax.calls:
            calls = self._calls(self._syntax.calls, tools, is_one=not is_parallel)
            first.append(calls)
            after_reasoning.append(calls)
        if reasoning:
            lark = Lark()
            opening = f"{lark.mark(reasoning[0])} {regex('(?s:.*)')}"
            first.append(Grammar(self._compiled(_NO_FORCING + lark.grammar(opening))))
        else:
            place = Place.CONTENT
        return Rules(self._vocabulary, Scanner(self._syntax), place, calls, True, tuple(first), tuple(after_reasoning))

    def _spells_an_end_token(self, schema: Schema) -> bool:
        """If so, forcing that text would force the token."""
        ends = (self._vocabulary.bytes_of(token).decode(errors="replace") for token in self._vocabulary.end_tokens)
        return any(json.dumps(end)[1:-1] in json.dumps(schema) for end in ends)

    def _calls(self, syntax: CallSyntax, tools: Tools, is_one: bool) -> Grammar:
        """Where the whole of their schemas is too much, the tools that are not strict are held to less."""
        for loosened in (lambda parameters: parameters, _with_types_alone, lambda _: {"type": "object"}):
            held_to = {
                name: tool if tool.is_strict else Tool(loosened(tool.parameters)) for name, tool in tools.items()
            }
            try:
                return self._calls_as_given(syntax, held_to, is_one)
            except ValueError as error:
                refusal = error
            if all(tool.is_strict for tool in tools.values()):
                break
        raise refusal

    def _calls_as_given(self, syntax: CallSyntax, tools: Tools, is_one: bool) -> Grammar:
        for tool in tools.values():
            check_schema(tool.parameters)
        lark = Lark()
        grammar = lark.grammar(calls_rule(lark, syntax, tools, is_one))
        # Our rules pass over a keyword that they do not know. llguidance's own refuse it.
        self._try(grammar, *(_json_grammar(tool.parameters) for tool in tools.values() if tool.is_strict))
        matcher = self._compiled(_NO_FORCING + grammar)
        if len(grammar) > _MAX_GUIDED_CHARACTERS:
            return Grammar(matcher)
        exact = Lark(is_exact=True)
        return Grammar(matcher, self._compiled(exact.grammar(f"gap {calls_rule(exact, syntax, tools, is_one)}")))

    def _compiled(self, grammar: str) -> LLMatcher:
        matcher = grammar_trial.new_matcher(self._vocabulary.for_grammars, grammar)
        if matcher.is_error():
            raise ValueError(grammar_trial.explained(matcher.get_error()))
        return matcher
