"""Receives the bodies of requests, within limits on their size, their time and the memory that they take together."""

import asyncio
import contextlib
import itertools
import string
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.requests import ClientDisconnect, Request

from ..chat.schemas import containers
from .apis.content import InlineImage
from .errors import ApiError

MAX_BODY_BYTES = 2 * 1024**2
MAX_BODY_BYTES_WITH_IMAGES = 64 * 1024**2
# For all bodies that are being received or prepared, of which only the bytes past `MAX_BODY_BYTES` count.
MAX_HELD_BYTES = 512 * 1024**2
MAX_UPLOAD_SECONDS = 30
# What base64 is spelled with in JSON. None of it can start another value, so it takes no more memory once parsed.
_OF_IMAGES = (string.ascii_letters + string.digits + "+/\\").encode()


def _too_much_text() -> ApiError:
    return ApiError(f"Apart from its images, the body is over the limit of {MAX_BODY_BYTES:,} bytes.", status=413)


def check_text_beside(images: Sequence[InlineImage], given: dict[str, Any]) -> None:
    """Refuses a parsed body whose other strings take the room that only its `images` have."""
    count = -sum(len(image.base64) for image in images)
    for _, container in containers(given):
        items = itertools.chain(container, container.values()) if isinstance(container, dict) else container
        count += sum(len(item) for item in items if isinstance(item, str))
    if count > MAX_BODY_BYTES:
        raise _too_much_text()


class Uploads:
    """All of it runs in the event loop."""

    def __init__(self) -> None:
        self._held: dict[object, int] = {}

    @contextlib.asynccontextmanager
    async def received(self, request: Request, no_images: str | None) -> AsyncIterator[bytearray]:
        """Gives a request's body, which counts as held until the block ends. Raises `ApiError`.

        `no_images` is a sentence on why it gets no room for images, or None if it gets that.
        """
        holder = object()
        try:
            yield await self._receive(request, no_images, holder)
        finally:
            self._held.pop(holder, None)

    async def _receive(self, request: Request, no_images: str | None, holder: object) -> bytearray:
        _check_size(int(request.headers.get("content-length", 0)), no_images)
        body = bytearray()
        surely_text = 0
        try:
            async with asyncio.timeout(MAX_UPLOAD_SECONDS):  # A stalled client would otherwise hold up a shutdown.
                async for part in request.stream():
                    body += part
                    _check_size(len(body), no_images)
                    surely_text += len(part.translate(None, _OF_IMAGES))
                    if surely_text > MAX_BODY_BYTES:
                        raise _too_much_text()
                    self._hold(holder, len(body) - MAX_BODY_BYTES)
        except (TimeoutError, ClientDisconnect):
            raise ApiError(f"The body has not come within {MAX_UPLOAD_SECONDS} seconds.", status=408) from None
        return body

    def _hold(self, holder: object, size: int) -> None:
        if size <= 0:
            return
        self._held[holder] = size
        if sum(self._held.values()) > MAX_HELD_BYTES:
            raise ApiError("Too many images are waiting. Try again soon.", status=429, code="rate_limit_exceeded")


def _check_size(size: int, no_images: str | None) -> None:
    limit = MAX_BODY_BYTES if no_images else MAX_BODY_BYTES_WITH_IMAGES
    if size > limit:
        note = f" {no_images}" if no_images else ""
        raise ApiError(f"The body is over the limit of {limit:,} bytes.{note}", status=413)
