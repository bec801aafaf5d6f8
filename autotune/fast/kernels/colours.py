"""`ColorJitter` on RGB: its three blends, once they are proven against the installed Pillow."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np

from autotune.fast import pixels
from autotune.fast.kernels.build import kernels
from autotune.fast.kernels.geometry import V1, Picture, Stage, drawn_by_v2

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)  # torchvision's numbers
MAX_FACTOR = 1000  # far larger ones would overflow the kernel's integers
_FACTORS = ("brightness_factor", "contrast_factor", "saturation_factor", "hue_factor")
_PROOFS = (0.0, 0.1, 0.3, 0.6180339, 0.999, 1.0, 1.1, 1.3737, 2.5)


def _enhanced(array: np.ndarray, kind: int, factor: float) -> np.ndarray:
    array, library = np.ascontiguousarray(array), kernels()
    assert library
    result, count, level = np.empty_like(array), array.size // 4, -(kind == SATURATION)
    if kind == CONTRAST:
        level = int(library.sum_of_grays(array.ctypes.data, count) / count + 0.5)
    library.blend(array.ctypes.data, result.ctypes.data, count, level, factor)
    return result


@functools.cache
def are_proven() -> bool:
    library = importlib.import_module("PIL.ImageEnhance")
    image = sys.modules["PIL.Image"].frombytes(
        "RGB", (67, 61), np.random.default_rng(0).bytes(2**14)
    )
    array, enhancers = pixels.array_of(image), (library.Brightness, library.Contrast, library.Color)
    return all(
        _enhanced(array, kind, factor)[..., :3].tobytes() == one.enhance(factor).tobytes()
        for kind, one in enumerate(enhancer(image) for enhancer in enhancers)
        for factor in _PROOFS
    )


def _jitter(is_v2: bool, stage: Any, picture: Picture) -> bool:
    ranges = stage.brightness, stage.contrast, stage.saturation, stage.hue
    is_usual = picture.source.mode == "RGB" and "transparency" not in picture.source.info
    if not (
        is_usual and all(one is None or one[1] < MAX_FACTOR for one in ranges) and are_proven()
    ):
        return False
    if is_v2:
        drawn = drawn_by_v2(stage, picture)
        order, factors = drawn["fn_idx"], [drawn[name] for name in _FACTORS]
    else:
        order, *factors = stage.get_params(*ranges)
    for kind in order.tolist():
        if (factor := factors[kind]) is None:
            continue
        if kind == HUE:
            library = sys.modules["torchvision.transforms.functional"]
            picture.become(library.adjust_hue(picture.image(), factor))
        else:
            picture.array = _enhanced(picture.rows(), kind, factor)
            picture.has_info &= kind == SATURATION  # the others blend with a new image
    return True


STAGES: dict[tuple[str, str], Stage] = {
    (V1, "ColorJitter"): functools.partial(_jitter, False),
    ("torchvision.transforms.v2._color", "ColorJitter"): functools.partial(_jitter, True),
}
