"""Images within the text of a message.

A message's content stays one text, which can be joined to another or moved. An image stands in it as an *image mark*,
one character that has the image's number. Only the chat template gets a list of parts. The marks are halves of
surrogate pairs, which no JSON body and no UTF-8 file can hold, so a user cannot write one.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_FIRST_MARK = 0xD800
_MARK = re.compile("([\ud800-\udbff])")
_TEXT = re.compile("[^\ud800-\udbff]+")


def image_mark(number: int) -> str:
    """Returns what stands for an image, of which there can be 1,024."""
    return chr(_FIRST_MARK + number)


def image_numbers(turns: Iterable[Mapping[str, Any]]) -> list[int]:
    """Returns the number of each image in a chat, in the order in which they come."""
    return [ord(mark) - _FIRST_MARK for turn in turns for mark in _MARK.findall(turn["content"] or "")]


def with_texts_changed(content: str, change: Callable[[str], str]) -> str:
    """Changes each stretch of text between the images."""
    return _TEXT.sub(lambda found: change(found[0]), content)


def with_images_replaced(content: str, text: str) -> str:
    return _MARK.sub(lambda _: text, content)


def as_parts(content: str) -> list[dict[str, str]]:
    """Returns content as the chat template of a model that reads images takes it."""
    pieces = list(filter(None, _MARK.split(content))) or [""]
    return [{"type": "image"} if _MARK.match(piece) else {"type": "text", "text": piece} for piece in pieces]
