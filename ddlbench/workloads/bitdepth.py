"""Bringing 16-bit pixels down to bytes.

A sensor of 10 or 12 bits saves its values in 16-bit files, whose high bytes are then almost black.
A whole dataset gets one scale, because an image's brightness may be what tells its class.
"""

import numpy as np

VALUES = 2**16
_SENSOR_BITS = (8, 10, 12, 14, 16)
#: This share of the pixels may be brighter than the scale, so that hot pixels do not decide it.
_OUTLIERS = 0.001


def histogram(values: np.ndarray) -> np.ndarray:
    return np.bincount(values.ravel(), minlength=VALUES)


def bits_in_use(counts: np.ndarray) -> int:
    """The least depth that holds the pixels of this histogram. Black ones say nothing about it."""
    allowed = _OUTLIERS * counts[1:].sum()
    return next(bits for bits in _SENSOR_BITS if counts[2**bits :].sum() <= allowed)


def as_bytes(values: np.ndarray, bits: int) -> np.ndarray:
    return (values >> (bits - 8)).clip(0, 255).astype(np.uint8)


def note(bits: int) -> str:
    return f"its 16-bit images use {bits} bits, so in all of them {2**bits - 1:,} is read as white"
