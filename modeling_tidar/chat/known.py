"""What no rendering of a chat template can tell: the syntax where it shows none, and where models depart from it."""

import re
from dataclasses import replace

from .marks import words_of
from .syntax import CallSyntax, Members, Syntax

REASONING_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command R
)
_JSON_HEAD = '", "arguments": '


def json_between(opening: str, closing: str, space: str = "") -> CallSyntax:
    """Returns the syntax in which each call is a JSON object between two marks."""
    opening = opening + space + '{"name": "'
    closing = "}" + space + closing
    return CallSyntax((opening,), (_JSON_HEAD,), (closing,), (closing + space + opening,))


def _json_list(*marks: str) -> CallSyntax:
    return CallSyntax(tuple(mark + '[{"name": "' for mark in marks), (_JSON_HEAD,), ("}]",), ('}, {"name": "',))


# Qwen and SmolLM3 write this. A model that has no syntax of its own is told it.
HERMES = json_between("<tool_call>", "</tool_call>", "\n")
# The small ones often spell the opening without its bars. The template says how to call only without a system text.
GRANITE = _json_list("<|tool_call|>", "<tool_call>")
_MISTRAL = _json_list("[TOOL_CALLS]")
_LFM2 = CallSyntax(
    openings=("<|tool_call_start|>[",),
    heads=("(",),
    closings=("]<|tool_call_end|>",),
    joints=(", ",),
    arguments=Members(before_value="=", end=")", literals=("False", "True", "None")),
)
_BY_HINT = {
    "<|tool_call|>": GRANITE,
    "[TOOL_CALLS]": _MISTRAL,
    **dict.fromkeys(("<|tool_call_start|>", "<|tool_list_start|>", "List of tools"), _LFM2),
}


def calls_hinted_at(source: str) -> CallSyntax:
    """Returns the syntax for a chat template that shows no call, by a text in its `source`."""
    return next((calls for hint, calls in _BY_HINT.items() if hint in source), HERMES)


def _also_without_id(marks: tuple[str, ...]) -> tuple[str, ...]:
    """Mistral's templates write a call's id, and its models mostly do not."""
    shorter = (re.sub(r', "id": "\{id\}"|\[CALL_ID\]\{id\}', "", mark) for mark in marks)
    return tuple(dict.fromkeys([*shorter, *marks]))


def _with_llamas_variants(calls: CallSyntax) -> CallSyntax:
    """Llama 3 often starts a call as its tools are shown, or with the tag of its built-in tools."""
    starts = (calls.openings[0], '{"type": "function", "name": "')
    openings = (*starts, *("<|python_tag|>" + start for start in starts))
    return replace(calls, openings=openings, only_at_start=starts, heads=(*calls.heads, _JSON_HEAD))


def _with_harmonys_variants(syntax: Syntax, calls: CallSyntax) -> Syntax:
    """gpt-oss mostly names the tool after the channel, where its template names it before. It may write a preamble."""
    openings = tuple(f"<|channel|>{channel} to=functions." for channel in ("commentary", "analysis"))
    formats = (" <|constrain|>json", " json", " code", "")
    channels = ("", "<|channel|>commentary", "<|channel|>analysis")
    heads = tuple(f"{channel}{form}<|message|>" for channel in channels for form in formats)
    finals = tuple(f"<|channel|>final{form}<|message|>" for form in formats if form)
    return replace(
        syntax,
        content_openings=(*syntax.content_openings, *finals, "<|channel|>commentary<|message|>"),
        calls=replace(calls, openings=(*openings, *calls.openings), heads=(*heads, *calls.heads)),
    )


def with_variants(syntax: Syntax) -> Syntax:
    """Adds to a syntax that a template has shown what its models are known to write instead."""
    calls = syntax.calls
    assert calls is not None
    opening = words_of(calls.openings[0])
    if opening == words_of("to=functions."):
        return _with_harmonys_variants(syntax, calls)
    if opening == words_of('{"name": "'):
        calls = _with_llamas_variants(calls)
    calls = replace(
        calls,
        heads=_also_without_id(calls.heads),
        joints=_also_without_id(calls.joints),
        closings=_also_without_id(calls.closings),
    )
    return replace(syntax, calls=calls)
