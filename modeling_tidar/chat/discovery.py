"""Reads a model's syntax from its chat template, by rendering sample answers and comparing them."""

import contextlib
import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..data.chats import Turn
from .known import REASONING_MARKS, calls_hinted_at, json_between, with_variants
from .marks import (
    ID,
    NAME,
    count_shared,
    ends_with,
    split_after,
    starts_with,
    starts_with_tag,
    without_end,
    without_start,
    words_of,
)
from .parsers import SyntaxParser
from .probe import CONTENT, IDS, KEYS, NAMES, THOUGHT, Probe, answer_with
from .scanner import Scanner
from .schemas import kind_of
from .syntax import JSON, CallSyntax, Members, Syntax

_NUMBERS = (70707, 80808)
_PAIR = dict(zip(KEYS, _NUMBERS, strict=True))
_STRING = "Zq7String"
_AWKWARD_STRING = f" {_STRING} <b> & é\n{_STRING}\n"
# A value of each other kind, and how a template may spell it.
_OTHER_VALUES: list[tuple[Any, str]] = [
    (False, "[Ff]alse"),
    (True, "[Tt]rue"),
    (None, "null|None"),
    ([1], r"\[\s*1\s*\]"),
    ({}, r"\{\s*\}"),
]
# What must come back whole for a syntax to be trusted.
_TRIALS: list[list[dict[str, Any]]] = [
    [{"text": _AWKWARD_STRING, "count": -2, "share": 0.5, "is_so": True, "nested": {"list": ["a", 1, False]}}],
    [{}],
    [{"text": "a"}, {"count": 1}],
]


def _around(text: str, *parts: str) -> list[str]:
    """Returns what stands before, between and after the parts of a sample, which must come in this order."""
    pieces = []
    for part in parts:
        piece, found, text = text.partition(part)
        if not found:
            raise ValueError("it leaves out a part of the call, or changes their order")
        pieces.append(piece)
    return [*pieces, text]


def _general(mark: str) -> str:
    """Replaces the samples' names and ids by what stands for any. A number on its own counts calls."""
    mark = re.sub("|".join(NAMES), NAME, mark)
    return re.sub("|".join(IDS) + r"|\b[0-9]\b", ID, mark)


def _shared_start(first: str, second: str) -> str:
    return split_after(first, count_shared(words_of(first), words_of(second)))[0]


def _distinct(marks: list[str]) -> tuple[str, ...]:
    by_words: dict[tuple[str, ...], str] = {}
    for mark in marks:
        by_words.setdefault(tuple(words_of(mark)), mark)
    return tuple(by_words.values())


def _telling_end(text: str) -> str:
    """Returns the fewest last words of a text that stand nowhere else in it, and that hold a tag or fill a line."""
    words = words_of(text)
    for start in reversed(range(len(words))):
        ending, spelled = words[start:], split_after(text, start)[1]
        is_unique = not any(words[other : other + len(ending)] == ending for other in range(start))
        if is_unique and (spelled.startswith("\n") or any(map(starts_with_tag, ending))):
            return spelled
    return ""


class Discovery:
    """Reads one template. `end_marks` are the texts of the tokens at which the model stops."""

    def __init__(self, probe: Probe, end_marks: Collection[str]) -> None:
        self._probe = probe
        self._end_marks = [mark for mark in end_marks if mark]
        self._reasoning = self._read_reasoning()

    def read(self) -> tuple[Syntax, str]:
        """Returns the syntax, and why its calls cannot be read if it has none."""
        syntax = Syntax(self._reasoning)
        with contextlib.suppress(ValueError):
            syntax = self._with_content_marks(syntax)
        try:
            if self._passes_over_calls():
                return replace(syntax, calls=calls_hinted_at(self._probe.source)), ""
            if calls := self._read_json_with_name_last():
                return replace(syntax, calls=calls), ""
            with_calls = with_variants(replace(syntax, calls=self._read_calls()))
            self._check(with_calls)
        except ValueError as error:
            return syntax, f"a sample call does not come back whole from the chat template ({error})"
        return with_calls, ""

    def _passes_over_calls(self) -> bool:
        """Whether the template takes no notice of calls. It raises `ValueError` if it knows them and cannot run."""
        if self._probe.shows_calls:
            return False
        if "tool_calls" not in self._probe.source:
            return True
        return NAMES[0] not in self._probe.after_question([answer_with(CONTENT, _PAIR)])

    def _after_prompt(self, turn: Turn, thinks: bool = False) -> str:
        """Returns an answer from where it parts from the generation prompt."""
        text = self._probe.after_question([turn], thinks)
        return without_start(text, _shared_start(text, self._probe.after_question([], thinks)))

    def _written(self, turn: Turn) -> str:
        """Returns an answer without reasoning as the model would write it, up to the token at which it stops."""
        text = self._after_prompt(turn)
        if self._reasoning:  # The template may write an empty one.
            text = without_start(without_start(text, self._reasoning[0]), self._reasoning[1])
        turn_end = self._probe.after_question([answer_with(CONTENT)]).rpartition(CONTENT)[2]
        _, stop, after_any_chat = self._split_at_stop(turn_end)
        written, is_stopped, _ = self._split_at_stop(without_end(text, after_any_chat))
        if stop or is_stopped:
            return written
        # The model stops at a token that the template never writes. So leave out how it ends any turn.
        shared = count_shared(words_of(text)[::-1], words_of(turn_end)[::-1])
        return split_after(text, len(words_of(text)) - shared)[0]

    def _split_at_stop(self, text: str) -> tuple[str, str, str]:
        """Like `str.partition`, at the first token that ends an answer."""
        marks = [mark for mark in self._end_marks if mark in text]
        return text.partition(min(marks, key=text.index)) if marks else (text, "", "")

    def _read_reasoning(self) -> tuple[str, str] | None:
        with contextlib.suppress(ValueError):
            if marks := self._shown_reasoning():
                return marks
        vocabulary = self._probe.template.tokenizer.get_added_vocab()
        return next((pair for pair in REASONING_MARKS if pair[0] in self._probe.source or pair[0] in vocabulary), None)

    def _shown_reasoning(self) -> tuple[str, str] | None:
        sample = answer_with(CONTENT, reasoning=THOUGHT)
        opening, _, rest = self._after_prompt(sample, thinks=True).partition(THOUGHT)
        if CONTENT not in rest:
            return None
        closing = rest.partition(CONTENT)[0]
        before_content = self._after_prompt(answer_with(CONTENT), thinks=True).partition(CONTENT)[0]
        if not ends_with(before_content, closing):
            closing = without_end(closing, before_content)
        elif self._probe.shows_calls:  # It writes empty reasoning, so only a call tells what of this opens the content.
            before_call = self._after_prompt(answer_with("", {}, reasoning=THOUGHT), thinks=True).partition(THOUGHT)[2]
            closing = _shared_start(closing, before_call) or closing
        if not opening.strip():  # The generation prompt has opened it.
            opening = _telling_end(without_end(self._probe.after_question([], thinks=True), closing))
        return (opening.strip(), closing.strip()) if opening.strip() and closing.strip() else None

    def _with_content_marks(self, syntax: Syntax) -> Syntax:
        opening, closing = _around(self._written(answer_with(CONTENT)), CONTENT)
        closings: tuple[str, ...] = (closing,) if starts_with_tag(closing) else ()
        if not opening.strip():
            return replace(syntax, content_closings=closings)
        if self._reasoning:  # Both are channels, and whatever leaves the one leaves the other.
            closings = (self._reasoning[1], *closings)
        return replace(syntax, content_openings=(opening,), content_closings=closings)

    def _read_json_with_name_last(self) -> CallSyntax | None:
        """Reads a JSON object between two tags that has its arguments first.

        The grammar then has the model write the name first, since that tells which schema the arguments must fit.
        """
        found = re.fullmatch(r"(?s)\s*([^{]*?)(\s*)(\{.*\})\s*(.*?)\s*", self._written(answer_with("", _PAIR)))
        if found is None:
            return None
        opening, space, body, closing = found.groups()
        with contextlib.suppress(ValueError):
            members = [(key, value) for key, value in json.loads(body).items() if key in ("arguments", "name")]
            is_between_tags = starts_with_tag(opening) and starts_with_tag(closing)
            if is_between_tags and members == [("arguments", _PAIR), ("name", NAMES[0])]:
                return json_between(opening, closing, space)
        return None

    def _read_calls(self) -> CallSyntax:
        opening, rest = _around(self._written(answer_with("", _PAIR)), NAMES[0])
        head, arguments, closing = self._read_json(rest) or self._read_members(rest)
        closings, joints = [closing], []
        with contextlib.suppress(ValueError):  # Some take only one call, and some show only the first.
            _, first, second = _around(self._written(answer_with("", _PAIR, _PAIR)), *NAMES)
            joints = [self._after_arguments(first, arguments)]
            closings.insert(0, self._after_arguments(second, arguments))
        openings, only_at_start = self._read_openings(opening)
        if joints and ends_with(joints[0], opening) and starts_with(closing, without_end(joints[0], opening)):
            closings = [
                without_end(joints[0], opening)
            ]  # Each call has this. What else follows the last ends the turn.
        return CallSyntax(
            openings=openings,
            heads=(_general(head),),
            closings=_distinct([_general(mark).rstrip() for mark in closings]),
            joints=tuple(map(_general, joints)),
            arguments=arguments,
            only_at_start=only_at_start,
        )

    def _read_openings(self, usual: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns what opens calls with and without content before them, and which of those count only without."""
        after_content = []
        with contextlib.suppress(ValueError):
            after_content = [_general(_around(self._written(answer_with(CONTENT, _PAIR)), CONTENT, NAMES[0])[1])]
        first = [_general(usual)]
        if after_content and after_content[0].strip() and ends_with(first[0], after_content[0]):
            first.insert(0, after_content[0])
        if self._reasoning and ends_with(first[0], self._reasoning[1]):  # The name may follow the reasoning at once.
            first.append("")
        openings = _distinct([mark.lstrip() for mark in (*first, *after_content)])
        anywhere = [words_of(mark) for mark in after_content if mark.strip()]
        return openings, tuple(mark for mark in openings if not (starts_with_tag(mark) or words_of(mark) in anywhere))

    @staticmethod
    def _after_arguments(text: str, arguments: Members) -> str:
        rest = _around(text, str(_NUMBERS[1]))[1]
        return without_start(rest, arguments.after_value + arguments.end)

    @staticmethod
    def _read_json(text: str) -> tuple[str, Members, str] | None:
        """Splits what follows a tool's name into a head, the arguments' style and a closing, if they are JSON."""
        for brace in re.finditer(r"\{", text):
            with contextlib.suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(text, brace.start())
                if value == _PAIR:
                    return text[: brace.start()], JSON, text[end:]
        return None

    def _read_members(self, text: str) -> tuple[str, Members, str]:
        """Does the same for arguments that are written one by one. A call without any tells where they lie."""
        parts = (KEYS[0], str(_NUMBERS[0]), KEYS[1], str(_NUMBERS[1]))
        to_key, before_value, between, _, after_last = _around(text, *parts)
        empty = _around(self._written(answer_with("", {})), NAMES[0])[1]
        head = _shared_start(to_key, empty)
        before_key, ending = without_start(to_key, head), without_start(empty, head)
        after_value = without_end(after_last, ending)
        if not ending.strip() or not starts_with(between, after_value):
            raise ValueError("its arguments have no regular form")
        end, closing = split_after(ending, 1)
        separator = without_start(between, after_value)
        if before_key.strip():
            separator = without_end(separator, before_key)
        style = Members(before_key, before_value, after_value, separator, end)
        return head, self._with_spelling(style), closing

    def _shown_value(self, value: Any) -> str:
        """Returns what follows the key in a call with one argument."""
        return _around(self._written(answer_with("", {KEYS[0]: value})), KEYS[0])[1]

    def _with_spelling(self, style: Members) -> Members:
        """Adds how each kind of value is spelled."""
        before_string, after_string = _around(self._shown_value(_STRING), _STRING)
        quote = before_string.removeprefix(style.before_value)
        if quote and quote != before_string and after_string.startswith(quote):
            style = replace(style, quote=quote)
        elif not style.after_value.strip():
            raise ValueError("nothing marks the end of a string")
        else:
            style = replace(style, quote="", before_kind={"string": before_string})
            before, is_shown, after = self._shown_value(_AWKWARD_STRING).partition(_AWKWARD_STRING)
            if is_shown:
                style = replace(style, wrapper=(before.removeprefix(before_string), after.removesuffix(after_string)))
        before_kind, spellings = dict(style.before_kind), []
        for value, pattern in _OTHER_VALUES:
            # The last match, since a syntax may name the kind with the same word.
            found = re.match(f"(?s)(.*)({pattern})", self._shown_value(value))
            if found is None:
                raise ValueError(f"it does not show {json.dumps(value)} as JSON or Python would")
            spellings.append(found[2])
            if found[1] != style.before_value:
                before_kind[kind_of(value)] = found[1]
        return replace(style, before_kind=before_kind, literals=(spellings[0], spellings[1], spellings[2]))

    def _check(self, syntax: Syntax) -> None:
        """Raises `ValueError` unless the parser gets back the calls that the template writes."""
        assert syntax.calls is not None
        scanner = Scanner(syntax)
        tools = {name: {"properties": {"text": {"type": "string"}}} for name in NAMES}
        for arguments in _TRIALS:
            if len(arguments) > 1 and not syntax.calls.joints:
                continue
            text = self._written(answer_with("", *arguments))
            parser = SyntaxParser(scanner, tools, scanner.place_after(""))
            parts = [part for part in (*parser.feed(text), *parser.end()) if part.kind == "call"]
            if [(part.name, part.arguments) for part in parts] != list(zip(NAMES, arguments, strict=False)):
                raise ValueError(f"it writes {text!r:.200}")
