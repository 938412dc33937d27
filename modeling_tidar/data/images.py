"""Reads images from the bytes of their files, within limits that are checked before any pixel is decoded."""

import base64
import contextlib
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from PIL import Image, UnidentifiedImageError
from transformers.image_utils import load_image

MAX_IMAGES = 100
MAX_IMAGE_BYTES = 32 * 1024**2
# A phone's photo of 64 megapixels is within this. Decoded, it takes 4 bytes for each pixel, in several copies.
MAX_PIXELS = 70_000_000
# Resizing takes memory for each pixel of a side, however short the other side is. No JPEG or GIF is longer.
MAX_SIDE = 65_535
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise ValueError(f"There are {count:,} images, over the limit of {MAX_IMAGES}.")


class ImageFile:
    """The bytes of a PNG, JPEG, WebP or GIF file. Making one reads its header, and raises `ValueError` past a limit.

    Attributes:
        name: What errors call it.
        size: Its width and height as they are stored, before any turn by its EXIF.
    """

    def __init__(self, data: bytes, name: str) -> None:
        self._data = data
        self.name = name
        if len(data) > MAX_IMAGE_BYTES:
            raise ValueError(f"{name} is over the limit of {MAX_IMAGE_BYTES:,} bytes for an image.")
        with self._opened() as image:
            self.size: tuple[int, int] = image.size
        width, height = self.size
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise self._too_large(f"{width:,} by {height:,}")

    @classmethod
    def from_path(cls, path: str) -> Self:
        with Path(path).open("rb") as file:
            return cls(file.read(MAX_IMAGE_BYTES + 1), path)

    @classmethod
    def from_base64(cls, text: str, name: str) -> Self:
        """The text may be broken into lines."""
        try:
            data = base64.b64decode(text.encode().translate(None, b" \t\r\n"), validate=True)
        except ValueError as error:
            raise ValueError(f"{name} is not in base64: {error}.") from None
        return cls(data, name)

    def digest(self) -> bytes:
        return hashlib.sha256(self._data).digest()

    def decode(self) -> Image.Image:
        """Returns the RGB pixels that Transformers reads from the file. Of an animation that is the first frame."""
        with self._opened() as image:
            if image.mode == "I;16":  # Converting would clip its greys at 255, and leave it white.
                return load_image(image.point(lambda value: value / 256))
            return load_image(image)

    def _too_large(self, pixels: str) -> ValueError:
        return ValueError(
            f"{self.name} has {pixels} pixels. The limit is {MAX_PIXELS:,} in all, and {MAX_SIDE:,} on a side."
        )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data), formats=_FORMATS) as image:
                yield image
        except UnidentifiedImageError:
            raise ValueError(f"{self.name} is no PNG, JPEG, WebP or GIF image. Convert it to one of these.") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self._too_large("too many") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's readers raise errors of many kinds.
            raise ValueError(f"{self.name} is damaged: {str(error).rstrip('.')}.") from None
