"""Files of images give the pixels that Transformers reads from them, or an error before any is decoded."""

import struct
import zlib

import numpy as np
import pytest
from pictured import image_processor, picture
from pictured_chats import file_of, in_base64
from PIL import ExifTags, Image
from PIL import ImageFile as PillowFiles
from transformers.image_utils import load_image

from modeling_tidar.data.images import MAX_IMAGE_BYTES, ImageFile


def turned(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return file_of(picture(), format, exif=exif)


def with_alpha():
    image = picture()
    image.putalpha(picture().convert("L"))
    return image


FILES = {
    "a photo turned right": lambda: turned("JPEG", 6),
    "a mirrored photo": lambda: turned("JPEG", 5),
    "a turned PNG": lambda: turned("PNG", 8),
    "a turned WebP": lambda: turned("WEBP", 3),
    "a phone's photo with a second picture": lambda: file_of(
        picture(), "MPO", save_all=True, append_images=[picture()]
    ),
    "a progressive JPEG": lambda: file_of(picture(), "JPEG", progressive=True),
    "a CMYK JPEG": lambda: file_of(picture().convert("CMYK"), "JPEG"),
    "a grey JPEG": lambda: file_of(picture().convert("L"), "JPEG"),
    "alpha": lambda: file_of(with_alpha()),
    "grey with alpha": lambda: file_of(with_alpha().convert("LA")),
    "a palette": lambda: file_of(picture().convert("P")),
    "a palette with a clear colour": lambda: file_of(picture().quantize(4), transparency=0),
    "one bit": lambda: file_of(picture().convert("1")),
    "a WebP with alpha": lambda: file_of(with_alpha(), "WEBP"),
    "an animation": lambda: file_of(picture(), "GIF", save_all=True, append_images=[picture()]),
}


@pytest.mark.parametrize("name", FILES)
def test_the_pixels_are_those_that_transformers_reads(name, tmp_path):
    (path := tmp_path / "image").write_bytes(FILES[name]())
    processor = image_processor("idefics3")
    for file in (ImageFile.from_path(str(path)), ImageFile.from_base64(in_base64(path.read_bytes()), "it")):
        assert np.array_equal(file.decode(), load_image(str(path)))
        assert np.array_equal(processor([file.decode()])["pixel_values"], processor([str(path)])["pixel_values"])


def test_a_photo_stands_upright():
    file = ImageFile(turned("JPEG", 6), "it")
    assert (file.size, file.decode().size) == ((24, 16), (16, 24))


def test_greys_in_16_bits_are_scaled():
    greys = Image.fromarray(np.array([[0, 300, 32768, 65535]], np.uint16))
    assert np.array(ImageFile(file_of(greys), "it").decode())[0, :, 0].tolist() == [0, 1, 128, 255]


def test_base64_may_come_in_lines():
    text = in_base64(data := file_of())
    assert ImageFile.from_base64(f"{text[:76]}\r\n{text[76:]}\n", "it").digest() == ImageFile(data, "it").digest()
    with pytest.raises(ValueError, match="it is not in base64"):
        ImageFile.from_base64(text.replace("/", "_"), "it")


def claiming(width, height):
    """Returns a small PNG file whose header names this size."""
    data = file_of()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"", "is no PNG, JPEG, WebP or GIF"),
        (lambda: file_of(format="BMP"), "is no PNG"),
        (lambda: file_of(format="TIFF"), "is no PNG"),
        (lambda: file_of(format="EPS"), "is no PNG"),
        (lambda: b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is no PNG"),
        (lambda: file_of() + bytes(MAX_IMAGE_BYTES), "is over the limit of 33,554,432 bytes"),
        (lambda: claiming(10_000, 10_000), "has 10,000 by 10,000 pixels"),
        (lambda: claiming(60_000, 60_000), "has too many pixels"),
        (lambda: claiming(1_000_000, 1), "has 1,000,000 by 1 pixels"),
    ],
)
def test_what_is_past_a_limit_is_never_decoded(make, reason, monkeypatch):
    data = make()
    monkeypatch.setattr(PillowFiles.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(ValueError, match=f"^it {reason}"):
        ImageFile(data, "it")


def test_a_photo_of_64_megapixels_is_within_the_limits():
    assert ImageFile(claiming(9248, 6936), "it").size == (9248, 6936)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_named(format):
    with pytest.raises(ValueError, match=r"^it is damaged"):
        ImageFile(file_of(picture(64, 64), format)[:-500], "it").decode()
