"""Smooth rotations, shears and shifts of RGB, as RandAugment makes them with `Image.transform`."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from autotune.fast import pixels
from autotune.fast.kernels.build import kernels
from autotune.fast.kernels.geometry import Picture
from autotune.fast.kernels.resizing import FILTERS
from autotune.loaders.patches import original_of
from autotune.platform import system

AFFINE = 0  # Pillow's number
SMOOTH = FILTERS["bilinear"], FILTERS["bicubic"]
LARGEST = 1e9  # of a coefficient, which rules out NaN too
_PROOFS = ((1, 0.3, -4, 0, 1, 0), (0.8, -0.6, 9.3, 0.6, 0.8, -7.1), (1, 0, 2.5, 0, 1, -0.25))


def known_arguments(
    size: Any = None,
    method: Any = None,
    data: Any = None,
    resample: Any = None,
    *more: Any,
    fillcolor: Any = None,
    **named: Any,
) -> dict[str, Any]:
    """Those of `Image.transform`, if the kernel can do that."""
    is_smooth = all(isinstance(one, int) for one in (method, resample)) and resample in SMOOTH
    is_map = type(data) in (list, tuple) and len(data) == 6
    is_map = is_map and all(isinstance(v, int | float) and abs(v) < LARGEST for v in data)
    if more or named or not (is_smooth and method == AFFINE and is_map and pixels.is_size(size)):
        return {}
    return {
        "size": size,
        "method": method,
        "data": data,
        "resample": resample,
        "fillcolor": fillcolor,
    }


def _mapped(rows: np.ndarray, size: Any, data: Any, resample: int, fillcolor: Any) -> np.ndarray:
    result = pixels.array_of(
        sys.modules["PIL.Image"].new("RGB", size, 0 if fillcolor is None else fillcolor)
    )
    numbers, library = np.array(data, np.float64), kernels()
    source = rows.ctypes.data, rows.strides[0], rows.shape[1], rows.shape[0]
    assert library
    library.affine(
        *source, result.ctypes.data, *size, numbers.ctypes.data, resample == FILTERS["bicubic"]
    )
    return result


@functools.cache
def is_proven(resample: int) -> bool:
    image = sys.modules["PIL.Image"].frombytes(
        "RGB", (41, 37), np.random.default_rng(0).bytes(2**13)
    )
    usual, rows = original_of(type(image).transform), pixels.array_of(image)
    return system.has_avx2() and all(
        _mapped(rows, (44, 35), data, resample, (9, 8, 7))[..., :3].tobytes()
        == usual(image, (44, 35), AFFINE, data, resample, fillcolor=(9, 8, 7)).tobytes()
        for data in _PROOFS
    )


def transform_call(call: Any, picture: Picture) -> bool:
    """`call` is a partial of `Image.transform`, with `known_arguments`."""
    size, _, data, resample, fillcolor = call.keywords.values()
    if picture.source.mode != "RGB" or not is_proven(resample):
        return False
    picture.array = _mapped(picture.rows(), size, data, resample, fillcolor)
    return True
