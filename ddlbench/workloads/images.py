"""One image file to bytes of a given shape, whatever its format, mode and size."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch.nn.functional import interpolate

from ddlbench.core.errors import InputError

# Told apart by content, not by name. Formats that PIL hands to another program are left out.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
)


@contextmanager
def opened(content: bytes, name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a readable image; replace or remove it") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be decoded ({error}); replace or remove it") from None


def is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        colours = np.asarray(image.convert("RGBA"))
        return bool((colours[..., :2] == colours[..., 1:3]).all())
    return Image.getmodebase(image.mode) == "L"


def pixels(
    content: bytes, name: str, shape: list[int], augment: str, dice: np.ndarray | None = None
) -> np.ndarray:
    """Channels first. With `resized_crop`, no dice means the evaluation's centre crop."""
    channels, height, width = shape
    mode = "L" if channels == 1 else "RGB"
    with opened(content, name) as image:
        image.load()
        image = image if image.mode == mode else _eight_bit(image).convert(mode)
    if augment != "resized_crop":
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
    left, top, right, bottom = (
        _centre_box(*image.size) if dice is None else _random_box(*image.size, dice)
    )
    crop = np.array(image.crop((int(left), int(top), math.ceil(right), math.ceil(bottom))))
    # torch resizes bytes with their channels last four times as fast as PIL.
    planes = torch.from_numpy(np.atleast_3d(crop))[None].permute(0, 3, 1, 2)
    resized = interpolate(planes, (height, width), mode="bilinear", antialias=True)
    return (resized.flip(3) if dice is not None and dice[4] < 0.5 else resized)[0].numpy()


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image


def _centre_box(width: int, height: int) -> tuple[float, float, float, float]:
    """What resizing the short side to 256 and keeping the central 224 keeps."""
    side = min(width, height) * 224 / 256
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _random_box(width: int, height: int, dice: np.ndarray) -> tuple[float, float, float, float]:
    """8% to 100% of the area, with an aspect from 3:4 to 4:3, drawn again while it does not fit."""
    generator = np.random.default_rng(int(dice[0] * 2**53))
    for _ in range(10):
        area = width * height * generator.uniform(0.08, 1)
        aspect = (4 / 3) ** generator.uniform(-1, 1)
        w, h = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if w <= width and h <= height:
            break
    else:
        w, h = min(width, height * 4 / 3), min(height, width * 4 / 3)
    left, top = dice[1] * (width - w), dice[2] * (height - h)
    return left, top, min(left + w, width), min(top + h, height)
