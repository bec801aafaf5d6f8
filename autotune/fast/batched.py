"""Indexes in-memory tensors once a batch.

The read is given a stand-in for its index. It qualifies only if all that it does with it is to
index tensors, and it returns those rows: then the batch is the same by construction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from autotune.state.values import as_array, tensor_of

CASTS = ("float", "double", "half", "long", "int", "bool", "clone")


class NotBatchable(Exception):
    pass


def _refuse(*_: object) -> Any:
    raise NotBatchable


class _Opaque:
    __bool__ = __eq__ = __hash__ = __repr__ = __format__ = _refuse


class _Index(_Opaque):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Sequence[Any] = (), named: object = None
    ) -> _Rows:
        if function.__name__ != "__getitem__" or type(tensor := arguments[0]) is not torch.Tensor:
            raise NotBatchable
        key = arguments[1] if type(arguments[1]) is tuple else (arguments[1],)
        is_plain = tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad
        if not is_plain or tensor.dtype is torch.bfloat16 or type(key[0]) is not _Index:
            raise NotBatchable
        if not all(type(other) in (slice, int, type(...)) for other in key[1:]):
            raise NotBatchable
        return _Rows(tensor[(slice(None), *key[1:])], ())


class _Rows(_Opaque):
    __class__ = property(_refuse)  # isinstance asks for it

    def __init__(self, tensor: torch.Tensor, casts: tuple[str, ...]) -> None:
        self._tensor, self._casts = tensor, casts

    def __getattr__(self, name: str) -> Callable[[], _Rows]:
        return (lambda: _Rows(self._tensor, (*self._casts, name))) if name in CASTS else _refuse()


def read_batch(dataset: Any, indices: Sequence[int]) -> object:
    """As the default collate_fn would give it. Raises if the read does not qualify."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if hasattr(dataset, "__getitems__") or not hasattr(indices[0], "__index__"):
        raise NotBatchable
    rows = np.fromiter(indices, np.int64, len(indices))
    return _gather(dataset[_Index()], rows)


def _gather(sample: Any, rows: np.ndarray) -> object:
    kind = type(sample)
    if kind is _Rows:
        # NumPy's gather takes one core. torch's would wake its threads for some microseconds.
        batch = tensor_of(np.ascontiguousarray(_take(as_array(sample._tensor), rows)))
        for name in sample._casts:
            batch = getattr(batch, name)()
        return batch
    if kind is dict:
        return {key: _gather(member, rows) for key, member in sample.items()}
    if kind in (tuple, list):
        return [_gather(member, rows) for member in sample]
    raise NotBatchable


def _take(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`take` is the faster, but would first copy a table that has gaps."""
    return table.take(rows, axis=0) if table.flags.c_contiguous else table[rows]
