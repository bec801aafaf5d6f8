"""Moves pixels between Pillow and NumPy with one copy, in the layout that Pillow keeps them in."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

PIXEL_BYTES = {"L": 1, "RGB": 4, "RGBA": 4, "CMYK": 4}


def _mapped(array: np.ndarray, mode: str) -> Any:
    size = array.shape[1], array.shape[0]
    return sys.modules["PIL.Image"].core.map_buffer(array, size, "raw", 0, (mode, 0, 1))


def array_of(image: Any) -> np.ndarray:
    """A copy, by row, column and byte. The image must be loaded."""
    width, height = image.size
    array = np.empty((height, width, PIXEL_BYTES[image.mode]), np.uint8)
    _mapped(array, image.mode).paste(image.im, (0, 0, width, height))
    return array


def core_of(array: np.ndarray, mode: str) -> Any:
    """What an image holds as `im`. It takes the array over, and may write to it."""
    return _mapped(np.ascontiguousarray(array), mode)


def image_like(source: Any, array: np.ndarray) -> Any:
    """As an operation of Pillow's on `source` would return it."""
    return source._new(core_of(array, source.mode))


@functools.cache
def work_here() -> bool:
    """With the Pillow that is imported. These ways in and out are not among its public ones."""
    try:
        image = sys.modules["PIL.Image"].frombytes("RGB", (3, 2), bytes(range(18)))
        twin = image_like(image, array := array_of(image))
        twin.putpixel((0, 0), (7, 7, 7))
        return array[1, 2, 2] == 17 and twin.tobytes() == bytes([7, 7, 7, *range(3, 18)])
    except Exception:
        return False
