"""A mark is a fixed text of a syntax, such as `<tool_call><function=`. Models vary the white space in it."""

import functools
import re
from collections.abc import Iterator

import regex

# In a mark, these stand for a tool's name, and for a call's id or number.
NAME, ID = "{name}", "{id}"
# These patterns are read by Python and by llguidance.
ANY_SPACE = r"[ \t\r\n]*"
ANY_ID = "[A-Za-z0-9_-]{1,64}"
_IN_A_NAME = "A-Za-z0-9_.:-"
_TAG = r"<[^\s<>{}]*>?|\[/?[A-Z_]+\]"
_WORD = re.compile(rf'\{{name\}}|\{{id\}}|{_TAG}|"\w+"|[\w.]+|\S')


def words_of(mark: str) -> list[str]:
    """Returns a mark's tags, names and signs."""
    return _WORD.findall(mark)


def starts_with_tag(mark: str) -> bool:
    return re.match(_TAG, mark.lstrip()) is not None


def spaced_words(mark: str) -> Iterator[tuple[str, str, bool]]:
    """Yields each word after the white space before it, and whether it would join the last word without that."""
    position = 0
    for word in _WORD.finditer(mark):
        space = mark[position : word.start()]
        ends_in_name = position == 0 or re.search(r"(\w|\{name\}|\{id\})$", mark[:position])
        starts_with_name = re.match(r"\w|\{name\}|\{id\}", word[0])
        yield space, word[0], bool(space and ends_in_name and starts_with_name)
        position = word.end()


def split_after(mark: str, count: int) -> tuple[str, str]:
    """Cuts a mark after its first `count` words."""
    end = [0, *(word.end() for word in _WORD.finditer(mark))][count]
    return mark[:end], mark[end:]


def count_shared(first: list[str], second: list[str]) -> int:
    """Returns how many words two lists start with alike."""
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def starts_with(mark: str, start: str) -> bool:
    return words_of(mark)[: len(words_of(start))] == words_of(start)


def ends_with(mark: str, end: str) -> bool:
    return words_of(mark)[::-1][: len(words_of(end))] == words_of(end)[::-1]


def without_start(mark: str, start: str) -> str:
    """Like `str.removeprefix`, whatever the white space."""
    return split_after(mark, len(words_of(start)))[1] if starts_with(mark, start) else mark


def without_end(mark: str, end: str) -> str:
    """Like `str.removesuffix`, whatever the white space."""
    return split_after(mark, len(words_of(mark)) - len(words_of(end)))[0] if ends_with(mark, end) else mark


def pattern_of(mark: str) -> str:
    """Returns a regex for a mark, from its first word to its last. The group "name" has the tool's name."""
    pattern = ""
    for _, word, needs_space in spaced_words(mark):
        if pattern:
            pattern += r"[ \t\r\n]+" if needs_space else ANY_SPACE
        pattern += {NAME: f"(?P<name>[{_IN_A_NAME}]+)", ID: ANY_ID}.get(word) or re.escape(word)
    if mark.rstrip().endswith(NAME):  # Only what follows tells that the name is whole.
        pattern += f"(?=[^{_IN_A_NAME}])"
    return pattern


@functools.cache
def compiled(pattern: str) -> regex.Pattern[str]:
    """Returns a regex that can tell an unfinished match. The cache is shared, so give it nothing from a request."""
    return regex.compile(pattern, regex.DOTALL)
