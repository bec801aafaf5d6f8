"""Short stand-ins for the content of the user's values, which compare equal while it is the same.

Each takes a time that does not grow with the value, and runs none of the value's own code.
"""

import ctypes
import itertools
import mmap
from typing import Any

import numpy as np
import torch

from autotune.loaders.reachable import container_base
from autotune.loaders.torch_internals import writes_to

SMALL_BYTES = 4096  # up to here, all of a buffer is compared
SPOTS = 16  # values that stand for a larger array
_PLAIN = frozenset({str, bytes, int, float, complex, bool, type(None), range})


def is_plain(value: object) -> bool:
    return type(value) in _PLAIN or issubclass(type(value), np.generic)


def content_of(buffer: Any) -> object:
    """Of a tensor, an array or any other buffer."""
    if issubclass(type(buffer), torch.Tensor):
        return writes_to(buffer), _start_of(buffer)
    if issubclass(type(buffer), np.ndarray):
        array = np.asarray(buffer)
        if array.nbytes <= SMALL_BYTES:
            return array.tobytes()
        return array.flat[:: max(1, array.size // SPOTS)].tobytes()
    with memoryview(buffer) as view, view.cast("B") as flat:
        return flat[:SMALL_BYTES].tobytes()


def is_ordinary(tensor: torch.Tensor) -> bool:
    is_usual = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_usual and tensor.is_cpu and tensor.layout is torch.strided


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A view. `numpy()` would forbid resizing the tensor from then on."""
    return np.from_dlpack(tensor.detach())


def _start_of(tensor: torch.Tensor) -> bytes:
    """Writes through `.data`, through NumPy or by another process are not counted by torch."""
    if not is_ordinary(tensor) or not tensor.is_contiguous() or not tensor.data_ptr():
        return b""
    return ctypes.string_at(tensor.data_ptr(), min(tensor.nbytes, SMALL_BYTES))


def is_shared(buffer: Any) -> bool:
    """Whether forked processes see each other's writes to it."""
    while issubclass(type(buffer), np.ndarray):
        buffer = buffer.base
    if issubclass(type(buffer), torch.Tensor):
        return buffer.is_cpu and buffer.is_shared()
    is_ctypes = hasattr(type(buffer), "from_buffer")
    return is_ctypes or issubclass(type(buffer), mmap.mmap | memoryview)


def is_pinned(buffer: Any) -> bool:
    """Asking starts the device."""
    while issubclass(type(buffer), np.ndarray):
        buffer = buffer.base
    return issubclass(type(buffer), torch.Tensor) and is_ordinary(buffer) and buffer.is_pinned()


def summary_of(value: Any, depth: int = 2) -> object:
    """Equal for equal values that are different objects, as far as a glance can tell."""
    if is_plain(value):
        return repr(value) if value != value else value
    if issubclass(type(value), np.ndarray):
        return content_of(value)
    if issubclass(type(value), torch.Tensor):
        return _start_of(value)
    if depth and (base := container_base(value)) in (tuple, frozenset):
        first = itertools.islice(base.__iter__(value), SPOTS)
        return tuple(summary_of(member, depth - 1) for member in first)
    return type(value)
