"""Collects the rules of a grammar for llguidance, and writes those for marks and for JSON schemas.

llguidance's lexer takes the longest word that it can, and never goes back. So a mark is matched word by word: a longer
piece could start like two marks, and then shut out the shorter.
"""

import itertools
import json
import re
from collections.abc import Hashable, Iterable

from .marks import ANY_ID, ID, NAME, spaced_words
from .schemas import Schema

# With white space unbounded, a small model may write nothing else. This is enough to indent JSON.
_SPACE = r"/[ \t]{1,2}|[ \t]?(\r?\n){1,3}[ \t]{0,40}/"
_MAX_RULES = 100_000


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """Returns one of Python's regexes as a grammar has it, with its slashes and control characters escaped."""

    def spelled(found: re.Match[str]) -> str:
        character = found[0][-1]
        return rf"\x{ord(character):02x}" if character < " " or character in "/\x7f" else found[0]

    return "/" + re.sub(r"(?s)\\?.", spelled, pattern) + "/"


class Lark:
    """The rules of one grammar. If it `is_exact`, white space must be just as the chat template writes it.

    Attributes:
        named: Rules that were given a name before their body, by whatever tells them apart.
    """

    def __init__(self, is_exact: bool = False) -> None:
        self.is_exact = is_exact
        self.named: dict[Hashable, str] = {}
        self._lines = [f"SPACE: {_SPACE}", 'gap: SPACE | ""']
        self._numbers = itertools.count()

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, stem: str = "r") -> str:
        if (number := next(self._numbers)) > _MAX_RULES:
            raise ValueError("the schema is too complex.")
        return f"{stem}{number}"

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{name}: " + "\n | ".join(one.strip() or '""' for one in dict.fromkeys(alternatives)))

    def rule(self, *alternatives: str, options: str = "", stem: str = "r") -> str:
        """Returns the name of a rule. Equal rules share one."""
        key = alternatives, options, stem
        if key not in self.named:
            self.named[key] = self.new_name(stem)
            self.define(self.named[key] + options, alternatives)
        return self.named[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, stem="T")

    def shortest(self, pattern: str) -> str:
        """Matches a regex up to the first place where it can end."""
        return self.rule(regex(pattern), options="[lazy]")

    @property
    def gap(self) -> str:
        """Matches the white space that a model may add."""
        return "" if self.is_exact else "gap"

    def mark(self, *spellings: str, name: str = "") -> str:
        """Matches any spelling of a mark, with white space before it. `name` is the tool's."""
        return self.rule(*(self._spelled(mark, name) for mark in spellings))

    def _spelled(self, mark: str, name: str) -> str:
        parts = []
        for space, word, needs_space in spaced_words(mark):
            if self.is_exact:
                parts += [literal(space)] if space else []
            else:
                parts.append("SPACE" if needs_space else "gap")
            parts.append(regex(ANY_ID) if word == ID else literal(name if word == NAME else word))
        if self.is_exact and mark != mark.rstrip():
            parts.append(literal(mark[len(mark.rstrip()) :]))
        return " ".join(parts)

    def json(self, schema: Schema, is_strict: bool = True, is_spaced_freely: bool = False) -> str:
        """Matches JSON with its members in the schema's order.

        Unless it `is_strict`, a keyword that llguidance cannot honour is passed over.
        """
        space = " ?" if is_spaced_freely and not self.is_exact else " "
        guidance = {
            "whitespace_flexible": False,
            "item_separator": "," + space,
            "key_separator": ":" + space,
            "json_allow_general_unicode_escapes": is_spaced_freely,
            "lenient": not is_strict,
        }
        return self.rule("%json " + json.dumps(schema | {"x-guidance": guidance}))
