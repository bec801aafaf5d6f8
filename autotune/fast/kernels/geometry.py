"""The stages that move pixels. Each makes its random draws through the library's own code."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autotune.fast import pixels
from autotune.fast.kernels import resizing
from autotune.fast.kernels.build import kernels
from autotune.fast.pixels import is_size

V1, V2 = "torchvision.transforms.transforms", "torchvision.transforms.v2._geometry"


class Picture:
    """An image on its way through a run of stages."""

    def __init__(self, image: Any) -> None:
        self.become(image)

    def become(self, image: Any) -> None:
        pixels.load(image)
        self.source, self.array, self.has_info = image, pixels.view_of(image), True
        self._first = self.array

    @property
    def size(self) -> tuple[int, int]:
        return self.array.shape[1], self.array.shape[0]

    def outline(self) -> torch.Tensor:
        """Has its shape, for the functions that draw."""
        return _outline(*self.array.shape[:2])

    def rows(self) -> np.ndarray:
        """In Pillow's layout, apart from any gap between them."""
        array, pixel = self.array, self.array.shape[2]
        if pixel == 1 or array.strides[1] == 4:
            return array if array.strides[1] == pixel else np.ascontiguousarray(array)
        return widened(array)

    def image(self) -> Any:
        if self.array is self._first:
            return self.source
        image = pixels.image_like(self.source, self.rows())
        image.info = image.info if self.has_info else {}
        return image

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self.array = self.array[top : top + height, left : left + width]

    def pad(self, margin: int, mode: str) -> None:
        """A constant is zero."""
        rows, columns, pixel = self.array.shape
        if mode == "constant":
            padded = np.zeros((rows + 2 * margin, columns + 2 * margin, pixel), np.uint8)
            padded[margin:-margin, margin:-margin] = self.array
        else:
            padded = self.array.take(_padded_places(columns, margin, mode), 1)
            padded = padded.take(_padded_places(rows, margin, mode), 0)
        self.array, self.has_info = padded, False

    def resize(self, height: int, width: int, name: str) -> None:
        if resizing.can_resize(name, *self.size):
            self.array = resizing.resized(self.rows(), width, height, name)
        else:
            image = pixels.image_like(self.source, self.rows())
            self.array = pixels.array_of(image.resize((width, height), resizing.FILTERS[name]))


def widened(array: np.ndarray) -> np.ndarray:
    """RGB in Pillow's layout."""
    (height, width, _), library = array.shape, kernels()
    wide = np.empty((height, width, 4), np.uint8)
    assert library
    library.widen(array.ctypes.data, *array.strides[:2], width, height, wide.ctypes.data)
    return wide


@functools.lru_cache(maxsize=256)
def _padded_places(count: int, margin: int, mode: Any) -> np.ndarray:
    return np.pad(np.arange(count), margin, mode)


@functools.lru_cache(maxsize=256)
def _outline(height: int, width: int) -> torch.Tensor:
    return torch.empty(1, device="cpu").expand(3, height, width)


# Each returns False, before it has drawn anything, where the stage must run as it is written.
Stage = Callable[[Any, Picture], bool]


def _filter(mode: Any) -> str | None:
    name = getattr(mode, "value", mode)
    return name if type(name) is str and name in resizing.FILTERS else None


def drawn_by_v2(stage: Any, picture: Picture) -> dict[str, Any]:
    draw = getattr(stage, "make_params", None) or stage._get_params
    return draw([picture.outline()])


def resized_size(stage: Any, width: int, height: int) -> tuple[int, int] | None:
    """Of a `Resize`, as height and width."""
    size = [stage.size] if type(stage.size) is int else stage.size
    if stage.max_size is not None or type(size) not in (list, tuple):
        return None
    if len(size) == 1 and type(short := size[0]) is int:
        long = int(short * max(width, height) / min(width, height))
        size = (long, short) if width <= height else (short, long)
    return (size[0], size[1]) if is_size(size) else None


def _resize(stage: Any, picture: Picture) -> bool:
    size, name = resized_size(stage, *picture.size), _filter(stage.interpolation)
    if not (size and name and stage.antialias is True):  # the library would warn
        return False
    if size[::-1] != picture.size:  # else the library gives the very image
        picture.resize(*size, name)
    return True


def resize_arguments(
    size: Any = None, resample: Any = None, *more: Any, **named: Any
) -> dict[str, Any]:
    """The arguments of `Image.resize`, if a kernel can do that."""
    resample = resizing.FILTERS["bicubic"] if resample is None else resample
    is_known = isinstance(resample, int) and resample in resizing.NAMES and is_size(size)
    return {"size": size, "resample": resample} if is_known and not (more or named) else {}


def resize_call(call: Any, picture: Picture) -> bool:
    """`call` is a partial of `Image.resize`, with a filter that has a kernel."""
    (width, height), number = call.keywords["size"], call.keywords["resample"]
    if (width, height) == picture.size:  # a copy
        return False
    picture.resize(height, width, resizing.NAMES[number])
    return True


def _center_crop(stage: Any, picture: Picture) -> bool:
    width, height = picture.size
    if not is_size(size := stage.size) or size[0] > height or size[1] > width:
        return False
    picture.crop(round((height - size[0]) / 2), round((width - size[1]) / 2), *size)
    return True


def _resized_crop(is_v2: bool, stage: Any, picture: Picture) -> bool:
    if not (
        (name := _filter(stage.interpolation)) and is_size(stage.size) and stage.antialias is True
    ):
        return False
    if is_v2:
        box = drawn_by_v2(stage, picture)
        picture.crop(box["top"], box["left"], box["height"], box["width"])
    else:
        picture.crop(*stage.get_params(picture.outline(), stage.scale, stage.ratio))
    picture.resize(stage.size[0], stage.size[1], name)
    return True


def _timms_crop(stage: Any, picture: Picture) -> bool:
    is_drawn = isinstance(stage.interpolation, tuple | list)
    if not (
        all(map(_filter, stage.interpolation if is_drawn else [stage.interpolation]))
        and is_size(stage.size)
    ):
        return False
    picture.crop(*stage.get_params(picture.outline(), stage.scale, stage.ratio))
    mode = random.choice(stage.interpolation) if is_drawn else stage.interpolation
    picture.resize(stage.size[0], stage.size[1], str(_filter(mode)))
    return True


def _random_crop(is_v2: bool, stage: Any, picture: Picture) -> bool:
    padding = stage.padding
    if is_v2 and type(padding) is list and len(set(padding)) == 1:
        padding = padding[0]
    is_known = stage.padding_mode in ("constant", "edge", "reflect", "symmetric")
    is_simple = padding is None or (
        type(padding) is int and padding > 0 and is_known and stage.fill == 0
    )
    if stage.pad_if_needed or not is_simple or not is_size(stage.size):
        return False
    if is_v2:
        box = drawn_by_v2(stage, picture)
    if padding:
        picture.pad(padding, stage.padding_mode)
    if not is_v2:
        picture.crop(*stage.get_params(picture.outline(), stage.size))
    elif box["needs_crop"]:
        picture.crop(box["top"], box["left"], box["height"], box["width"])
    return True


def _flip(axis: int, stage: Any, picture: Picture) -> bool:
    drawn, chance = torch.rand(1), stage.p
    is_exact = type(chance) is float and (256 * chance).is_integer()  # in any dtype
    if (drawn.item() if is_exact else drawn) < chance:
        picture.array = picture.array[:, ::-1] if axis else picture.array[::-1]
    return True


STAGES: dict[tuple[str, str], Stage] = {
    **{(module, "Resize"): _resize for module in (V1, V2)},
    **{(module, "CenterCrop"): _center_crop for module in (V1, V2)},
    **{(m, "RandomResizedCrop"): functools.partial(_resized_crop, m == V2) for m in (V1, V2)},
    **{(m, "RandomCrop"): functools.partial(_random_crop, m == V2) for m in (V1, V2)},
    **{(module, "RandomHorizontalFlip"): functools.partial(_flip, 1) for module in (V1, V2)},
    **{(module, "RandomVerticalFlip"): functools.partial(_flip, 0) for module in (V1, V2)},
    ("timm.data.transforms", "RandomResizedCropAndInterpolation"): _timms_crop,
}
