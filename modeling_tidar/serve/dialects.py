"""How each family of models writes its reasoning and its tool calls. A chat template tells which it is of."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# The prefix that our own response templates are given starts with this, in the place of the prompt.
ANCHOR = "<answer>"
NAME, KEY = "{name}", "{key}"


class Arguments(NamedTuple):
    """How arguments are written where they are no JSON object. A value is JSON, but for a string and these words.

    Attributes:
        before: What comes before a value, with `KEY`.
        after: What follows it.
        between: What stands between two arguments.
        quote: What surrounds a string, which is not escaped. With None it is as in Python.
        booleans: How false and true are spelled.
        is_sorted: Whether they come in the order of their names, and not in that of the tool's schema.
    """

    before: str
    after: str = ""
    between: str = ""
    quote: str | None = ""
    booleans: tuple[str, str] = ("false", "true")
    is_sorted: bool = False


@dataclass(frozen=True)
class Calls:
    """A call is `head`, its arguments and `tail`. Calls stand between `opening + start` and `closing`.

    Attributes:
        opening: What tells that a call begins.
        head: It holds `NAME`.
        between: If several calls share one opening, what stands between them.
        arguments: None stands for a JSON object.
        joint: What stands between a closing and the next opening. None where the answer ends with the closing.
        is_whole_answer: Whether the opening counts only at the start of an answer.
    """

    opening: str
    head: str = f'{{"name": "{NAME}", "arguments": '
    tail: str = "}"
    start: str = ""
    closing: str = ""
    between: str | None = None
    arguments: Arguments | None = None
    joint: str | None = ""
    is_whole_answer: bool = False

    def write(self, functions: list[dict[str, Any]]) -> str:
        """Returns calls as the model would have written them. Each function has a name and its arguments."""
        calls = [
            self.head.replace(NAME, own["name"]) + self._written(own["arguments"]) + self.tail for own in functions
        ]
        runs = calls if self.between is None else [self.between.join(calls)]
        return (self.joint or "").join(self.opening + self.start + run + self.closing for run in runs)

    def _written(self, given: Any) -> str:
        if (style := self.arguments) is None or not isinstance(given, dict):
            return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)

        def spelled(value: Any) -> str:
            if isinstance(value, str) and style.quote is not None:
                return style.quote + value + style.quote
            return style.booleans[value] if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)

        keys = sorted(given) if style.is_sorted else given
        return style.between.join(style.before.replace(KEY, key) + spelled(given[key]) + style.after for key in keys)


@dataclass(frozen=True)
class Dialect:
    """The way of one model.

    Attributes:
        template: A response template for Transformers' parser.
        calls: What lets a grammar hold a call to its schema, and a past call be written. None if that is not known.
        after_reasoning: What the model writes between its reasoning and what follows.
        before_content: What it writes before an answer that is no call.
        needs_telling: Whether its chat template says how to call only where there is no system message.
    """

    template: dict[str, Any]
    calls: Calls | None
    after_reasoning: str = ""
    before_content: str = ""
    needs_telling: bool = False

    @property
    def reasoning(self) -> tuple[str, str] | None:
        """What opens and closes reasoning, if those are plain texts."""
        fields = self.template["fields"]
        rule: dict[str, Any] = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
        marks = rule.get("open"), rule.get("close")
        return marks if all(isinstance(mark, str) for mark in marks) else None  # type: ignore[return-value]

    def template_for(self, has_tools: bool) -> dict[str, Any]:
        """Returns the response template for one answer. Where no tool is offered, what looks like a call is text."""
        fields = {name: rule for name, rule in self.template["fields"].items() if has_tools or name != "tool_calls"}
        if self.template.get("start_anchor") == ANCHOR and self.reasoning and not self.before_content:
            opening, closing = self.reasoning  # Once the answer has begun, its opening is text too.
            fields["reasoning_content"] = {"open_pattern": rf"^\s*{re.escape(opening)}", "close": closing}
        return self.template | {"fields": fields}


_NAMED = {"transform": {"type": "function", "function": {"name": NAME, "arguments": "{content}"}}}
_OBJECT = {"content": "json", "transform": {"type": "function", "function": "{content}"}}
_LIST = {
    "transform_each": True,
    "transform": {"type": "function", "function": {"name": NAME, "arguments": "{arguments}"}},
}
_THINK = "<think>", "</think>"


def _dialect(calls: Calls, rule: dict[str, Any], reasoning: tuple[str, str] = _THINK, **more: Any) -> Dialect:
    """`rule` is how the parser reads the calls."""
    fields = {
        "reasoning_content": {"open": reasoning[0], "close": reasoning[1]},
        "tool_calls": rule | {"repeats": True},
    }
    content = more.pop("content", {})
    return Dialect({"start_anchor": ANCHOR, "fields": fields | {"content": content}}, calls, **more)


def _tagged(tag: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": tag}} | _NAMED


# Hermes', which Qwen and SmolLM3 use. A model that has none of its own is told this one.
PLAIN = _dialect(
    Calls("<tool_call>", start="\n", closing="\n</tool_call>", joint="\n"),
    # A string in JSON may spell the closing, but has no line end beside it.
    {"open": "<tool_call>", "close_pattern": r"\n</tool_call>|</tool_call>(?=\n|\Z)"} | _OBJECT,
)
_JSON_LIST = {"start": "[", "closing": "]", "between": ", ", "joint": None}
# By a regex for the text of a chat template, first match first.
_DIALECTS = {
    r"<function=": _dialect(  # Qwen3.5, Qwen3-Coder
        Calls(
            *("<tool_call>", f"\n<function={NAME}>\n", "</function>\n"),
            closing="</tool_call>",
            arguments=Arguments(f"<parameter={KEY}>\n", "\n</parameter>\n", booleans=("False", "True")),
            joint="\n",
        ),
        {"open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>", "close_pattern": r"</function>\s*</tool_call>"}
        | _tagged(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    **{
        marks: _dialect(  # GLM, with line ends up to 4.6
            Calls(
                *("<tool_call>", NAME + end, ""),
                closing="</tool_call>",
                arguments=Arguments(f"<arg_key>{KEY}</arg_key>{end}<arg_value>", f"</arg_value>{end}"),
                joint=end,
            ),
            {"open_pattern": r"<tool_call>\s*(?P<name>[^\s<]+)\s*(?=<)", "close": "</tool_call>"}
            | _tagged(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        )
        for marks, end in ((r"</arg_key>\n", "\n"), (r"</arg_key>", ""))
    },
    r"<\|tool_call>": _dialect(  # Gemma 4
        Calls(
            *("<|tool_call>", f"call:{NAME}{{"),
            closing="<tool_call|>",
            arguments=Arguments(f"{KEY}:", between=",", quote='<|"|>', is_sorted=True),
        ),
        {"open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)(?=\{)", "close": "<tool_call|>", "content": "json"}
        | {"content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}, **_NAMED},
        ("<|channel>thought\n", "<channel|>"),
    ),
    r"<\|channel\|>analysis": _dialect(  # gpt-oss
        Calls("<|channel|>commentary to=functions.", f"{NAME} <|constrain|>json<|message|>", "", joint=None),
        {"open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^\s<]+).{0,60}?<\|message\|>"}
        | {"close": "<|call|>", "content": "json", **_NAMED},
        ("<|channel|>analysis<|message|>", "<|end|>"),
        content={"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"},
        after_reasoning="<|start|>assistant",
        before_content="<|channel|>final<|message|>",
    ),
    r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools": _dialect(  # LFM2
        Calls(
            *("<|tool_call_start|>", f"{NAME}(", ")", "[", "]<|tool_call_end|>", ", "),
            arguments=Arguments(f"{KEY}=", between=", ", quote=None, booleans=("False", "True")),
        ),
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list", **_LIST},
    ),
    r"<\|tool_call\|>": _dialect(  # Granite 3. The small ones often spell the opening without its bars.
        Calls("<|tool_call|>", **_JSON_LIST),  # type: ignore[arg-type]
        {"open": ["<|tool_call|>", "<tool_call>"], "content": "json", **_LIST},
        needs_telling=True,
    ),
    r"\[ARGS\]": _dialect(  # Mistral, from its 11th tokenizer on
        Calls("[TOOL_CALLS]", f"{NAME}[ARGS]", ""),
        {"open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)\[ARGS\]", "close_pattern": r"(?=\[TOOL_CALLS\])"}
        | {"content": "json", **_NAMED},
        ("[THINK]", "[/THINK]"),
    ),
    r"\[TOOL_CALLS\]": _dialect(
        Calls("[TOOL_CALLS]", **_JSON_LIST),  # type: ignore[arg-type]
        {"open": "[TOOL_CALLS]", "content": "json", **_LIST},
        ("[THINK]", "[/THINK]"),
    ),
    r"(?s)ipython.*\"parameters\"": _dialect(  # Llama 3
        Calls('{"name": "', f'{NAME}", "parameters": ', joint=None, is_whole_answer=True),
        {"open_pattern": r'^\s*(?:<\|python_tag\|>)?\{"name": "(?P<name>[^"]+)", "parameters": '}
        | {"close_pattern": r"\}\s*$", "content": "json", **_NAMED},
    ),
}


def dialect_of(tokenizer: PreTrainedTokenizerBase, template: dict[str, Any] | None = None) -> Dialect:
    """Returns a model's. A response `template` that is given, or else the tokenizer's own, takes the place of ours."""
    source = tokenizer.chat_template or ""
    source = "".join(source.values()) if isinstance(source, dict) else source
    known = next((dialect for marks, dialect in _DIALECTS.items() if re.search(marks, source)), PLAIN)
    if (template := template or getattr(tokenizer, "response_template", None)) is not None:
        ResponseParser(template, "")  # It raises `ValueError` for a faulty one.
        return replace(known, template=template, calls=_calls_in(template, known))
    assert known.reasoning is not None
    if known.reasoning[0].strip() in source or known.reasoning[0] in tokenizer.get_vocab():
        return known
    fields = {name: rule for name, rule in known.template["fields"].items() if name not in REASONING_FIELDS}
    return replace(known, template=known.template | {"fields": fields})


def _calls_in(template: dict[str, Any], known: Dialect) -> Calls | None:
    """Returns a way of writing calls that another's response template is seen to read, if there is one."""
    rule, sample = template["fields"].get("tool_calls", {}), {"name": "a", "arguments": {"b": "c"}}
    marks = rule.get("open"), rule.get("close")
    spelled = [Calls(marks[0], closing=marks[1])] if all(isinstance(mark, str) for mark in marks) else []
    for calls in filter(None, [known.calls, *spelled]):
        try:
            (parser := ResponseParser(template, prefix="")).feed(calls.write([sample]))
            found = parser.finalize()[0]["tool_calls"][0]
            if (found[0] if isinstance(found, list) else found)["function"] == sample:
                return calls
        except (ValueError, LookupError, TypeError):
            continue
    return None
