"""The augmentation `crop`: pad with black, crop at random and mirror half of the images.

It is done for a whole batch at once, with the channels last, because that is how the bytes lie in
memory. On the CPU it is a noticeable part of a small model's step, and NumPy does it in half of
torch's time. Both ways give the same bytes.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ddlbench.workloads.copies import take

#: How many black pixels surround an image before it is cropped at random.
PADDING = 4
#: The number of places that a crop can have along each axis.
_OFFSETS = 2 * PADDING + 1


def crop_and_flip(images: Tensor, draws: np.ndarray) -> Tensor:
    top, left = (draws[:, :2] * _OFFSETS).astype(int).T
    is_mirrored = draws[:, 4] < 0.5
    return (with_numpy if images.is_cpu else with_torch)(images, top, left, is_mirrored)


def with_numpy(
    images: Tensor, top: np.ndarray, left: np.ndarray, is_mirrored: np.ndarray
) -> Tensor:
    pixels = images.numpy().transpose(0, 2, 3, 1)
    count, height, width, channels = pixels.shape
    padded = np.zeros((count, height + 2 * PADDING, width + 2 * PADDING, channels), pixels.dtype)
    padded[:, PADDING:-PADDING, PADDING:-PADDING] = pixels
    # This view holds every possible crop. Its axes are image, top, left, height, width, channel.
    windows = np.ndarray(
        shape=(count, _OFFSETS, _OFFSETS, height, width, channels),
        dtype=padded.dtype,
        buffer=padded,
        strides=(*padded.strides[:3], *padded.strides[1:]),
    )
    crops = windows[np.arange(count), top, left]
    crops[is_mirrored] = _mirrored(crops[is_mirrored])
    return torch.from_numpy(crops.transpose(0, 3, 1, 2))


def _mirrored(pixels: np.ndarray) -> np.ndarray:
    """torch reverses channels-last bytes with vector instructions, but only in long rows.

    So all pixels are reversed as one row, and then the images and their rows are put back in order.
    """
    one_row = pixels.reshape(1, 1, -1, pixels.shape[-1]).transpose(0, 3, 1, 2)
    reversed_row = torch.from_numpy(one_row).flip(3).numpy().transpose(0, 2, 3, 1)
    return reversed_row.reshape(pixels.shape)[::-1, ::-1]


def with_torch(
    images: Tensor, top: np.ndarray, left: np.ndarray, is_mirrored: np.ndarray
) -> Tensor:
    """No shape here depends on values that are on the device, so the host never waits for it."""
    count, _, height, width = images.shape
    image = np.arange(count)
    padded = pad(images.permute(0, 2, 3, 1), [0, 0, PADDING, PADDING, PADDING, PADDING])
    # This view holds every possible crop. Its axes are image, top, left, height, width, channel.
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    crops = take(windows, image, top, left)
    mirrored = crops.permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1)
    chosen = take(torch.cat([crops, mirrored]), np.where(is_mirrored, image + count, image))
    return chosen.permute(0, 3, 1, 2)
