"""Stands for the result of a transform that has not run yet.

A read gets a `Deferred` from its pipeline, and puts it in the sample. Whatever it does with it is
either noted, to be done later, or refused. Unpickling does what was noted, in the same order, so a
record that is loaded is a finished sample.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from autotune.loaders.batches import leaves
from autotune.loaders.torch_internals import is_plain_tensor
from autotune.state.values import digest

_OPERATORS = ("getitem", "setitem", "add", "sub", "mul", "truediv")
_IN_PLACE = ("iadd", "isub", "imul", "itruediv")
WATCHED_BYTES = 2**18  # of an argument, up to which a transform's write to it is noticed
_REFUSED = "bool len contains index int float eq ne lt le gt ge hash repr str format setattr"


class NeedsTheResult(BaseException):
    """Not an Exception, which the read might catch."""


class Notes(list["Deferred"]):
    """Of one read."""

    needs_the_result = False

    def defer(self, step: int | str, *arguments: object, parts: int = 0) -> Deferred:
        """`step` is the number of a pipeline's rest, or the name of an operation."""
        deferred = object.__new__(Deferred)
        object.__setattr__(deferred, "_noted", (self, step, arguments, parts))
        self.append(deferred)
        return deferred


class Deferred:
    __slots__ = ("_noted",)
    _noted: tuple[Notes, int | str, tuple[object, ...], int]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _carry_out, self._noted[1:3]

    def __getattr__(self, name: str) -> Deferred:
        return (
            _refuse(self) if name.startswith("__") else self._noted[0].defer("getattr", self, name)
        )

    def __call__(self, *arguments: object, **named: object) -> Deferred:
        return self._noted[0].defer("call", self, arguments, named)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Sequence[Any] = (), named: Any = None
    ) -> Deferred:
        members = (m for a in arguments for m in (a if type(a) in (list, tuple) else [a]))
        first = next(member for member in members if type(member) is Deferred)
        return first._noted[0].defer("call", function, arguments, named or {})

    def __array_function__(
        self, function: Any, types: object, arguments: Any, named: Any
    ) -> Deferred:
        return self._noted[0].defer("call", function, arguments, named)

    def __iter__(self) -> Iterator[Deferred]:
        """A pipeline that takes several values gives as many."""
        notes, *_, count = self._noted
        parts = notes.defer("unpack", self, count) if count > 1 else _refuse(self)
        return iter([notes.defer("getitem", parts, number) for number in range(count)])

    @property  # type: ignore[misc]
    def __class__(self) -> NoReturn:  # type: ignore[override]
        _refuse(self)  # isinstance asks for it


def _refuse(deferred: Deferred, *_: object) -> NoReturn:
    deferred._noted[0].needs_the_result = True
    raise NeedsTheResult


def _noting(name: str, is_reflected: bool = False) -> Callable[..., Deferred]:
    if is_reflected:
        return lambda self, other: self._noted[0].defer(name, other, self)
    return lambda self, *others: self._noted[0].defer(name, self, *others)


for _name in (*_OPERATORS, *_IN_PLACE):
    setattr(Deferred, f"__{_name}__", _noting(_name))
for _name in _OPERATORS[2:]:
    setattr(Deferred, f"__r{_name}__", _noting(_name, is_reflected=True))
for _name in _REFUSED.split():
    setattr(Deferred, f"__{_name}__", _refuse)


def _unpack(values: Any, count: int) -> list[object]:
    if len(parts := list(values)) != count:
        raise ValueError(f"expected {count} values")
    return parts


_OPERATIONS: dict[str, Callable[..., object]] = {
    **{name: getattr(operator, name) for name in (*_OPERATORS, *_IN_PLACE)},
    "getattr": getattr,
    "torch": lambda name, arguments, named: getattr(torch, name)(*arguments, **named),
    "call": lambda function, arguments, named: function(*arguments, **named),
    "unpack": _unpack,
}


class _Loading(threading.local):
    rests: Sequence[Callable[..., object]] | None = None  # None: only list what was noted


loading = _Loading()


def _is_watched(leaf: Any) -> bool:
    return (type(leaf) is np.ndarray or is_plain_tensor(leaf)) and leaf.nbytes <= WATCHED_BYTES


def _carry_out(step: int | str, arguments: tuple[Any, ...]) -> object:
    if loading.rests is None:
        return [step, *arguments]
    if isinstance(step, str):
        return _OPERATIONS[step](*arguments)
    given = [*arguments[0], *arguments[1].values()]
    labels = given if len(given) > 1 or dict in map(type, given) else []  # beside the image
    watched = [leaf for _, leaf in leaves(labels[1:] or labels) if _is_watched(leaf)]
    watched += [value for value in labels if type(value) is list]
    before = list(map(digest, watched))
    result = loading.rests[step](*arguments[0], **arguments[1])
    if before != list(map(digest, watched)):  # the read has gone on with them as they were
        raise ValueError("a transform wrote to its argument")
    if result is None:  # the one thing that a read can test a `Deferred` for
        raise ValueError("a transform gave None")
    return result
