"""Looks at the members of a container that run none of their code."""

from __future__ import annotations

import functools
import io
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from autotune.loaders import rng
from autotune.loaders.reachable import attributes_of, container_base, is_users
from autotune.state import libraries, values
from autotune.state.values import FEW, is_plain

FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)


def within(members: list[object], levels: int) -> Iterator[object]:
    for member in (m for m in members if not is_plain(m)):
        yield member
        if levels and container_base(member):
            yield from within(values.some_members(member)[: 2 * FEW], levels - 1)
        elif levels and is_users(type(member).__module__):
            yield from within(list(attributes_of(member).values()), levels - 1)


def some_objects_in(table: Any) -> list[object]:
    """Of an array of objects, or of each such column of a data frame."""
    if issubclass(type(table), np.ndarray):
        return values.some_members(np.asarray(table)) if table.dtype == object else []
    return [
        member
        for column in libraries.object_columns_of(table)
        for member in some_objects_in(column)
    ]


def is_a_part(member: object) -> bool:
    """Of the pipeline, where other members are data."""
    kind = type(member)
    runs_code = (*FUNCTIONS, nn.Module, Dataset)
    is_users_part = is_users(kind.__module__) and (callable(member) or hasattr(kind, "__getitem__"))
    has_state = rng.is_generator(member) or io.IOBase in kind.__mro__ or kind.__module__ == "_io"
    is_known = kind in (np.memmap,) or libraries.names_of(kind)[0].startswith(("h5py", "datasets"))
    is_users_part = is_users_part and not container_base(member)
    return issubclass(kind, runs_code) or is_users_part or has_state or is_known


def is_plain_key(key: object) -> bool:
    """Looking any other up would run its `__hash__`."""
    return is_plain(key) or (type(key) is tuple and all(map(is_plain, key)))


def keys_of(container: Any, base: Any) -> object:
    held = values.keys_in_order(container) if base is dict else base.__iter__(container)
    keys = [key if is_plain_key(key) else id(key) for key in held]
    return keys if base is dict else sorted(map(repr, keys))


def value_ids(container: Any) -> list[int]:
    return list(map(id, dict.values(container)))
