"""`ColorJitter` and its functions on RGB, once proven against the installed Pillow."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

from autotune.fast import pixels
from autotune.fast.kernels.build import kernels
from autotune.fast.kernels.geometry import V1, Picture, Stage, drawn_by_v2
from autotune.platform import system

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)  # torchvision's numbers
MAX_FACTOR = 1000  # far larger ones would overflow the kernel's integers
_FACTORS = ("brightness_factor", "contrast_factor", "saturation_factor", "hue_factor")
_PROOFS = (0.0, 0.1, 0.3, 0.6180339, 0.999, 1.0, 1.1, 1.3737, 2.5)
_BIASES = (0.5, 0.0)  # Pillow rounds a blend from 13.1 on, and cuts it off before


def _enhanced(array: np.ndarray, kind: int, factor: float, bias: float | None) -> np.ndarray:
    array, library = np.ascontiguousarray(array), kernels()
    assert library
    result, count, level = np.empty_like(array), array.size // 4, -(kind == SATURATION)
    if kind == CONTRAST:
        level = int(library.sum_of_grays(array.ctypes.data, count) / count + 0.5)
    library.blend(array.ctypes.data, result.ctypes.data, count, level, factor, bias)
    return result


@functools.cache
def proven_bias() -> float | None:
    return next((bias for bias in _BIASES if _blends_as_pillow(bias)), None)


def _blends_as_pillow(bias: float) -> bool:
    library = importlib.import_module("PIL.ImageEnhance")
    image = sys.modules["PIL.Image"].frombytes(
        "RGB", (67, 61), np.random.default_rng(0).bytes(2**14)
    )
    array, enhancers = pixels.array_of(image), (library.Brightness, library.Contrast, library.Color)
    return all(
        _enhanced(array, kind, factor, bias)[..., :3].tobytes() == one.enhance(factor).tobytes()
        for kind, one in enumerate(enhancer(image) for enhancer in enhancers)
        for factor in _PROOFS
    )


def _turned(array: np.ndarray, factor: float) -> np.ndarray:
    array, library = np.ascontiguousarray(array), kernels()
    assert library
    result = np.empty_like(array)
    library.turn_hue(array.ctypes.data, result.ctypes.data, array.size // 4, int(factor * 255))
    return result


@functools.cache
def is_hue_proven() -> bool:
    """Other processors fuse Pillow's arithmetic, which would change too few bits to be found."""
    image = sys.modules["PIL.Image"].frombytes(
        "RGB", (128, 64), np.random.default_rng(0).bytes(2**15)
    )
    return system.has_avx2() and all(
        _turned(pixels.array_of(image), factor)[..., :3].tobytes()
        == _by_library(image, factor).tobytes()
        for factor in (-0.5, -0.083, 0.0, 0.31)
    )


def _by_library(image: Any, factor: float) -> Any:
    return sys.modules["torchvision.transforms.functional"].adjust_hue(image, factor)


def _is_usual(picture: Picture) -> bool:
    source = picture.source
    return source.mode == "RGB" and "transparency" not in source.info and proven_bias() is not None


def _adjust(picture: Picture, kind: int, factor: float) -> None:
    if kind == HUE and abs(factor) <= 0.5 and is_hue_proven():
        picture.array, picture.has_info = _turned(picture.rows(), factor), False
    elif kind == HUE:
        picture.become(_by_library(picture.image(), factor))
    else:
        picture.array = _enhanced(picture.rows(), kind, factor, proven_bias())
        picture.has_info &= kind == SATURATION  # the others blend with a new image


def _jitter(is_v2: bool, stage: Any, picture: Picture) -> bool:
    ranges = stage.brightness, stage.contrast, stage.saturation, stage.hue
    if not (all(one is None or one[1] < MAX_FACTOR for one in ranges) and _is_usual(picture)):
        return False
    if is_v2:
        drawn = drawn_by_v2(stage, picture)
        order, factors = drawn["fn_idx"], [drawn[name] for name in _FACTORS]
    else:
        order, *factors = stage.get_params(*ranges)
    for kind in order.tolist():
        if factors[kind] is not None:
            _adjust(picture, kind, factors[kind])
    return True


def _adjust_call(kind: int, call: Any, picture: Picture) -> bool:
    """`call` is a partial of torchvision's function, with its factor."""
    factor = call.keywords[_FACTORS[kind]]
    least, most = (-0.5, 0.5) if kind == HUE else (0, MAX_FACTOR)
    if not (type(factor) is float and least <= factor <= most and _is_usual(picture)):
        return False
    _adjust(picture, kind, factor)
    return True


FUNCTIONS: dict[str, tuple[str, Stage]] = {
    f"torchvision.transforms.functional:adjust_{name.split('_')[0]}": (
        name,
        functools.partial(_adjust_call, kind),
    )
    for kind, name in enumerate(_FACTORS)
}
STAGES: dict[tuple[str, str], Stage] = {
    (V1, "ColorJitter"): functools.partial(_jitter, False),
    ("torchvision.transforms.v2._color", "ColorJitter"): functools.partial(_jitter, True),
}
