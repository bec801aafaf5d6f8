"""Finds the state that a dataset's reads and a `collate_fn` can use, without running their code.

Of the user's own objects, only the attributes that the reading code names are followed, so a
`collate_fn` that is a method of a model does not reach the weights unless it uses them.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import io
import itertools
import logging
import mmap
import operator
import os
import queue
import random
import socket
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from autotune.loaders import rng, torch_internals
from autotune.loaders.contents import SMALL_BYTES, content_of, is_ordinary, is_plain, is_shared
from autotune.loaders.reachable import attributes_of, container_base, is_users, slots_of

MAX_DEPTH = 10
WHOLE_MEMBERS = 1024  # in all, of longer containers in which any replaced member is noticed
_ENTRY_POINTS = "__getitem__ __getitems__ __iter__ __next__ __call__ __getattr__ forward".split()  # noqa: SIM905
_DYNAMIC = frozenset({"getattr", "vars", "__dict__"})  # code that may use any attribute
_OPAQUE = (logging.Logger, logging.Handler, threading.Thread, DataLoader)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_BUFFERS = (
    *(torch.Tensor, np.ndarray, bytearray, memoryview, mmap.mmap),
    *(ctypes.Array, ctypes.Structure, ctypes.c_int.__mro__[1]),
)
_CLASS_GENERATORS = {np.random.RandomState, np.random.Generator, random.Random, torch.Generator}
_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class Place(NamedTuple):
    path: str
    is_users: bool  # False inside a library's object, whose bookkeeping is its own affair
    depth: int = 0

    def inner(self, step: str) -> Place:
        return Place(f"{self.path}{step}".lstrip("."), self.is_users, self.depth + 1)


class Probe(NamedTuple):
    place: Place
    read: Callable[[], object]
    kind: str  # "reference", compared by identity; or "content", "length", "members", "attributes"
    is_shared: bool = False  # in memory that forked processes share


class Reads(Protocol):
    """A loader, or a worker's part of one."""

    dataset: Any
    collate_fn: Any


class Reach(NamedTuple):
    probes: int  # the nearest first
    width: int  # members of a container; of a longer one, only the ends are followed


class ReadWalk:
    """`rows` gives, by a table's length, positions to follow in addition to its ends."""

    def __init__(self, loader: Reads, reach: Reach, rows: Mapping[int, Sequence[int]]) -> None:
        self.probes: list[Probe] = []
        self.generators: list[rng.Generator] = []  # that objects own
        self.tables: dict[str, Any] = {}  # long lists, dicts and arrays
        self.namespaces: dict[int, dict[str, object]] = {}  # by the id of their probe
        self.containers: dict[str, Any] = {}
        self.buffers: dict[str, object] = {}
        self.foreign_tables: dict[str, object] = {}  # of libraries, such as a data frame
        self.entered: set[int] = set()  # the ids of objects whose attributes are followed
        self.handles: dict[str, io.IOBase | socket.socket] = {}
        self.codes: set[types.CodeType] = set()
        self.names: set[str] = set()  # in all reading code
        self.users_names: set[str] = set()  # in the user's part of it
        self._width, self._rows, self._seen = reach.width, rows, dict[object, object]()
        self._members_left = WHOLE_MEMBERS
        self._todo: deque[Callable[[], None]] = deque()
        self._unnamed: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._unnamed_data: list[str] = []
        self._add_names(_ENTRY_POINTS)
        self.probes.append(
            Probe(Place("the default dtype", False), torch.get_default_dtype, "content")
        )
        self._queue(loader.dataset, Place("dataset", True))
        self._queue(loader.collate_fn, Place("collate_fn", True))
        while self._todo and max(len(self.probes), len(self._seen) / 20) < reach.probes:
            with suppress(Exception):  # another thread may change what is being walked
                self._todo.popleft()()
        self._todo.clear()
        self._unnamed.clear()
        self._seen.clear()

    def _add_names(self, names: Sequence[str]) -> None:
        for name in names:
            self.names.add(name)
            self._todo.extend(self._unnamed.pop(name, ()))

    def _once_named(self, name: str, action: Callable[[], None], is_data: bool = True) -> None:
        if name in self.names or (is_data and self.users_names & _DYNAMIC):
            self._todo.append(action)
        else:
            self._unnamed[name].append(action)
            self._unnamed_data += [name] if is_data else []

    def _queue(self, value: object, place: Place, is_called: bool = True) -> None:
        if not is_plain(value) and place.depth <= MAX_DEPTH and id(value) not in self._seen:
            self._seen[id(value)] = value
            self._todo.append(partial(self._visit, value, place, is_called))

    def _follow(self, read: Callable[[], object], place: Place) -> None:
        self.probes.append(Probe(place, read, "reference"))
        self._queue(read(), place)

    def _visit(self, value: Any, place: Place, is_called: bool) -> None:
        kind = type(value)
        if rng.is_generator(value):
            if not any(value is other for other in rng.global_generators()):
                self.generators.append(value)
        elif issubclass(kind, _BUFFERS):
            self.buffers[place.path] = value
            self._buffer(value, place)
        elif issubclass(kind, SynchronizedBase):
            self._buffer(value.get_obj(), place)
        elif io.IOBase in kind.__mro__ or kind.__module__ == "_io" or socket.socket in kind.__mro__:
            if place.is_users or socket.socket in kind.__mro__ or value.readable():
                self.handles[place.path] = value
        elif kind is itertools.count or kind in _ITERATORS:
            position = repr if kind is itertools.count else operator.length_hint
            self.probes.append(Probe(place, partial(position, value), "content"))
        elif issubclass(kind, queue.Queue):
            self._queue(attributes_of(value).get("queue"), place)
        elif kind is types.FunctionType:
            self._function(value, place)
        elif kind is types.MethodType:
            self._read_code(value.__func__, place)
            self._queue(value.__self__, place._replace(depth=place.depth + 1), is_called=False)
        elif kind is types.BuiltinMethodType:
            self._queue(value.__self__, place)
        elif issubclass(kind, functools.partial):
            for member in (value.func, *value.args, *value.keywords.values()):
                self._queue(member, place.inner(f".{type(member).__name__}"))
        elif issubclass(kind, types.ModuleType):
            if is_users(name := attributes_of(value).get("__name__")):
                self._namespace(attributes_of(value), Place(str(name), True, place.depth))
        elif issubclass(kind, type):
            if is_users(value.__module__):
                self._class(value, place, is_called)
        elif not issubclass(kind, _OPAQUE):
            self._object(value, place, is_called)

    def _buffer(self, value: Any, place: Place) -> None:
        if issubclass(type(value), np.ndarray):
            if not value.flags.writeable:
                return
            if value.nbytes > SMALL_BYTES and value.ndim:
                self.tables[place.path] = array = np.asarray(value)
                for row in self._rows.get(len(array), ()):
                    read = partial(content_of, array[row : row + 1])
                    self.probes.append(Probe(place.inner(f"[{row}]"), read, "content"))
        elif type(value) is torch.Tensor and is_ordinary(value) and value.nbytes > SMALL_BYTES:
            self.tables[place.path] = value
        content_of(value)  # one that cannot be read gets no probe
        self.probes.append(Probe(place, partial(content_of, value), "content", is_shared(value)))

    def _function(self, function: types.FunctionType, place: Place) -> None:
        if is_users(function.__globals__.get("__name__")):
            return self._read_code(function, place)
        for cell in function.__closure__ or ():  # a library's wrapper may hold the user's function
            self._queue(_cell_value(cell), Place(place.path, False, place.depth + 1))

    def _read_code(self, function: Any, place: Place) -> None:
        if type(function) is not types.FunctionType:
            return self._queue(function, place)
        code, is_own = function.__code__, is_users(function.__globals__.get("__name__"))
        names, strings = _words_in(code)
        self._add_names(names)
        self.codes.add(code)
        if not is_own:
            return self._function(function, place)
        self._add_names(strings)
        self.users_names.update(names)
        if _DYNAMIC.intersection(names):
            self._add_names(self._unnamed_data)
        top = Place("", True, place.depth)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(partial(_cell_value, cell), top.inner(name))
        for name in names:
            key = (id(function.__globals__), name)
            if name in function.__globals__ and key not in self._seen:
                self._seen[key] = None
                self._global(function.__globals__, name, top.inner(name))
        for number, default in enumerate(function.__defaults__ or ()):
            self._queue(default, top.inner(f"{code.co_name}(default {number})"))
        if own := attributes_of(function):
            self._namespace(own, top.inner(code.co_name))
        for variable in strings if {"environ", "getenv"}.intersection(names) else ():
            read = partial(os.environ.get, variable)
            self.probes.append(Probe(top.inner(f"os.environ[{variable!r}]"), read, "content"))

    def _global(self, namespace: dict[str, object], name: str, place: Place) -> None:
        if issubclass(type(namespace[name]), types.ModuleType):
            self._queue(namespace[name], place)
        else:
            self._follow(partial(namespace.get, name), place)

    def _class(self, kind: type, place: Place, is_called: bool) -> None:
        for base in kind.__mro__[:-1]:
            if (key := (id(base), "class")) in self._seen:
                continue
            self._seen[key] = base
            own = Place(base.__name__, True, place.depth) if is_users(base.__module__) else None
            for name, member in vars(base).items():
                kind = type(member)
                function = member.fget if kind is property else member
                function = member.__func__ if kind in (staticmethod, classmethod) else function
                if type(function) is types.FunctionType:
                    if is_called or name not in _ENTRY_POINTS:
                        self._once_named(name, partial(self._read_code, function, place), False)
                elif own and not name.startswith(("__", "_abc")):
                    read = partial(vars(base).get, name)
                    self._once_named(name, partial(self._follow, read, own.inner(f".{name}")))

    def _object(self, value: Any, place: Place, is_called: bool) -> None:
        kind, attributes = type(value), attributes_of(value)
        is_own = is_users(kind.__module__) or place.depth == 0 or Dataset in kind.__mro__
        if base := container_base(value):
            self._container(value, base, place)
        elif not is_own and hasattr(kind, "__setitem__") and not callable(value):
            self.foreign_tables[place.path] = value
        else:
            self.entered.add(id(value))
        for generator in () if is_own else _generators_of_class(kind):
            self._queue(generator, place)
        if is_own:
            place = place._replace(is_users=True)
            self._class(kind, place, is_called)
        elif not issubclass(kind, _NAMESPACES):
            place = place._replace(is_users=False)
        is_filtered = is_own or issubclass(kind, _NAMESPACES)
        spaces = torch_internals.module_namespaces(attributes) if nn.Module in kind.__mro__ else []
        if is_filtered and kind.__dictoffset__:
            self._namespace(attributes, place)
        for space in spaces if is_filtered else ():
            self._namespace(space, place)
        for space in () if is_filtered else (attributes, *spaces):
            for name, member in list(space.items()):
                if not str(name).startswith("_") or name == "__wrapped__":
                    self._follow(partial(space.get, name), place.inner(f".{name}"))
                elif rng.is_generator(member):
                    self._queue(member, place)
        for name, slot in slots_of(kind).items():
            follow = partial(
                self._follow, partial(_slot_value, slot, value), place.inner(f".{name}")
            )
            self._once_named(name, follow)

    def _namespace(self, attributes: dict[str, object], place: Place) -> None:
        self.probes.append(Probe(place, attributes.__len__, "attributes"))
        self.namespaces[id(self.probes[-1])] = attributes
        for name in list(attributes):
            if type(name) is str and not name.startswith("__"):
                follow = partial(
                    self._follow, partial(attributes.get, name), place.inner(f".{name}")
                )
                self._once_named(name, follow)

    def _container(self, value: Any, base: Any, place: Place) -> None:
        length, width = base.__len__(value), self._width
        if base in (tuple, frozenset):
            for number, member in enumerate(itertools.islice(base.__iter__(value), width)):
                self._queue(member, place.inner(f"[{number}]"))
            return
        self.containers[place.path] = value
        self.probes.append(Probe(place, partial(base.__len__, value), "length"))
        if base is set:
            if length <= width:
                self.probes.append(Probe(place.inner("{}"), partial(set.copy, value), "content"))
            return
        keys: list[Any]
        if base is dict:
            keys = list(itertools.islice(dict.keys(value), width if length <= width else 2))
        else:
            keys = list(range(length)) if length <= width else [0, -1]
        if length > width and base is not deque:
            self.tables[place.path] = value
            keys += self._rows.get(length, ())
            if length <= self._members_left:
                self._members_left -= length
                self.probes.append(Probe(place, partial(_member_ids, value, base), "members"))
        get = dict.get if base is dict else base.__getitem__
        for key in filter(is_plain, keys):
            self._follow(partial(get, value, key), place.inner(f"[{key!r:.40}]"))


@functools.lru_cache(maxsize=4096)
def _words_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Its names, and its strings that could be names, with those of the code inside it."""
    names = list(code.co_names)
    strings = [c for c in code.co_consts if type(c) is str and c.isidentifier()]
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            names += _words_in(inner)[0]
            strings += _words_in(inner)[1]
    return tuple(dict.fromkeys(names)), tuple(dict.fromkeys(strings))


def _generators_of_class(kind: type) -> list[object]:
    """Some libraries keep one for all their transforms."""
    members = (member for base in kind.__mro__[:-1] for member in vars(base).values())
    return [member for member in members if type(member) in _CLASS_GENERATORS]


def _member_ids(container: Any, base: Any) -> tuple[int, ...]:
    return tuple(map(id, dict.values(container) if base is dict else list.__iter__(container)))


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _slot_value(slot: types.MemberDescriptorType, holder: object) -> object:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return None
