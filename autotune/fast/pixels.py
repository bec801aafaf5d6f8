"""Moves pixels between Pillow and NumPy with one copy, in the layout that Pillow keeps them in."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from typing import Any, Protocol

import numpy as np

from autotune.platform.signal_errors import raise_if_from_a_handler

PIXEL_BYTES = {"L": 1, "RGB": 4, "RGBA": 4, "CMYK": 4}


class Pixels(Protocol):
    """Those of an image that nothing has looked at yet."""

    def view(self) -> np.ndarray:
        """By row, column and byte, with three or four bytes for RGB. It is not to be written."""

    def core(self) -> Any:
        """A new one."""


class Unread:
    """Stands for an image's core. Pillow loads an image before it hands the core to C, and that
    look puts the real one in its place."""

    readonly = 0  # Pillow asks this of every new image's core, which is no look at its pixels

    def __init__(self, image: Any, pixels: Pixels) -> None:
        self.pixels, self.mode, self.size = pixels, image.mode, image.size
        self._image, self._core = weakref.ref(image), None
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> object:
        with self._lock:
            if self._core is None:
                self._core = self.pixels.core()
                if (image := self._image()) is not None and _core_in(image) is self:
                    image.im = self._core
        return getattr(self._core, name)


def _core_in(image: Any) -> Any:
    return vars(image).get("_im", vars(image).get("im"))  # the second before Pillow 11


def is_loaded(image: Any) -> bool:
    return _core_in(image) is not None and not getattr(image, "tile", None)


def unread_pixels(image: Any) -> Pixels | None:
    return core.pixels if type(core := _core_in(image)) is Unread else None


def load(image: Any) -> None:
    """Without looking at pixels that are unread."""
    if not unread_pixels(image):
        image.load()


def read(value: Any) -> None:
    """Gives an image its real core. Any other value is left alone."""
    if issubclass(type(value), sys.modules["PIL.Image"].Image) and unread_pixels(value):
        value.im.bands  # noqa: B018


def view_of(image: Any) -> np.ndarray:
    """As `Pixels.view`. The image must be loaded."""
    return pixels.view() if (pixels := unread_pixels(image)) else array_of(image)


def is_size(size: Any) -> bool:
    is_pair = type(size) in (tuple, list) and len(size) == 2
    return is_pair and type(size[0]) is type(size[1]) is int and min(size) > 0


def _mapped(array: np.ndarray, mode: str) -> Any:
    size = array.shape[1], array.shape[0]
    return sys.modules["PIL.Image"].core.map_buffer(array, size, "raw", 0, (mode, 0, 1))


def array_of(image: Any) -> np.ndarray:
    """A copy, by row, column and byte. The image must be loaded."""
    width, height = image.size
    read(image)
    array = np.empty((height, width, PIXEL_BYTES[image.mode]), np.uint8)
    _mapped(array, image.mode).paste(image.im, (0, 0, width, height))
    return array


def core_of(array: np.ndarray, mode: str) -> Any:
    """What an image holds as `im`. It takes a writable array over."""
    return _mapped(np.require(array, requirements=("C", "W")), mode)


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
        raise_if_from_a_handler()
        return False
