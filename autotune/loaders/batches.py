"""Looking inside a batch or a sample of any shape."""

import hashlib
import io
import itertools
import pickle
import sys
from collections import UserDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np
import torch

from autotune.loaders.reachable import attributes_of, container_base, is_users, reachable
from autotune.loaders.torch_internals import sparse_values

Digest = dict[str, bytes]
MAX_DEPTH = 8
_SCALARS = (str, bytes, int, float, type(None), np.generic)


def leaves(batch: object, depth: int = MAX_DEPTH) -> Iterator[tuple[str, object]]:
    """Each tensor, array or plain value, with the path that leads to it."""
    entered: set[int] = set()  # parts may refer to each other

    def walk(value: object, path: str, depth: int) -> Iterator[tuple[str, object]]:
        members = _members(value) if depth else None
        if members is None:
            yield path, value
        elif id(value) not in entered:
            entered.add(id(value))
            for key, member in members:
                name = key if type(key) in (str, int) else type(key).__name__
                yield from walk(member, f"{path}/{name}", depth - 1)

    return walk(batch, "", depth)


def _members(value: Any) -> Iterable[tuple[object, object]] | None:
    """None for a leaf. Runs none of the value's own code."""
    kind = type(value)
    if issubclass(kind, (torch.Tensor, np.ndarray, *_SCALARS)):
        return None
    base = container_base(value)
    if base is dict:
        return dict.items(value)
    if issubclass(kind, UserDict):
        return _members(attributes_of(value).get("data"))
    if kind is list and len(value) > 16 and issubclass(type(value[0]), _SCALARS):
        return None  # token ids and the like are one value
    if kind is list and len(value) > 1 and all(type(member) is str for member in value):
        return None
    if base in (list, tuple):
        return enumerate(base.__iter__(value))
    if hasattr(kind, "tobytes") or callable(value):
        return None
    return attributes_of(value).items() or None


def tensors_in(batch: object) -> list[torch.Tensor]:
    found: list[Any] = [leaf for _, leaf in leaves(batch)]
    return [leaf for leaf in found if issubclass(type(leaf), torch.Tensor)]


@dataclass(frozen=True)
class BatchSize:
    bytes: int
    tensor_bytes: int
    tensors: int
    samples: int  # for a ready-made batch: the first dimension that its parts agree on, else 1


def size_of(batch: object) -> BatchSize:
    tensor_bytes = other_bytes = tensors = 0
    lengths = set()
    for _, leaf in leaves(batch):
        with suppress(Exception):  # a tensor of an unusual kind may have no size
            if issubclass(type(leaf), torch.Tensor):
                tensors += 1
                tensor_bytes += _bytes_of(leaf)
            else:
                other_bytes += _bytes_of(leaf)
            if (length := _length_of(leaf)) is not None:
                lengths.add(length)
    samples = max(1, lengths.pop()) if len(lengths) == 1 else 1
    return BatchSize(tensor_bytes + other_bytes, tensor_bytes, tensors, samples)


def _bytes_of(leaf: Any) -> int:
    kind = type(leaf)
    if issubclass(kind, torch.Tensor):
        if leaf.is_nested or leaf.layout == torch.strided:
            return leaf.numel() * leaf.element_size()
        return sparse_values(leaf).nbytes * 3
    if issubclass(kind, np.ndarray):
        return leaf.nbytes
    if kind is list:
        return len(leaf) * (8 + sys.getsizeof(leaf[0] if leaf else 0))
    return sys.getsizeof(leaf)


def _length_of(leaf: Any) -> int | None:
    """How many samples it seems to hold."""
    kind = type(leaf)
    if issubclass(kind, torch.Tensor | np.ndarray):
        return None if getattr(leaf, "is_nested", False) else len(leaf) if leaf.ndim else 1
    if kind is list and leaf and type(leaf[0]) is str:
        return len(leaf)
    return 1 if issubclass(kind, int | float) else None


def digest(sample: object) -> Digest:
    """A short hash of each part of a sample, equal in any process for equal content."""
    return {
        path: hashlib.sha1(_content(leaf), usedforsecurity=False).digest()[:8]
        for path, leaf in leaves(sample)
    }


class _ContentPickler(pickle.Pickler):
    """A tensor's own pickle holds its address."""

    def persistent_id(self, value: object) -> object:
        is_tensor = issubclass(type(value), torch.Tensor)
        return (_form(value), bytes(_content(value))) if is_tensor else None


def _content(leaf: object) -> bytes | memoryview:
    try:
        if isinstance(leaf, torch.Tensor):
            # A copy: NumPy's view of the user's own tensor would forbid resizing it.
            flat = leaf.detach().cpu().to_dense().resolve_conj().reshape(-1).clone()
            return flat.view(torch.uint8).numpy().data
        if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
            leaf = leaf.tolist()
        if hasattr(leaf, "tobytes"):
            return leaf.tobytes()
        if isinstance(leaf, bytes):
            return leaf
        if isinstance(leaf, (list, *_SCALARS)):
            return repr(leaf).encode()
        _ContentPickler(file := io.BytesIO()).dump(leaf)
        return file.getvalue()
    except Exception:  # content that cannot be read is compared by its type alone
        return type(leaf).__name__.encode()


def exact_digest(sample: object) -> list[object]:
    """Also tells apart equal bytes in another shape, type or order."""
    return [
        (
            path,
            _kind(leaf),
            _form(leaf),
            hashlib.sha1(_content(leaf), usedforsecurity=False).digest(),
        )
        for path, leaf in leaves(sample, 2 * MAX_DEPTH)
    ]


def _kind(leaf: object) -> str:
    """An array or an image is the same, whether or not a file is behind it."""
    bases = (base.__name__ for base in type(leaf).__mro__)
    return next((name for name in bases if name in ("ndarray", "Image")), type(leaf).__name__)


def _form(leaf: Any) -> str:
    if issubclass(type(leaf), torch.Tensor | np.ndarray):
        return f"{leaf.dtype} {tuple(leaf.shape)}"
    return (
        f"{getattr(leaf, 'mode', '')} {getattr(leaf, 'size', '')}"
        if hasattr(leaf, "tobytes")
        else ""
    )


def parts_of(batch: object) -> list[object]:
    return list(reachable(batch, opaque=(type, FunctionType), depth=4))


def identified_in(batch: object) -> set[int]:
    """The user's own objects in it that are told apart by identity."""
    return {
        id(part)
        for part in parts_of(batch)
        if is_users(type(part).__module__) and type(part).__eq__ is object.__eq__
        if not issubclass(type(part), (type, Enum))
    }


def shapes_in(sample: object) -> dict[str, object]:
    """Of its tensors, arrays and lists, by path."""
    found: dict[str, object] = {}
    for path, leaf in leaves(sample):
        if issubclass(type(leaf), torch.Tensor | np.ndarray | list):
            found[path] = len(leaf) if isinstance(leaf, list) else leaf.shape  # type: ignore[attr-defined]
        else:  # a short list is not a leaf
            holder = path.rpartition("/")[0]
            found[holder] = found.get(holder, 0) + 1  # type: ignore[operator]
    return found


def address_of(part: Any) -> int:
    """Of a tensor, an array or a mutable container. Else 0."""
    with suppress(Exception):
        if isinstance(part, torch.Tensor | np.ndarray):
            return part.data_ptr() if isinstance(part, torch.Tensor) else part.ctypes.data
    return id(part) if container_base(part) in (dict, list) else 0


def addresses_in(batch: object) -> set[int]:
    parts = itertools.chain(parts_of(batch), (leaf for _, leaf in leaves(batch)))
    return set(map(address_of, parts)) - {0}
