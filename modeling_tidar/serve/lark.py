"""Writes llguidance's grammars: for a model's tool calls, and for an answer that must fit a schema."""

import json
import re
from collections.abc import Mapping

from .dialects import Arguments, Calls, Dialect
from .schemas import ANNOTATIONS, Schema, choices_in

# With free white space, a small model may write nothing else.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = r"/(?s:.*)/"
_IN_SINGLE_QUOTES = r"/'([^'\\\n]|\\['\\nt])*'/"
# What a string's schema may hold, if the string is written without JSON's escapes.
_OF_RAW_STRINGS = {"type", "enum", "const", *ANNOTATIONS}


def _is_any_string(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys() <= {"type", *ANNOTATIONS}


class Lark:
    """The rules of one grammar. `special` has the id of each token that llguidance does not take for its text."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special, self._rules = special, list[str]()

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"r{len(self._rules)}{options}: {body}")
        return f"r{len(self._rules) - 1}"

    def _pieces(self, text: str) -> list[str]:
        names = sorted((name for name in self._special if name in text), key=len, reverse=True)
        return list(filter(None, re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]))

    def text(self, text: str, **values: str) -> str:
        """Matches a dialect's text. `values` take the place of `NAME` and `KEY`, and stay text whatever they spell."""

        def filled(piece: str) -> str:
            return re.sub(r"\{(name|key)\}", lambda found: values.get(found[1], found[0]), piece)

        pieces = self._pieces(text)
        return " ".join(
            f"<[{self._special[own]}]>" if own in self._special else json.dumps(filled(own)) for own in pieces
        )

    def json(self, schema: Schema, is_strict: bool = True) -> str:
        """Unless it `is_strict`, a keyword that llguidance cannot honour is passed over."""
        guidance = _STYLE | {"lenient": not is_strict}
        return self._rule("%json " + json.dumps(schema | {"x-guidance": guidance}))

    def after_opening(self, calls: Calls, tools: Mapping[str, tuple[Schema, bool]], is_parallel: bool) -> str:
        """Matches what follows an opening. `tools` has each one's parameters, and whether it is strict, by its name."""
        choices = [
            f"{self.text(calls.head, name=name)} {self._arguments(calls.arguments, *tool)} {self.text(calls.tail)}"
            for name, tool in tools.items()
        ]
        call = self._rule("\n | ".join(choices))
        more = f"({self.text(calls.between)} {call})*" if calls.between is not None and is_parallel else ""
        return self._rule(f"{self.text(calls.start)} {call} {more} {self.text(calls.closing)}")

    def answer(self, dialect: Dialect, schema: Schema | None, after_opening: str | None, is_parallel: bool) -> str:
        """Matches a whole answer, apart from its reasoning: JSON that fits `schema`, or calls."""
        choices = [] if schema is None else [f"{self.text(dialect.before_content)} {self.json(schema)}"]
        if after_opening and (calls := dialect.calls):
            run = f"{self.text(calls.opening)} {after_opening}"
            repeats = is_parallel and calls.joint is not None and calls.between is None
            choices.append(f"{run} ({self.text(calls.joint or '')} {run})*" if repeats else run)
        return self._rule("\n | ".join(choices))

    def _arguments(self, style: Arguments | None, schema: Schema, is_strict: bool) -> str:
        if style is None:
            return self.json(schema, is_strict)
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        shared: Schema = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
        # Going backwards: what may follow an argument, and what may stand first, where none came before.
        later = first = ""
        for key in reversed(sorted(properties) if style.is_sorted else list(properties)):
            choices = choices_in(properties[key], shared)
            if style.quote == "":  # A string without quotes may spell any other value.
                choices = [own for own in choices if _is_any_string(own)][:1] or choices
            values = " | ".join(self._value(style, own, shared, is_strict) for own in choices)
            argument = self._rule(f"{self.text(style.before, key=key)} ({values})")
            skipped = "" if key in required else " | " + (first or '""')
            first = self._rule(f"{argument} {later}{skipped}")
            later = self._rule(f"({self.text(style.between)} {argument}){'' if key in required else '?'} {later}")
        return first

    def _value(self, style: Arguments, schema: Schema, shared: Schema, is_strict: bool) -> str:
        """Matches one argument's value, and what follows it."""
        if schema.get("type") == "boolean" and not schema.keys() & {"enum", "const"}:
            return f"({' | '.join(map(json.dumps, style.booleans))}) {self.text(style.after)}"
        is_string = schema.get("type") == "string"
        words = [word for word in schema.get("enum", [schema.get("const")]) if isinstance(word, str)]
        if style.quote is None or not is_string:
            choices = [self.json(schema | shared, is_strict)]
            if is_string and schema.keys() <= _OF_RAW_STRINGS:
                choices += [json.dumps(repr(word)) for word in words] or [_IN_SINGLE_QUOTES]
            return f"({' | '.join(choices)}) {self.text(style.after)}"
        for keyword in sorted(schema.keys() - _OF_RAW_STRINGS) if is_strict else ():
            raise ValueError(f"this model writes strings as they are, so {keyword!r} cannot be honoured.")
        quote, (end, *rest) = self.text(style.quote), self._pieces(style.quote + style.after)
        if words:
            return f"{quote} ({' | '.join(map(json.dumps, words))}) {self.text(style.quote + style.after)}"
        text = f"{_ANY_TEXT} {self.text(end)}"
        return f"{quote} {text if end in self._special else self._rule(text, '[lazy]')} {self.text(''.join(rest))}"
