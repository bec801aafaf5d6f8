"""A sample as bytes: a pickle, with the contents of its tensors, arrays and images beside it.

Those contents are not copied on the way in, and are copied once on the way out.
"""

from __future__ import annotations

import io
import itertools
import pickle
import struct
import sys
from collections import UserDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autotune.fast import pixels
from autotune.fast.store import ALIGNMENT, Pieces
from autotune.loaders.reachable import is_users
from autotune.state.values import as_array, tensor_of

_START = struct.Struct("q8x")  # where in the record its pickle starts
_RECORD = pickle.PickleBuffer(bytearray())  # is the whole record when the pickle is loaded
_PADDING = bytes(ALIGNMENT)
_COMPARED = 8  # earlier arrays of a sample, with which each may overlap
_PIXELS, _FILES = ("im", "_im", "pyaccess"), ("fp", "_fp", "map")  # attributes of an image
_DRAFTED = ("JPEG", "MPO")  # `thumbnail` has these decoded at a smaller size
_SETS = (pickle.EMPTY_SET + pickle.MEMOIZE, pickle.FROZENSET + pickle.MEMOIZE)
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


class _Encoder(pickle.Pickler):
    def __init__(self, is_in_use: bool) -> None:
        self.file, self._is_in_use = io.BytesIO(), is_in_use
        super().__init__(self.file, 5, buffer_callback=lambda buffer: buffer is not _RECORD)
        self.pieces: list[bytes | memoryview] = []
        self.end = _START.size
        self._arrays: list[np.ndarray] = []
        self._pixels: list[tuple[bytes, int]] = []  # of earlier images, and where they start

    def append(self, content: bytes | memoryview) -> int:
        start, spare = self.end, -len(content) % ALIGNMENT
        self.pieces += (content, _PADDING[:spare]) if spare else (content,)
        self.end += len(content) + spare
        return start

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if kind is np.ndarray and value.size and value.dtype.kind in "biufc":
            if value.dtype.metadata:
                raise pickle.PicklingError("an array's type has metadata")
            if _has_gaps(value):
                return _with_gaps, (*self._without_gaps(value), value.flags.writeable)
            return _array, (*self._contents(value), value.flags.writeable)
        images = sys.modules.get("PIL.Image")
        if images and issubclass(kind, images.Image):
            return self._image(value)
        if kind is np.memmap or (is_users(kind.__module__) and _pickles_in_its_own_way(kind)):
            raise pickle.PicklingError(f"a {kind.__name__} would not come back as it is")
        if issubclass(kind, UserDict):  # a tokenizer's result leaves attributes out of its pickle
            return _with_attributes, (kind, vars(value))
        return NotImplemented

    def _image(self, image: Any) -> Any:
        """Its own pickle keeps little but the pixels."""
        if getattr(image, "is_animated", False) or not (image.width and image.height):
            raise pickle.PicklingError("an image has several frames, or none")
        if not pixels.is_loaded(image) and (self._is_in_use or image.format in _DRAFTED):
            raise pickle.PicklingError("an image is not decoded yet, which later steps may rely on")
        content = image.tobytes()  # a sample often holds an image and its converted copy
        start = next((at for other, at in self._pixels[-_COMPARED:] if other == content), 0)
        self._pixels.append((content, start := start or self.append(content)))
        own = {k: None if k in _FILES else v for k, v in vars(image).items() if k not in _PIXELS}
        colours = image.palette and (image.getpalette(None), image.im.getpalettemode())
        layout = _RECORD, start, len(content), image.mode, image.size
        return _image, (type(image), own, colours, *layout)

    def _tensor(self, tensor: Any) -> Any:
        if not tensor.is_cpu or tensor.requires_grad:
            raise pickle.PicklingError("a tensor is on a device, or needs gradients")
        if type(tensor) is not torch.Tensor or vars(tensor):
            return _as_subclass, (tensor.as_subclass(torch.Tensor), type(tensor), vars(tensor))
        if tensor.dtype is torch.bfloat16:
            return torch.Tensor.view, (tensor.view(torch.int16), torch.bfloat16)
        if tensor.is_floating_point() and tensor.element_size() == 1:
            return torch.Tensor.view, (tensor.view(torch.uint8), tensor.dtype)
        if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel():
            return NotImplemented
        if _has_gaps(array := as_array(tensor.resolve_neg())):
            return _tensor_with_gaps, self._without_gaps(array)
        return _tensor, self._contents(array)

    def _note(self, array: np.ndarray) -> None:
        if any(np.may_share_memory(array, other) for other in self._arrays[-_COMPARED:]):
            raise pickle.PicklingError("two parts of a sample share memory")
        self._arrays.append(array)

    def _without_gaps(self, array: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """And strides with gaps in the same places, each of one value."""
        self._note(array)
        strides, old, new = [0] * array.ndim, array.itemsize, array.itemsize
        for axis in np.argsort(np.abs(array.strides), kind="stable"):
            side, stride = array.shape[axis], array.strides[axis]
            strides[axis] = int(np.sign(stride)) * (new + array.itemsize * (abs(stride) != old))
            if stride and side > 1:
                old, new = side * abs(stride), side * abs(strides[axis])
        return array.copy(), strides

    def _contents(self, array: np.ndarray) -> tuple[object, ...]:
        """The order of the axes in memory is kept: later steps may round differently without."""
        back = None
        self._note(array)
        if not array.flags.c_contiguous:
            order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
            array, back = array.transpose(order).copy(), np.argsort(order).tolist()
        start = self.append(array.reshape(-1).view(np.uint8).data)
        return _RECORD, start, array.shape, array.dtype.str, back


class _SetRefuser(_Encoder):
    """Slower, since it is asked about every object."""

    def persistent_id(self, value: Any) -> None:
        if type(value) in (set, frozenset) and len(value) > 1:
            raise pickle.PicklingError("a set would come back in another order")


def encode(sample: object, is_in_use: bool = False) -> Pieces:
    """They share memory with the sample. One that `is_in_use` must stay as it is."""
    encoder = _Encoder(is_in_use)
    encoder.dump(sample)
    skeleton = encoder.file.getvalue()
    if any(mark in skeleton for mark in _SETS):
        _SetRefuser(is_in_use).dump(sample)
    start = encoder.append(skeleton)
    return [_START.pack(start), *encoder.pieces]


def decode(record: bytes | memoryview) -> Any:
    """What it returns shares no memory with the record."""
    return pickle.loads(record[_START.unpack_from(record)[0] :], buffers=itertools.repeat(record))


def _pickles_in_its_own_way(kind: type) -> bool:
    own = (vars(base) for base in kind.__mro__ if is_users(base.__module__))
    return any(name in members for members in own for name in _PICKLING)


def _array(
    record: Any, start: int, shape: Any, kind: str, back: list[int] | None, is_writable: bool = True
) -> np.ndarray:
    array = np.ndarray(shape, kind, record, start).copy()
    if not is_writable:
        array.flags.writeable = False
    return array if back is None else array.transpose(back)


def _span_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """In bytes: from the lowest value to the first, and to the highest."""
    reaches = [(side - 1) * stride for side, stride in zip(shape, strides, strict=True)]
    return -sum(min(0, reach) for reach in reaches), sum(map(abs, reaches))


def _has_gaps(array: np.ndarray) -> bool:
    """Or runs backwards. A sum over it would round otherwise than over a dense copy."""
    if array.flags.c_contiguous or array.dtype.kind not in "fc":
        return False
    return _span_of(array.shape, array.strides) != (0, array.nbytes - array.itemsize)


def _with_gaps(dense: np.ndarray, strides: Sequence[int], is_writable: bool) -> np.ndarray:
    first, span = _span_of(dense.shape, strides)
    memory = np.empty(span + dense.itemsize, np.uint8)
    array = np.ndarray(dense.shape, dense.dtype, memory, first, strides)
    array[...], array.flags.writeable = dense, is_writable
    return array


def _tensor_with_gaps(dense: np.ndarray, strides: Sequence[int]) -> torch.Tensor:
    steps = [stride // dense.itemsize for stride in strides]
    memory = np.zeros(_span_of(dense.shape, steps)[1] + 1, dense.dtype)
    np.ndarray(dense.shape, dense.dtype, memory, 0, strides)[...] = dense
    return tensor_of(memory).as_strided(dense.shape, steps)


def _with_attributes(kind: Any, attributes: dict[str, object]) -> object:
    vars(value := object.__new__(kind)).update(attributes)
    return value


def _tensor(record: Any, start: int, shape: Any, kind: str, back: list[int] | None) -> torch.Tensor:
    tensor = tensor_of(np.ndarray(shape, kind, record, start))
    return tensor if back is None else tensor.permute(back)


def _as_subclass(plain: torch.Tensor, kind: Any, attributes: dict[str, object]) -> torch.Tensor:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def _image(
    kind: Any,
    own: dict[str, object],
    colours: Any,
    record: Any,
    start: int,
    length: int,
    mode: str,
    size: Any,
) -> object:
    from PIL import Image

    image = Image.new(mode, size, None)
    image.frombytes(memoryview(record)[start : start + length])
    if colours:
        image.putpalette(*colours)
        image.load()
    image.__class__ = kind
    vars(image).update(own)
    return image
