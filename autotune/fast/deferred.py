"""Stands for the result of a transform that has not run yet.

A read gets a `Deferred` from its pipeline, and puts it in the sample. Whatever it does with it is
either noted, to be done later, or refused. Unpickling does what was noted, in the same order, so a
record that is loaded is a finished sample.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from autotune.fast import pixels
from autotune.loaders.batches import leaves
from autotune.loaders.torch_internals import is_plain_tensor
from autotune.state.libraries import names_of
from autotune.state.values import digest, is_plain

_OPERATORS = ("getitem", "setitem", "add", "sub", "mul", "truediv")
_IN_PLACE = ("iadd", "isub", "imul", "itruediv")
LABEL_BYTES = 2**18  # at most
LEVELS = 4  # of containers, within which a write to an argument is noticed
_REFUSED = "bool len contains index int float eq ne lt le gt ge hash repr str format setattr"


class NeedsTheResult(BaseException):
    """Not an Exception, which the read might catch."""


class WroteToAnArgument(ValueError):
    def __init__(self) -> None:
        super().__init__("a transform wrote to its argument")


class Notes(list["Deferred"]):
    """Of one read."""

    def __init__(self) -> None:
        self.needs_the_result = False
        self._given: list[tuple[object, object]] = []  # to each pipeline, with its stamp then

    def note_arguments(self, arguments: object) -> None:
        self._given.append((arguments, stamp_of(arguments)))

    def were_arguments_written(self) -> bool:
        """After the call, which would then see that write."""
        return any(stamp_of(arguments) != stamp for arguments, stamp in self._given)

    def clear(self) -> None:
        super().clear()
        self._given.clear()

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
    may_draw_on_images = is_in_place = False  # see `Cut`


loading = _Loading()


def stamp_of(value: Any, with_images: bool = True, levels: int = LEVELS) -> object:
    """Differs once it has been written to. It may hold a `Deferred`."""
    kind = type(value)
    if is_plain(value):
        return value
    if kind in (list, tuple, dict) and levels:
        members = [*value, *value.values()] if kind is dict else value
        if all(map(is_plain, members)):
            return tuple(members)
        return [stamp_of(member, with_images, levels - 1) for member in members]
    if issubclass(kind, np.ndarray | torch.Tensor):
        return digest(value)
    if with_images and "PIL.Image" in names_of(kind) and pixels.is_loaded(value):
        is_direct = value.mode in pixels.PIXEL_BYTES and pixels.work_here()
        return digest(pixels.view_of(value) if is_direct else value)
    return id(value)


def _may_be_a_label(leaf: Any) -> bool:
    is_array = type(leaf) is np.ndarray or is_plain_tensor(leaf)
    return type(leaf) is list or (is_array and leaf.nbytes <= LABEL_BYTES)


def _carry_out(step: int | str, arguments: tuple[Any, ...]) -> object:
    if loading.rests is None:
        return [step, *arguments]
    if isinstance(step, str):
        return _OPERATIONS[step](*arguments)
    given = [*arguments[0], *arguments[1].values()]
    watched = [leaf for _, leaf in leaves(given)] + [one for one in given if type(one) is list]
    if loading.is_in_place:
        watched = [one for one in watched if one is not next(iter(given)) and _may_be_a_label(one)]
    stamps = partial(stamp_of, watched, loading.may_draw_on_images)
    before = stamps()
    result = loading.rests[step](*arguments[0], **arguments[1])
    if before != stamps():  # the read has gone on with them as they were
        raise WroteToAnArgument
    if result is None:  # the one thing that a read can test a `Deferred` for
        raise ValueError("a transform gave None")
    return result
