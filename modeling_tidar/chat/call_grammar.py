"""Writes the grammar of tool calls, from their syntax and the tools' schemas. It allows every valid call.

llguidance's own grammar for a schema knows only JSON, and only one order of an object's members. So objects and arrays
are written here, and it gets the numbers and strings that have limits.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .call_reader import LITERALS
from .lark import Lark, literal, regex
from .marks import pattern_of, starts_with, words_of
from .schemas import KEYWORDS, SCHEMA_ERRORS, Schema, choices_in, kind_in, kind_of, property_in
from .syntax import ESCAPING_QUOTES, JSON, CallSyntax, Members

_JSON_STRING = r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_INTEGER = "-?(0|[1-9][0-9]*)"
_EXPONENT = r"-[0-9]{1,3}|\+?([0-2]?[0-9]{1,2}|30[0-8])"  # No float has a higher one.
_NUMBER = _INTEGER + rf"(\.[0-9]+)?([eE]({_EXPONENT}))?"
_BITS = 64  # A rule's parameter has this many, one for each key that it keeps track of.
_NEEDS_LLGUIDANCE = {"is_wider", "patternProperties", "minProperties", "maxProperties"}
_ALL_VALUES: dict[str, list[Any]] = {"boolean": [False, True], "null": [None]}


class Tool(NamedTuple):
    """Unless a tool `is_strict`, what a grammar cannot honour of its `parameters` is left out."""

    parameters: Schema
    is_strict: bool = False


def calls_rule(lark: Lark, syntax: CallSyntax, tools: Mapping[str, Tool], is_one: bool) -> str:
    """Matches calls from their opening to their closing, or just one if it `is_one`. Raises `ValueError`."""
    choices = []
    for name, tool in tools.items():
        try:
            arguments = _Values(lark, syntax.arguments, tool).arguments()
        except SCHEMA_ERRORS as error:
            reason = error if isinstance(error, ValueError) else f"the schema is faulty or too deep ({error!r:.100})."
            raise ValueError(f"{name}: {reason}") from None
        choices.append(f"{literal(name)} {lark.mark(*syntax.heads, name=name)} {arguments}")
    call = f"{lark.gap} {lark.rule(*choices)}"
    opening, closing = lark.mark(*syntax.openings), lark.mark(*syntax.closings)
    if is_one or not syntax.joints:
        return lark.rule(f"{opening} {call} {closing}")
    # Where another call may follow the closing, white space after it must not oblige the model to write one.
    last_gap = lark.gap if starts_with(syntax.joints[0], syntax.closings[-1]) else ""
    return lark.rule(f"{opening} {call} ({lark.mark(*syntax.joints)} {call})* {closing} {last_gap}")


def _schema_of(value: list[Any] | dict[str, Any]) -> Schema:
    """Returns the schema that only this array or object fits."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _listed_in(choice: Schema) -> list[Any]:
    """Returns the values of a choice's enum. To a schema, 1 and 1.0 are one number, so it has both."""
    values = choice.get("enum", [])
    whole = [value for value in values if kind_of(value) == "number" and abs(value) < 2**53 and value == int(value)]
    floats = map(float, whole) if choice["type"] == "number" else ()
    return [*values, *map(int, whole), *floats]


def _scientific(limits: Schema) -> list[str]:
    """Returns regexes for numbers such as 2e-05 within bounds, which llguidance allows only without an exponent."""
    low = max(limits.get("minimum", -math.inf), limits.get("exclusiveMinimum", -math.inf))
    high = min(limits.get("maximum", math.inf), limits.get("exclusiveMaximum", math.inf))
    patterns = []
    for sign, (least, most) in (("", (low, high)), ("-", (-high, -low))):
        powers = [power for power in range(-99, 100) if least < 10.0**power and 10.0 ** (power + 1) <= most]
        if powers and "multipleOf" not in limits:
            exponents = "|".join(("-" if power < 0 else r"\+?") + f"0?{abs(power)}" for power in powers)
            patterns.append(regex(rf"{sign}[1-9](\.[0-9]+)?[eE]({exponents})"))
    return patterns


class _Values:
    """Writes the rules for the arguments of one tool, in one `style`."""

    def __init__(self, lark: Lark, style: Members, tool: Tool) -> None:
        self._lark, self._style = lark, style
        self._root, self._is_strict = tool

    def arguments(self) -> str:
        if self._style is JSON:
            return self._value(self._root)
        choices = self._choices(self._root)
        if self._needs_llguidance(choices):
            raise ValueError("this model writes its arguments one by one, so such limits on them cannot be honoured.")
        objects = [schema for choice in choices for schema in self._containers(choice)]
        return self._lark.rule(*(self._members(self._style, schema) for schema in objects))

    def _choices(self, schema: Any) -> list[Schema]:
        if not (choices := choices_in(schema, self._root)):
            raise ValueError("no value fits the schema, as when a $ref points to itself.")
        return choices

    def _is_possible(self, schema: Any) -> bool:
        return bool(choices_in(schema, self._root))

    def _needs_llguidance(self, choices: list[Schema]) -> bool:
        """Whether only llguidance's own grammar for JSON can hold a strict tool to these."""
        return self._is_strict and any(
            choice.keys() & _NEEDS_LLGUIDANCE or len(choice.get("required", ())) > _BITS for choice in choices
        )

    @staticmethod
    def _containers(choice: Schema) -> list[Schema]:
        return list(map(_schema_of, choice["enum"])) if "enum" in choice else [choice]

    def _value(self, schema: Any) -> str:
        """Matches a value that fits a schema, with white space before it. The schema may hold itself."""
        lark, spelled = self._lark, json.dumps(schema)
        key = spelled, self._is_strict, id(self._root) if "$ref" in spelled else None
        if key not in lark.named:
            lark.named[key] = lark.new_name()
            if self._needs_llguidance(choices := self._choices(schema)):
                definitions = {name: self._root[name] for name in ("$defs", "definitions") if name in self._root}
                spellings = [lark.json(schema | definitions, is_spaced_freely=True)]
            else:
                spellings = [spelling for choice in choices for spelling in self._spellings(choice)]
            lark.define(lark.named[key], [f"{lark.gap} {lark.rule(*spellings)}"])
        return lark.named[key]

    def _spellings(self, choice: Schema) -> list[str]:
        kind = kind_in(choice)
        if kind == "object":
            return [f'"{{" {self._members(self._style.nested, schema)}' for schema in self._containers(choice)]
        if kind == "array":
            return list(map(self._array, self._containers(choice)))
        if kind == "string" and "enum" in choice and (tag := self._style.quote_tag):
            # Of two words that end in one place, the lexer sees only a lazy one, which any other string is.
            return [self._lark.shortest(re.escape(tag + word + tag)) for word in choice["enum"]]
        if values := _listed_in(choice) or _ALL_VALUES.get(kind):
            return [literal(text) for value in values for text in self._texts_of(value)]
        limits = {keyword: choice[keyword] for keyword in KEYWORDS[kind] if keyword in choice}
        if kind == "string" and not (limits and (self._is_strict or self._style is JSON)):
            return self._any_string()
        if not limits:
            return [regex(_INTEGER if choice["type"] == "integer" else _NUMBER)]
        if kind == "string" and self._style.quote_tag:
            raise self._cannot_limit_strings(choice)
        limited = self._lark.json({"type": choice["type"]} | limits, self._is_strict, is_spaced_freely=True)
        return [limited, *_scientific(limits)] if choice["type"] == "number" else [limited]

    @staticmethod
    def _cannot_limit_strings(choice: Schema) -> ValueError:
        keyword = next(keyword for keyword in KEYWORDS["string"] if keyword in choice)
        return ValueError(f"this model writes strings as they are, so {keyword!r} cannot be honoured.")

    def _texts_of(self, value: Any) -> list[str]:
        """Returns the spellings of a string, a number or a literal. Outside of JSON, Python's count too."""
        texts = [json.dumps(value, ensure_ascii=False), json.dumps(value)]
        if self._style is JSON or kind_of(value) == "number":
            return texts
        if not isinstance(value, str):
            return [text for text, meaning in LITERALS.items() if meaning is value]
        unescaped = [quote + value + quote for quote in ESCAPING_QUOTES if not {quote, "\\"} & {*value}]
        return [*texts, repr(value), *unescaped]

    def _any_string(self) -> list[str]:
        if self._style is JSON:
            return [regex(_JSON_STRING)]
        if tag := re.escape(self._style.quote_tag):
            return [self._lark.shortest(f"{tag}(?s:.*){tag}")]
        return [regex(rf"{quote}([^{quote}\\]|\\(?s:.))*{quote}") for quote in ESCAPING_QUOTES]

    def _array(self, schema: Schema) -> str:
        lark, comma = self._lark, self._lark.mark(self._style.nested.separator)
        first, other = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(other, list):  # As older drafts of JSON Schema have it.
            first, other = other, schema.get("additionalItems", True)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems", math.inf)
        if not self._is_possible(other):
            most = min(most, len(first))
        first = [item for index, item in enumerate(first or [other]) if index < most]
        rest = ""
        if most > len(first):
            count = f"{max(0, least - len(first))},{'' if most == math.inf else int(most) - len(first)}"
            rest = f"({comma} {self._value(other)}){{{count}}}"
        for index, item in reversed(list(enumerate(first))):
            items = f"{comma if index else ''} {self._value(item)} {rest}"
            rest = lark.rule(items) if index < least else lark.rule(items, "")
        return f'"[" {rest} {lark.mark("]")}'

    def _members(self, style: Members, schema: Schema) -> str:
        """Matches an object's members in any order, and its end.

        The rules carry a parameter with a bit for each key that has come. The required keys have the lowest bits.
        """
        lark = self._lark
        required = list(dict.fromkeys(schema.get("required", ())))
        named = list(dict.fromkeys([*required, *schema.get("properties", {})]))
        keys = [key for key in named if key in required or self._is_possible(property_in(schema, key))]
        other = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        is_open = self._is_possible(other)
        if not (keys or is_open):
            return lark.mark(style.end)

        member, after_value, after_bare_string = lark.new_name(), lark.new_name(), lark.new_name()
        members = []
        for index, key in enumerate(keys):
            seen, condition = (f"set_bit({index})", f"%if bit_clear({index})") if index < _BITS else ("_", "")
            for value in self._member_values(style, property_in(schema, key), after_value, after_bare_string):
                members.append(f"{self._key(style, key)} {value}::{seen} {condition}")
        is_whole = f"is_ones([0:{min(len(required), _BITS)}])" if required else "true"
        is_full = "not(true)" if is_open or len(keys) > _BITS else f"is_ones([0:{len(keys)}])"
        opening, end = lark.mark(style.separator + style.before_key), lark.mark(style.end)
        start = f"{lark.mark(style.before_key)} {lark.gap}"
        one_more = f"{lark.gap} {member}::_"
        if is_open and style.quote:
            # Other keys repeat in a loop. With a rule within a rule for each, llguidance gives up at about 1,000.
            unnamed = f"{self._other_key(style, named)} {self._quoted_value(style, other)}"
            others = lark.rule(f"({opening} {lark.gap} {unnamed})*")
            if not members:
                return lark.rule(f"{start} {unnamed} {others} {end}", end)
            lark.define(f"{member}::_", members)
            lark.define(f"{after_value}::_", [f"{others} {end} %if {is_whole}", f"{others} {opening} {one_more}"])
            firsts = f"{start} {member}::0x0", f"{start} {unnamed} {after_value}::0x0"
            return lark.rule(*firsts) if required else lark.rule(*firsts, end)

        for value in self._member_values(style, other, after_value, after_bare_string) if is_open else ():
            members.append(f"{self._other_key(style, named)} {value}::_")
        lark.define(f"{member}::_", members)
        lark.define(f"{after_value}::_", [f"{opening} {one_more} %if not({is_full})", f"{end} %if {is_whole}"])
        if not style.quote:
            # Only the mark after a bare string tells that it is over. If that is the wrong one, the right one follows.
            until_opening, until_end = (lark.shortest(f"(?s:.*){pattern}") for pattern in style.string_ends)
            ways = [
                f"{until_opening} {one_more} %if not({is_full})",
                f"{until_opening} {end} %if {is_full}",
                f"{until_end} %if {is_whole}",
                f"{until_end} {opening} {one_more} %if not({is_whole})",
            ]
            lark.define(f"{after_bare_string}::_", ways)
        some = f"{start} {member}::0x0"
        return lark.rule(some) if required else lark.rule(some, end)

    def _key(self, style: Members, key: str) -> str:
        if style is JSON:
            return self._lark.rule(*map(literal, self._texts_of(key)))
        return literal(key) if self._lark.is_exact else regex(re.escape(key) + " ?")

    def _other_key(self, style: Members, named: list[str]) -> str:
        """Matches any key but the `named` ones."""
        if style is JSON:
            any_key = " | ".join(self._any_string())
            taken = [literal(text) for key in named for text in self._texts_of(key)]
        else:
            stop = re.escape(style.before_value.lstrip()[:1])
            end = "" if style.before_key.strip() else re.escape(style.end[0]) + "\"'"
            any_key = regex(rf"[^\s{stop}{end}][^\r\n{stop}]*")
            taken = [f"{literal(key)} /\\s*/" for key in named]
        return self._lark.terminal(f"({any_key}) & ~({' | '.join(taken)})" if taken else any_key)

    def _quoted_value(self, style: Members, schema: Any) -> str:
        """Matches what follows a key, in a style that has quotes."""
        return f"{self._lark.mark(style.before_value)} {self._value(schema)} {self._lark.mark(style.after_value)}"

    def _member_values(self, style: Members, schema: Any, after_value: str, after_bare_string: str) -> list[str]:
        """Returns the ways to go on after a key. Each ends with the name of one of the two rules that follow."""
        lark, after = self._lark, f"{self._lark.mark(style.after_value)} {after_value}"
        if style.quote:
            return [f"{self._quoted_value(style, schema)} {after_value}"]
        choices = self._choices(schema)
        strings = [choice for choice in choices if choice["type"] == "string"]
        ways, before_string = [], lark.mark(style.before("string").rstrip())
        if any_strings := [choice for choice in strings if "enum" not in choice]:
            if self._is_strict and all(choice.keys() & KEYWORDS["string"] for choice in any_strings):
                raise self._cannot_limit_strings(any_strings[0])
            ways.append(f"{before_string} {after_bare_string}")
        elif strings:
            words = [word for choice in strings for word in choice["enum"]]
            spellings = []
            if words_of(style.before_value) == words_of(style.before("string")):
                # A word such as "null<" would otherwise shut out the value that it starts like.
                others = [value for choice in choices for value in _listed_in(choice)]
                scalars = [value for value in others if kind_of(value) in ("number", "boolean", "null")]
                spellings = [text for value in scalars for text in self._texts_of(value)]
            ways.append(f"{before_string} {self._bare_words(style, words, spellings)} {after_value}")
        for kind in dict.fromkeys(kind_in(choice) for choice in choices if choice not in strings):
            is_read_as_string = any_strings and words_of(style.before(kind)) == words_of(style.before("string"))
            if not is_read_as_string:
                types = ["number", "integer"] if kind == "number" else [kind]
                value = self._value({"allOf": [schema], "type": types})
                ways.append(f"{lark.mark(style.before(kind))} {value} {after}")
        return ways

    def _bare_words(self, style: Members, words: list[str], spellings: list[str]) -> str:
        """Matches a string or another value's spelling, and what follows it, with no further white space."""
        before, after = style.padding
        ending, ways = pattern_of(style.after_value), []
        texts = [word.join(style.wrapper) for word in words]
        texts += [word for word in words if style.after_value not in word]
        for text in texts + spellings:
            if text[:1].strip():
                padding = self._lark.rule(literal(before), "")
                ways.append(f"{padding} {regex(f'{re.escape(text)}({re.escape(after)})?{ending}')}")
            else:  # Without all its padding, it would be taken for the padding of another.
                ways.append(regex(re.escape(before + text + after) + ending))
        return self._lark.rule(*ways)
