"""The resize kernel, once it is proven against the Pillow that is installed."""

from __future__ import annotations

import functools
import sys

import numpy as np

from autotune.fast import pixels
from autotune.fast.kernels.build import kernels
from autotune.loaders.patches import original_of

FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}  # with Pillow's numbers
NAMES = {number: name for name, number in FILTERS.items()}
NARROW = 50  # times as high as wide: some releases of Pillow treat such an image in their own way
# From and to, each as width and height. They lie on both sides of each border of `_is_down_first`.
_PROOFS = (
    *((61, 47, 24, 24), (24, 19, 57, 40), (40, 33, 40, 9), (33, 40, 70, 40), (3, 2, 9, 7)),
    *((30, 44, 20, 24), (30, 45, 20, 24), (20, 30, 41, 29), (20, 29, 41, 30), (150, 90, 13, 5)),
)


def _is_down_first(width: int, height: int, new_width: int, new_height: int) -> bool:
    """Pillow's choice, from release 13 on."""
    return height > new_height and height - new_height > 2 * (width - new_width)


def _resized(array: np.ndarray, width: int, height: int, name: str, chooses: bool) -> np.ndarray:
    rows, columns, pixel = array.shape
    result, library = np.empty((height, width, pixel), np.uint8), kernels()
    source = array.ctypes.data, array.strides[0], columns, rows, pixel
    order = chooses and _is_down_first(columns, rows, width, height)
    assert library
    if not library.resize(*source, result.ctypes.data, width, height, FILTERS[name], order):
        raise MemoryError
    return result


@functools.cache
def _chooses_the_order(name: str) -> bool | None:
    """None if neither way gives Pillow's bits."""
    noise, ways = np.random.default_rng(0).bytes(2**16), {False, True}
    for mode in ("RGB", "L"):
        for *before, width, height in _PROOFS:
            image = sys.modules["PIL.Image"].frombytes(mode, tuple(before), noise)
            array = pixels.array_of(image)
            usual = original_of(type(image).resize)(image, (width, height), FILTERS[name])
            expected = pixels.array_of(usual)[..., :3]
            ways = {
                w
                for w in ways
                if (_resized(array, width, height, name, w)[..., :3] == expected).all()
            }
    return next(iter(ways), None)


def can_resize(name: str | None, width: int, height: int) -> bool:
    """An image of that size, and any part of it that is not narrow."""
    return name in FILTERS and height < NARROW * width and _chooses_the_order(name) is not None


def resized(array: np.ndarray, width: int, height: int, name: str) -> np.ndarray:
    if array.shape[:2] == (height, width):
        return array
    return _resized(array, width, height, name, bool(_chooses_the_order(name)))
