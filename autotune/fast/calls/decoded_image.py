"""The pixels of an image file, for as long as a read has not looked at them.

What the read does first decides what is kept: a small resize of them, or else all of them.
"""

from __future__ import annotations

import copy
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autotune.fast import pixels
from autotune.fast.calls.answers import Answers, Source, is_unchanged, is_worth_a_hit, key_of
from autotune.fast.kernels.build import kernels
from autotune.fast.kernels.geometry import widened
from autotune.loaders.patches import item_slot, patched, to

DECODER, RESIZE = "Pillow's decoder", "Image.resize"
_NOTHING = np.zeros(1, np.uint8)


class DecodedImage:
    """Call `find`, and where that fails, decode the image and call `adopt`."""

    def __init__(self, answers: Answers, image: Any, source: Source) -> None:
        self._answers, self._source, self._mode = answers, source, image.mode
        self._truncated = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
        form = image.mode, image.size, repr(image.tile), image.decoderconfig, image._exclusive_fp
        self._arguments = sys.modules["PIL.Image"].__version__, self._truncated, form
        self._stored: np.ndarray | None = None  # all pixels, without Pillow's padding
        self._plain: Any = None  # an image that has them, and that nobody writes to
        self._file = None if image._exclusive_fp else image.fp  # the user's, until it is decoded
        self._position: int | None = None  # in that, where decoding leaves it
        self._twin: Any = None  # an image that can decode them
        self._seconds, self._is_new, self._is_lent = 0.0, False, False
        self._lock = threading.RLock()  # a read may hand an image and its copies to threads

    def _key(self, name: str) -> int:
        return key_of(name, self._source, self._arguments)

    def find(self, image: Any) -> bool:
        """True if the store knows that this file decodes."""
        store = self._answers.store
        if found := store.get(self._key(DECODER)):
            self._stored = found[0]
            self._stored.flags.writeable = False  # or an image would take a crop of it over
        elif found := store.get(self._key("it decodes")):
            _, size, held, content = self._source
            content = os.pread(held, size, 0) if isinstance(held, int) else content
            if not is_unchanged(self._source):
                return False
            self._twin = _twin_of(image, _Content(content))
        else:
            return False
        store.counts["hits"] += 1
        file, self._file, self._position = self._file, None, found[1]
        if file is not None:
            file.seek(self._position)
        return True

    def adopt(self, image: Any, seconds: float) -> bool:
        """`image` has just been decoded. False if that was too quick to be worth keeping."""
        self._plain, self._seconds, self._is_new = image._new(image.im), seconds, True
        self._position, self._file = None if self._file is None else self._file.tell(), None
        return is_worth_a_hit(seconds, image.width * image.height * len(image.getbands()))

    def _image(self) -> Any:
        with self._lock:
            if self._plain is None:
                self._plain = (
                    self._decoded() if self._stored is None else self._unpacked(self._stored)
                )
        return self._plain

    def _decoded(self) -> Any:
        switch = item_slot(vars(sys.modules["PIL.ImageFile"]), "LOAD_TRUNCATED_IMAGES")
        with patched([to(switch, self._truncated)]):
            self._twin.load()
        return self._twin._new(self._twin.im)

    def _unpacked(self, array: np.ndarray) -> Any:
        return sys.modules["PIL.Image"].Image()._new(_core_of(array, self._mode))

    def _keep(self, key: int, array: np.ndarray) -> None:
        source_bytes, self._is_new = self._source.bytes * self._is_new, False
        self._answers.keep(DECODER, key, array, self._position, self._seconds, source_bytes)
        self._seconds = 0.0

    def _keep_whole(self) -> bytes | None:
        """Gives the pixels' bytes, if it has just made them."""
        with self._lock:
            if self._stored is not None or self._answers.store.is_full:
                return None
            self._stored = _packed(self._image(), content := self._image().tobytes())
            self._keep(self._key(DECODER), self._stored)
            return content

    def tobytes(self) -> bytes:
        return (
            self._keep_whole()
            or (self._image() if self._stored is None else self._stored).tobytes()
        )

    def part(self, rows: slice, columns: slice) -> Part | None:
        """None unless the store holds the pixels."""
        self._keep_whole()
        return None if self._stored is None else Part(self._stored[rows, columns], self._mode)

    def view(self) -> np.ndarray:
        self._keep_whole()
        return pixels.array_of(self._image()) if self._stored is None else self._stored

    def core(self) -> Any:
        with self._lock:
            self._keep_whole()
            if self._stored is None:
                return self._image().im.copy()
            if self._plain is None or self._is_lent:
                return self._unpacked(self._stored).im
            plain, self._plain = self._plain, None  # which spares a copy
            return plain.im

    def resized(self, image: Any, variant: str, resize: Callable[[Any], Any]) -> Any:
        answers = self._answers
        found, key, label = answers.find(RESIZE, self._source, self._arguments, variant)
        if found:
            return image._new(self._unpacked(found[0]).im)
        if key is None:
            return resize(image)
        self._is_lent = True  # to a resize, perhaps on another thread
        result, seconds = answers.timed(
            Source(None, 0), lambda: resize(image._new(self._image().im))
        )
        is_kept = seconds is not None and answers.keep(
            RESIZE, key, _packed(result), (label, None), seconds, 0
        )
        if is_kept and self._is_new:
            self._keep(self._key("it decodes"), _NOTHING)
        return result


class Part(NamedTuple):
    """A crop of pixels that the store holds."""

    array: np.ndarray
    mode: str

    def part(self, rows: slice, columns: slice) -> Part:
        return Part(self.array[rows, columns], self.mode)

    def tobytes(self) -> bytes:
        return self.array.tobytes()

    def view(self) -> np.ndarray:
        return self.array

    def core(self) -> Any:
        return _core_of(self.array, self.mode)


def _core_of(array: np.ndarray, mode: str) -> Any:
    if mode == "RGB" and kernels():
        return pixels.core_of(widened(array), mode)
    content = np.ascontiguousarray(array)
    return sys.modules["PIL.Image"].frombytes(mode, array.shape[1::-1], content).im


def _packed(image: Any, content: bytes | None = None) -> np.ndarray:
    return np.frombuffer(content or image.tobytes(), np.uint8).reshape(
        image.height, image.width, -1
    )


class _Content(io.BytesIO):
    """Of a class that the call cache leaves alone."""


def _twin_of(image: Any, file: io.BytesIO) -> Any:
    """Of an image that is not loaded."""
    twin = object.__new__(type(image))
    vars(twin).update(vars(image), fp=file, tile=list(image.tile), info=dict(image.info))
    vars(twin).update(_fp=file, _exclusive_fp=False, filename="")
    if png := vars(image).get("png"):
        twin.png = copy.copy(png)
        vars(twin.png).update(fp=file, queue=list(png.queue), im_info=twin.info)
    return twin
