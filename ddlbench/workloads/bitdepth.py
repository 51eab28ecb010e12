"""Bringing 16-bit pixels down to bytes.

A sensor of 10 or 12 bits saves its values in 16-bit files, whose high bytes are then almost black.
A whole dataset gets one scale, because an image's brightness may be what tells its class.
"""

from typing import NamedTuple

import numpy as np

VALUES = 2**16
_SENSOR_BITS = (8, 10, 12, 14, 16)
#: This share of the pixels may lie outside the scale, so that hot pixels do not decide it.
_OUTLIERS = 0.001
#: Pixels that would differ by fewer grey levels than this are measured from their own black level.
_FEWEST_LEVELS = 16


class Scale(NamedTuple):
    """The values from `black` to `black + 2**bits` become the 256 of a byte."""

    bits: int = 16
    black: int = 0

    def as_bytes(self, values: np.ndarray) -> np.ndarray:
        above_black = values.astype(np.int32) - self.black
        return (above_black >> (self.bits - 8)).clip(0, 255).astype(np.uint8)

    @property
    def note(self) -> str:
        white = self.black + 2**self.bits - 1
        return (
            f"in all of its 16-bit images, {self.black:,} is read as black and {white:,} as white"
        )


FULL_SCALE = Scale()


def histogram(values: np.ndarray) -> np.ndarray:
    return np.bincount(values.ravel(), minlength=VALUES)


def scale_of(counts: np.ndarray) -> Scale:
    """The least depth that holds the pixels of this histogram. Zeros say nothing about it."""
    running_total = np.cumsum(counts[1:])
    ends = np.array([_OUTLIERS, 1 - _OUTLIERS]) * running_total[-1]
    darkest, brightest = (1 + np.searchsorted(running_total, ends)).tolist()
    bits = _bits_for(brightest)
    # CT scans are often saved with 32,768 added, and thermal images in hundredths of a kelvin.
    if bits > 8 and 0 < brightest - darkest < _FEWEST_LEVELS * 2 ** (bits - 8):
        return Scale(_bits_for(brightest - darkest), black=darkest)
    return Scale(bits)


def _bits_for(value: int) -> int:
    return next(bits for bits in _SENSOR_BITS if value < 2**bits)
