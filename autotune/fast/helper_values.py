"""The arguments by which a function's result is known, and the results that a copy would not be."""

from __future__ import annotations

import os
import sys
from collections import UserDict
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np
import torch

from autotune.loaders.batches import leaves
from autotune.loaders.reachable import attributes_of, container_base, is_users
from autotune.platform.signal_errors import suppress
from autotune.state.libraries import names_of
from autotune.state.values import as_array, digest, is_ordinary, is_plain, members_of

MOST_MEMBERS, LEVELS = 256, 4  # of a container among the arguments
_VALUES = (tuple, frozenset, type, Enum, FunctionType, os.PathLike, np.dtype, torch.dtype)


def stamp_of(arguments: object) -> int | None:
    """None unless they are data and nothing else."""
    with suppress(Exception):
        return digest(ascii(_described(arguments, LEVELS))) // 2
    return None


def _described(value: Any, depth: int) -> object:
    kind = type(value)
    if kind is bytes:
        return [digest(value)]
    if is_plain(value) or issubclass(kind, os.PathLike):
        return kind.__name__, os.fspath(value) if issubclass(kind, os.PathLike) else value
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return value.dtype.str, value.strides, digest(value)
    if kind is torch.Tensor and is_ordinary(value) and not (value.requires_grad or value.is_neg()):
        return str(value.dtype), _described(as_array(value), depth)
    if names_of(kind)[0] == "pandas.Series" and len(value) <= MOST_MEMBERS:  # a table's row
        return str(value.dtype), _described([value.name, [*value.index], [*value]], depth)
    if kind in (tuple, list, dict) and depth and len(value) <= MOST_MEMBERS:
        members = [*value, *value.values()] if kind is dict else value
        return kind.__name__, [_described(member, depth - 1) for member in members]
    raise TypeError


def is_held_elsewhere(result: list[object]) -> bool:
    """Whether anything but this list refers to its member, or to a part of that. The read could
    then write to the dataset through it, or know it by its identity."""
    holder = [object()]
    [alone] = map(sys.getrefcount, [*holder])
    level = [*result]
    while level:
        counts = list(map(sys.getrefcount, level))
        if any(n > alone and _has_identity(one) for n, one in zip(counts, level, strict=True)):
            return True
        level = [part for one in level for part in _parts_of(one)]
    return False


def _has_identity(value: object) -> bool:
    return not (is_plain(value) or issubclass(type(value), _VALUES))


def _parts_of(value: Any) -> list[object]:
    if container_base(value):
        return [member for member in members_of(value) if not is_plain(member)]
    if issubclass(type(value), np.ndarray):
        return [value.base] if type(value.base) is np.ndarray else []
    is_open = issubclass(type(value), UserDict) or is_users(type(value).__module__)
    return [*attributes_of(value).values()] if is_open and _has_identity(value) else []


def shares_memory(result: object, others: list[np.ndarray]) -> bool:
    return any(np.may_share_memory(one, other) for one in arrays_in(result) for other in others)


def arrays_in(value: object) -> list[np.ndarray]:
    """With views of its tensors."""
    parts: list[Any] = [leaf for _, leaf in leaves(value)]
    tensors = (one for one in parts if isinstance(one, torch.Tensor) and is_ordinary(one))
    return [*(one for one in parts if isinstance(one, np.ndarray)), *map(as_array, tensors)]
