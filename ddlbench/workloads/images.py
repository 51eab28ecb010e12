"""Decoding an image file to bytes of a given shape, whatever its format, mode and size."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from ddlbench.core.errors import InputError
from ddlbench.workloads import bitdepth

#: Pillow tells these apart by their content. Formats that it hands to another program are left out.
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
#: Pillow's names for the layouts of 16-bit pixels that it cuts down to their high bytes.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@contextmanager
def opened(content: bytes, name: str) -> Iterator[ImageFile.ImageFile]:
    """An error while the image is open becomes an InputError that names the file."""
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a readable image; replace or remove it") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be decoded ({error}); replace or remove it") from None


def is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        # A palette may hold only greys, in which red equals green and green equals blue.
        colours = np.asarray(image.convert("RGBA"))
        return bool((colours[..., :2] == colours[..., 1:3]).all())
    return Image.getmodebase(image.mode) == "L"


def pixels(
    content: bytes,
    name: str,
    shape: list[int],
    augment: str,
    draws: np.ndarray | None = None,
    scale: bitdepth.Scale = bitdepth.FULL_SCALE,
) -> np.ndarray:
    """The image as bytes of this shape, with its channels first.

    Only the augmentation `resized_crop` happens here, as it needs the image at its original size.
    `draws` are a training sample's five random numbers. Without them, the crop is the central one.
    """
    channels, height, width = shape
    image = _decode(content, name, mode="L" if channels == 1 else "RGB", scale=scale)
    if augment != "resized_crop":
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
    if draws is None:
        return _resized_crop(image, _centre_box(*image.size), height, width, flip=False)
    return _resized_crop(image, _random_box(*image.size, draws), height, width, flip=draws[4] < 0.5)


def has_sixteen_bits(image: ImageFile.ImageFile) -> bool:
    """This has to be asked before the image is loaded."""
    return image.mode.startswith("I") or bool(_DEEP_COLOUR.fullmatch(_raw_mode(image)))


def sixteen_bit_values(content: bytes, name: str) -> np.ndarray:
    """The values of a 16-bit image, without its alpha channel."""
    with opened(content, name) as image:
        if image.mode.startswith("I"):
            return np.asarray(image).astype(np.int32).clip(0, bitdepth.VALUES - 1)
        layout = _raw_mode(image)
        high = np.asarray(image)[..., :3]
    # Pillow keeps only the high byte of a colour. Told the other byte order, it keeps the low one.
    # It knows only one order for grey with alpha, whose four bytes are therefore read as RGBA.
    is_grey_with_alpha = layout.startswith("LA")
    other_order = layout[:-1] + ("L" if layout.endswith("B") else "B")
    with opened(content, name) as image:
        raw_mode = "RGBA" if is_grey_with_alpha else other_order
        image.tile = [_with_raw_mode(tile, raw_mode) for tile in image.tile]
        low = np.asarray(image)[..., 1:2] if is_grey_with_alpha else np.asarray(image)[..., :3]
    return high.astype(np.uint16) << 8 | low


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Pillow's name for the layout of the pixels in the file."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)


def _decode(content: bytes, name: str, mode: str, scale: bitdepth.Scale) -> Image.Image:
    with opened(content, name) as image:
        if scale != bitdepth.FULL_SCALE and has_sixteen_bits(image):
            values = sixteen_bit_values(content, name)
            return Image.fromarray(scale.as_bytes(values)).convert(mode)
        image.load()
        return image if image.mode == mode else _eight_bit(image).convert(mode)


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range")
    if image.mode.startswith("I"):
        # This is 16-bit grey, which `convert` would clip to white.
        return Image.fromarray(bitdepth.FULL_SCALE.as_bytes(np.asarray(image)))
    return image.convert("RGBA") if image.mode == "P" else image


def _resized_crop(image: Image.Image, box: _Box, height: int, width: int, flip: bool) -> np.ndarray:
    # torch resizes channels-last bytes four times as fast as Pillow. It is imported only here,
    # because preparing a dataset needs the rest of this module, and the import takes seconds.
    import torch

    whole_pixels = (int(box.left), int(box.top), math.ceil(box.right), math.ceil(box.bottom))
    crop = np.atleast_3d(np.array(image.crop(whole_pixels)))
    batch = torch.from_numpy(crop).unsqueeze(0).permute(0, 3, 1, 2)
    batch = torch.nn.functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)
    if flip:
        batch = batch.flip(3)
    return batch[0].numpy()


def _centre_box(width: int, height: int) -> _Box:
    """The part that is left by resizing the short side to 256 and cropping the central 224."""
    side = min(width, height) * 224 / 256
    return _Box(
        left=(width - side) / 2,
        top=(height - side) / 2,
        right=(width + side) / 2,
        bottom=(height + side) / 2,
    )


def _random_box(width: int, height: int, draws: np.ndarray) -> _Box:
    # Finding a size that fits can take many random numbers, so the first draw seeds a generator.
    generator = np.random.default_rng(int(draws[0] * 2**53))
    box_width, box_height = _random_size(width, height, generator)
    left = draws[1] * (width - box_width)
    top = draws[2] * (height - box_height)
    return _Box(left, top, right=min(left + box_width, width), bottom=min(top + box_height, height))


def _random_size(width: int, height: int, generator: np.random.Generator) -> tuple[float, float]:
    """From 8% to 100% of the area, with an aspect ratio from 3:4 to 4:3, as in torchvision."""
    for _ in range(10):
        area = width * height * generator.uniform(0.08, 1)
        aspect = (4 / 3) ** generator.uniform(-1, 1)
        box_width = math.sqrt(area * aspect)
        box_height = math.sqrt(area / aspect)
        if box_width <= width and box_height <= height:
            return box_width, box_height
    # None of those fitted, so take the largest box that has an allowed aspect ratio.
    return min(width, height * 4 / 3), min(height, width * 4 / 3)
