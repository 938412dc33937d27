"""The content of a message in OpenAI's dialect: a text, or a list of texts and images."""

import re
from dataclasses import dataclass, field
from typing import Any

# The media type is not read, since clients get it wrong. An image's own bytes tell its format.
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass
class InlineImage:
    """An image as it came in a request, not yet looked at."""

    base64: str = field(repr=False)

    def take(self) -> str:
        """Returns its text and lets go of it, since a request's body lives until the response has ended."""
        text = self.base64
        self.base64 = ""
        return text


def _image(given: Any) -> InlineImage:
    url = given.get("url") if isinstance(given, dict) else given
    if not (isinstance(url, str) and (start := _DATA_URL.match(url))):
        raise ValueError(
            "this server opens no address, path or file id. Send the image itself in base64, as in the URL "
            "data:image/png;base64,iVBOR or, on /v1/messages, in a source of the type 'base64'"
        )
    return InlineImage(url[start.end() :])


def _part(part: Any) -> str | InlineImage:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "image_url":
        return _image(part.get("image_url"))
    if kind not in ("text", "refusal"):
        raise ValueError(
            f"this server cannot honour a part of the type {kind!r:.80}. It reads text and images, and no audio, "
            "video or files"
        )
    if not isinstance(part.get(kind), str):
        raise ValueError(f"a part of the type {kind!r} needs a text as its field {kind!r}")
    return part[kind]


def parts_of(content: Any) -> list[str | InlineImage]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise ValueError("must be a text or a list of parts")
    return list(map(_part, content))


def text_of(content: Any) -> str:
    """Takes content that can hold no image."""
    parts = parts_of(content)
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        raise ValueError("can hold only text")
    return "".join(texts)
