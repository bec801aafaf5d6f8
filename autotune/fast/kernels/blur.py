"""Pillow's `GaussianBlur` of RGB, once proven against the installed Pillow."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

from autotune.fast import pixels
from autotune.fast.kernels.build import kernels
from autotune.fast.kernels.geometry import Picture
from autotune.loaders.patches import original_of

LEAST_RADIUS, MOST_RADIUS = 0.01, 5.0  # the kernel's time grows with it, and Pillow's does not
_PROOFS = (0.1, 0.55, 1, 1.41, 2.0, 3.3, 5.0)


def known_arguments(filter: Any = None, *more: Any, **named: Any) -> dict[str, Any]:
    """Those of `Image.filter`, if the kernel can do that."""
    library = sys.modules.get("PIL.ImageFilter")
    if more or named or not library or type(filter) is not library.GaussianBlur:
        return {}
    is_plain = vars(filter).keys() == {"radius"} and type(filter.radius) in (int, float)
    return {"filter": filter} if is_plain and LEAST_RADIUS <= filter.radius <= MOST_RADIUS else {}


def _blurred(rows: np.ndarray, radius: float) -> np.ndarray:
    (height, width, _), library = rows.shape, kernels()
    result = np.empty((height, width, 4), np.uint8)
    assert library
    if not library.blur(
        rows.ctypes.data, rows.strides[0], width, height, result.ctypes.data, radius
    ):
        raise MemoryError
    return result


@functools.cache
def is_proven() -> bool:
    kind, noise = importlib.import_module("PIL.ImageFilter").GaussianBlur, np.random.default_rng(0)
    for size in ((41, 37), (3, 2)):
        image = sys.modules["PIL.Image"].frombytes("RGB", size, noise.bytes(2**13))
        usual, rows = original_of(type(image).filter), pixels.array_of(image)
        for radius in _PROOFS:
            if _blurred(rows, radius)[..., :3].tobytes() != usual(image, kind(radius)).tobytes():
                return False
    return True


def filter_call(call: Any, picture: Picture) -> bool:
    """`call` is a partial of `Image.filter`, with `known_arguments`."""
    if picture.source.mode != "RGB" or not is_proven():
        return False
    picture.array = _blurred(picture.rows(), call.keywords["filter"].radius)
    return True
