"""How a model writes an answer, as data. The grammar, the parser and the writing of past calls all follow from it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .marks import ANY_SPACE, ID, NAME, pattern_of, words_of
from .schemas import kind_of

# Strings between these are escaped as in JSON or Python. Any other quote is a tag, and escapes nothing.
ESCAPING_QUOTES = ('"', "'")


@dataclass(frozen=True)
class Members:
    """How an object's members are written. Each is `before_key KEY before_value VALUE after_value`.

    Attributes:
        separator: What stands between two members.
        end: What follows the last.
        before_kind: Takes the place of `before_value` for a kind of value, where a syntax names the kind.
        quote: What surrounds a string. Without one, a string is bare: it runs until `after_value`.
        wrapper: What may surround a bare string, such as XML's CDATA.
        literals: How false, true and null are spelled.
    """

    before_key: str = ""
    before_value: str = ": "
    after_value: str = ""
    separator: str = ", "
    end: str = "}"
    before_kind: Mapping[str, str] = field(default_factory=dict)
    quote: str = '"'
    wrapper: tuple[str, str] = ("", "")
    literals: tuple[str, str, str] = ("false", "true", "null")

    def before(self, kind: str) -> str:
        return self.before_kind.get(kind, self.before_value)

    @property
    def quote_tag(self) -> str:
        """The quote if it is a tag. Then nested values use it too, and their keys have no quotes."""
        return "" if self.quote in ESCAPING_QUOTES else self.quote

    @property
    def nested(self) -> "Members":
        """How an object within a value is written, after its `{`."""
        if self.quote_tag:
            return Members(before_value=":", separator=",", quote=self.quote, literals=self.literals)
        return JSON

    @property
    def string_ends(self) -> tuple[str, str]:
        """Regexes for the end of a bare string with another member after it, and with none.

        `after_value` alone is not enough, since a string may well hold it.
        """
        after = pattern_of(self.after_value) + ANY_SPACE
        return after + pattern_of(self.separator + self.before_key), after + pattern_of(self.end)

    @property
    def padding(self) -> tuple[str, str]:
        """The white space at the two sides of a bare string that is no part of it."""
        before, after = self.before("string"), self.after_value
        return before[len(before.rstrip()) :], after.removesuffix(after.lstrip())

    def write(self, members: Mapping[str, Any]) -> str:
        written = [
            self.before_key + key + self.before(kind_of(value)) + self._write_value(value) + self.after_value
            for key, value in members.items()
        ]
        return self.separator.join(written) + self.end

    def _write_value(self, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return self.literals[2 if value is None else value]
        if isinstance(value, str) and not self.quote:
            return value.join(self.wrapper) if re.search("[<&\n]", value) else value
        if self.quote_tag and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote_tag and isinstance(value, list):
            return "[" + ",".join(map(self._write_value, value)) + "]"
        if self.quote_tag and isinstance(value, dict):
            return "{" + self.nested.write(value)
        return json.dumps(value, ensure_ascii=False)


JSON = Members()


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening NAME head ARGUMENTS joint NAME head ARGUMENTS ... closing`.

    Each of those marks may have several spellings, of which the first is the usual one.

    Attributes:
        joints: Empty if an answer ends with its first call.
        arguments: `JSON` stands for a JSON object, with its braces.
        only_at_start: The openings that count only where no content has come before, being like plain text.
    """

    openings: tuple[str, ...]
    heads: tuple[str, ...]
    closings: tuple[str, ...]
    joints: tuple[str, ...] = ()
    arguments: Members = JSON
    only_at_start: tuple[str, ...] = ()

    @property
    def are_separate(self) -> bool:
        """Whether each call has its own opening and closing, so that text may stand between two."""
        return bool(self.joints) and words_of(self.joints[0]) == words_of(self.closings[0] + self.openings[0])

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Returns calls as the model would have written them. Each function has a name and its arguments."""
        text = ""
        for index, function in enumerate(functions):
            joint = self.joints[0] if self.joints else f"{self.closings[0]}\n{self.openings[0]}"
            start = (joint if index else self.openings[0]) + NAME + self.heads[0]
            text += start.replace(ID, str(index)).replace(NAME, function["name"])
            text += self._write_arguments(function["arguments"])
        return text + self.closings[0].replace(ID, str(len(functions)))

    def _write_arguments(self, arguments: Any) -> str:
        if self.arguments is not JSON and isinstance(arguments, dict):
            return self.arguments.write(arguments)
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return text if self.arguments is JSON else text + self.arguments.end


@dataclass(frozen=True)
class Syntax:
    """An answer is reasoning, content and calls, each of which it may lack.

    Attributes:
        reasoning: What opens it and what closes it.
        content_openings: What a model with channels writes before its content. The first is the usual one.
        content_closings: What it writes after that.
    """

    reasoning: tuple[str, str] | None = None
    content_openings: tuple[str, ...] = ()
    content_closings: tuple[str, ...] = ()
    calls: CallSyntax | None = None
