"""Finds all that a dataset's reads and a `collate_fn` can use, without running their code.

Of the user's own objects, only the attributes that the reading code names are followed, so a
`collate_fn` that is a method of a model does not reach the weights unless it uses them.
"""

from __future__ import annotations

import argparse
import ctypes
import enum
import io
import itertools
import mmap
import operator
import os
import queue
import socket
import sys
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from autotune.loaders import rng, torch_internals
from autotune.loaders.patches import (
    Slot,
    attribute_slot,
    item_slot,
    original_of,
)
from autotune.loaders.reachable import attributes_of, container_base, is_users, slots_of
from autotune.platform import procfs
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress
from autotune.state import libraries, values
from autotune.state.code_walk import CodeWalk, Use, is_read_as_code
from autotune.state.definitions import probe_of_definitions
from autotune.state.library_settings import (
    reach_of,
    settings_in,
)
from autotune.state.members import (
    FUNCTIONS,
    is_a_part,
    is_plain_key,
    keys_of,
    some_objects_in,
    value_ids,
    within,
)
from autotune.state.probes import Place, Probe, is_within
from autotune.state.reading_code import ReadingCode
from autotune.state.switches import switch_probes
from autotune.state.tables import Table, can_be_table, outline_of
from autotune.state.values import FEW, Content, is_plain

MAX_DEPTH, MAX_OBJECTS = 64, 100_000
MAX_PARTS = 4096  # datasets or functions in one container, that are followed one by one
NESTING = 3  # levels within the members of a long container, at which code is looked for
TABLE_SECONDS = 3e-5  # from this cost of a digest on, rows are recorded where that can be done
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_BUFFERS = (
    *(torch.Tensor, np.ndarray, bytearray, memoryview, mmap.mmap),
    *(ctypes.Array, ctypes.Structure, ctypes.c_int.__mro__[1]),
)
_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class Reads(Protocol):
    """A loader, or a worker's part of one."""

    dataset: Any
    collate_fn: Any


_OTHER_USE = Use()


class ReadWalk:
    """Values under the paths of `shallow` count only by their identity and length. With `whole`,
    no table is left to be checked row by row. `more` are further functions that a worker runs.
    See `Content` for `in_a_fork`."""

    def __init__(
        self,
        reads: Reads,
        shallow: Collection[str] = (),
        whole: bool = False,
        more: Collection[object] = (),
        in_a_fork: bool = False,
    ) -> None:
        self.probes: list[Probe] = []
        self.tables: list[Table] = []
        self.only_indexed: set[str] = set()  # the paths of tables, small ones too
        self.unchecked: dict[str, str] = {}  # by path, why it cannot be
        self.generators: list[rng.Generator] = []  # that objects own
        self.native_draws = ""  # a function that draws from a generator which cannot be read
        self.unseedable = ""  # the path of an object that draws from one which cannot be seeded
        self.containers: dict[str, Any] = {}
        self.buffers: dict[str, object] = {}
        self.handles: dict[str, io.IOBase | socket.socket] = {}
        self.files: list[str] = []  # that objects hold open
        self.services: list[str] = []  # the paths of connections and proxies
        self.functions: list[Slot] = []  # that hold a library's function or class
        self.compiles = False  # with torch.compile, which would trace whatever stands in for a call
        self._in_a_fork = in_a_fork
        self._shallow, self.todo = shallow, deque[Callable[[], None]]()
        self.code = ReadingCode(self.todo.append)
        self._seen: dict[object, object] = {}
        self._uses: dict[int, list[Use]] = {}
        self._digested: list[tuple[Any, Place]] = []
        self._code_walk = CodeWalk(self)
        self.probes += switch_probes()
        for hooks in torch_internals.global_hooks():
            self.queue(hooks, Place("torch's global hooks", False))
        self.queue(reads.dataset, Place("dataset"), Use(attribute_slot(reads, "dataset")))
        self.queue(reads.collate_fn, Place("collate_fn"))
        for function in more:
            self.queue(function, Place("worker_init_fn"))
        while self.todo and len(self._seen) < MAX_OBJECTS:
            with suppress(RuntimeError, LookupError):  # another thread has changed a container
                self.todo.popleft()()
        if self.todo:
            self.unchecked["dataset"] = f"it leads to over {MAX_OBJECTS:,} objects"
        for value, place in self._digested:
            self._probe_content(value, place, whole)
        if any(nn.Parameter in type(v).__mro__ for v in self.buffers.values()):
            self.probes.append(
                Probe(Place("the gradient mode", False), torch.is_grad_enabled, "content")
            )
        self.probes.append(probe_of_definitions(self._code_walk.definitions))
        self.todo.clear()
        self.code.close()
        del self._seen, self._uses, self._digested, self._code_walk

    @property
    def containers_and_buffers(self) -> dict[str, Any]:
        return {**self.containers, **self.buffers}

    def is_new(self, key: object, value: object = None) -> bool:
        is_new, self._seen[key] = key not in self._seen, value
        return is_new

    def queue(
        self, value: object, place: Place, use: Use = _OTHER_USE, is_called: bool = True
    ) -> None:
        if is_plain(value := original_of(value)):
            return self.code.add_template(value) if type(value) is str else None
        uses = self._uses.setdefault(id(value), [])
        uses.append(use)
        if issubclass(type(value), type) and is_users(value.__module__):
            self._code_walk.once_called(value, place, "" if use.depth else use.name)
        if issubclass(type(value), types.ModuleType):
            return self._code_walk.module(value, place.depth, "" if use.depth else use.name)
        if place.depth > MAX_DEPTH:
            self.unchecked[place.path[:60]] = f"it is nested over {MAX_DEPTH} levels deep"
        elif self.is_new(id(value), value):
            self.todo.append(partial(self._visit, value, place, is_called))
            if not is_called:
                self._seen[id(value), "not called"] = True
        elif is_called and self._seen.pop((id(value), "not called"), None):
            self._code_walk.entry_points(type(value), place)
        elif container_base(value) and len(uses) == 2:  # its members have a second way in too
            for member in values.members_of(value)[: 2 * FEW]:
                self.queue(member, place)

    def follow(self, slot: Slot, place: Place, use: Use | None = None) -> None:
        self.probes.append(Probe(place, slot.get, "reference", source=slot))
        value = original_of(slot.get())
        if type(value) in (type, types.BuiltinFunctionType, types.FunctionType):
            self.functions.append(slot)
        self.queue(value, place, use or Use())

    def follow_name(self, slot: Slot, place: Place, name: str, holder: type | None = None) -> None:
        self.follow(slot, place, Use(slot, name, 0, holder))

    def _visit(self, value: Any, place: Place, is_called: bool) -> None:
        kind = type(value)
        self.compiles |= torch_internals.is_compiled(value)
        if rng.is_generator(value):
            if not any(value is other for other in rng.global_generators()):
                self.generators.append(value)
                self._count_spawns(value, place)
        elif issubclass(kind, _BUFFERS):
            self.buffers[place.path] = value
            self._digest_later(value, place)
            if kind in (torch.Tensor, nn.Parameter) and value.is_leaf:
                gradient = partial(self.follow, attribute_slot(value, "grad"), place.inner(".grad"))
                self.code.once_named("grad", gradient, False)
        elif issubclass(kind, SynchronizedBase):
            self.queue(value.get_obj(), place)
        elif libraries.view_of(kind):
            with suppress(Exception):  # it is closed
                self.files += libraries.files_of(value)
            self._digest_later(value, place)
        elif libraries.is_service(kind):
            self.services.append(place.path)
            self.handles |= {place.path: value} if socket.socket in kind.__mro__ else {}
        elif io.IOBase in kind.__mro__ or kind.__module__ == "_io":
            self._handle(value, place)
        elif kind is itertools.count or kind in _ITERATORS:
            position = repr if kind is itertools.count else operator.length_hint
            self.probes.append(Probe(place, partial(position, value), "content"))
        elif issubclass(kind, type):
            if is_users(value.__module__):
                self._code_walk.visit_class(value, place, is_called)
        elif "tqdm.tqdm" in libraries.names_of(kind):
            count = item_slot(attributes_of(value), "n")
            self.code.once_named("n", partial(self.follow, count, place.inner(".n")), False)
        elif issubclass(kind, enum.Enum) and is_users(kind.__module__):
            self._object(value, place, is_called)
            self.queue(attributes_of(value).get("_value_"), place.inner(".value"))
        elif kind is queue.Queue:  # what it holds, without its own counts
            self.follow(item_slot(attributes_of(value), "queue"), place.inner(".queue"))
        elif DataLoader in kind.__mro__:
            for name in ("dataset", "collate_fn", "sampler", "batch_sampler"):
                self.follow(item_slot(attributes_of(value), name), place.inner(f".{name}"))
        elif not (self._code_walk.visit_callable(value, place) or libraries.is_stateless(kind)):
            self._object(value, place, is_called)

    def _count_spawns(self, generator: object, place: Place) -> None:
        """They decide what its next child draws, and are no part of its state."""
        if isinstance(generator, np.random.Generator):
            seeds = getattr(generator.bit_generator, "seed_seq", None)
            count = partial(getattr, seeds, "n_children_spawned", 0)
            self.probes.append(Probe(place.inner(".spawn()"), count, "content"))

    def _handle(self, file: Any, place: Place) -> None:
        with suppress(Exception):  # closed, or in memory
            if place.is_users or file.readable():
                self.handles[place.path] = file
            if file.readable() and (path := procfs.target_of(file.fileno())).startswith("/"):
                self.files.append(path)

    def _object(self, value: Any, place: Place, is_called: bool) -> None:
        kind, attributes = type(value), attributes_of(value)
        is_own = is_read_as_code(kind, place)
        if base := container_base(value):
            self._container(value, base, place)
        elif issubclass(kind, threading.local):
            attributes, is_own = threading.local.__getattribute__(value, "__dict__"), True
        elif values.has_hidden_state(kind) and not issubclass(kind, _NAMESPACES):
            if not libraries.is_immutable(kind):
                self._digest_later(value, place)
            if not is_own:
                return
        elif libraries.is_immutable(kind):
            return
        if is_own or callable(value):
            self._code_walk.library_settings(kind, place)
            # Its code may look into the user's objects, which `self.code` knows nothing of.
            for name, held in list(attributes.items()) if reach_of(kind).names else ():
                if issubclass(type(held), _NAMESPACES) or is_users(type(held).__module__):
                    path = place.inner(f".{name}").path
                    self._code_walk.watch(settings_in(held, path, reach_of(kind).names), place)
        if is_own:
            place = place._replace(is_users=True)
            self._code_walk.definitions.append(partial(type, value))
            self._code_walk.visit_class(kind, place, is_called)
        elif not issubclass(kind, _NAMESPACES):
            place = place._replace(is_users=False)
            for base in kind.__mro__[:-1]:
                self._code_walk.generators_beside(vars(base), place, id(base))
                self._code_walk.generators_beside(
                    attributes_of(sys.modules.get(base.__module__)), place
                )
        if issubclass(kind, TensorDataset) and kind.__getitem__ is TensorDataset.__getitem__:
            self._tensors(attributes, place)
        spaces = torch_internals.module_namespaces(attributes) if nn.Module in kind.__mro__ else []
        has_attributes = kind.__dictoffset__ or issubclass(kind, threading.local)
        is_filtered = is_own or issubclass(kind, _NAMESPACES)
        for space in (attributes, *spaces) if has_attributes else ():
            is_weights = space is not attributes  # such as a norm's running mean
            self.namespace(
                space, place._replace(is_users=True) if is_weights else place, is_filtered, kind
            )
        for name, member in slots_of(kind).items():
            slot = Slot(partial(values.slot_value, member, value), partial(member.__set__, value))
            follow = partial(self.follow, slot, place.inner(f".{name}"))
            self.code.once_named(name, follow) if is_filtered else follow()

    def _tensors(self, attributes: dict[str, Any], place: Place) -> None:
        """`TensorDataset` indexes each of them, which its code does not show."""
        if type(tensors := attributes.get("tensors")) is not tuple:
            return
        self.is_new((id(attributes), "tensors"))

        def put(number: int, new: object) -> None:
            now = attributes["tensors"]
            attributes["tensors"] = (*now[:number], new, *now[number + 1 :])

        self.probes.append(
            Probe(place.inner(".tensors"), lambda: len(attributes["tensors"]), "length")
        )
        for number in range(len(tensors)):
            slot = Slot(lambda number=number: attributes["tensors"][number], partial(put, number))  # type: ignore[misc]
            self.follow(slot, place.inner(f".tensors[{number}]"), Use(slot, depth=1))

    def namespace(
        self,
        space: dict[str, object],
        place: Place,
        is_filtered: bool = True,
        holder: type | None = None,
        is_data: bool = True,
    ) -> None:
        """`is_data`: any of its names may be a computed one."""
        self.probes.append(Probe(place, space.__len__, "attributes", source=space))
        for name in list(space):
            if type(name) is not str or name.startswith("__") and name != "__wrapped__":  # noqa: RUF021
                continue
            slot, inner = item_slot(space, name), place.inner(f".{name}")
            if not is_filtered:
                # A library also notes which warnings it has given, as a tokenizer does in `pad`.
                if not ("hook" in name or "warnings" in name) or name in self.code.names:
                    self.follow(slot, inner)
            elif (id(space), name) not in self._seen:
                follow = partial(self._follow_once, (id(space), name), slot, inner, holder)
                self.code.once_named(name, follow, is_data)

    def _follow_once(self, key: tuple[int, str], slot: Slot, place: Place, holder: Any) -> None:
        if self.is_new((*key, holder)):
            self.follow_name(slot, place, key[1], holder)

    def _container(self, value: Any, base: Any, place: Place) -> None:
        length = base.__len__(value)
        if base not in (tuple, frozenset):
            self.containers[place.path] = value
            self.probes.append(Probe(place, partial(base.__len__, value), "length"))
        if issubclass(type(value), defaultdict):
            self.follow(attribute_slot(value, "default_factory"), place.inner(".default_factory"))
        if is_within(place.path, self._shallow) and length > FEW:
            return
        some = values.some_members(value) if length > FEW else []
        if length > FEW and not (length <= MAX_PARTS and any(map(is_a_part, some))):
            self._code_among(some, place)
            return self._digest_later(value, place)
        if base in (dict, set):  # a replaced key leaves the length as it was
            keys = partial(keys_of, value, base)
            self.probes.append(Probe(place.inner("{}"), keys, "content"))
        outer = self._uses[id(value)][0]
        if len(self._uses[id(value)]) > 1:
            outer = Use()
        members = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        for key, member in list(members):
            inner = place.inner(f"[{key!r:.40}]" if is_plain(key) else f"[{type(key).__name__}]")
            if base in (tuple, frozenset, set) or not is_plain_key(key):
                self.queue(member, inner)
            else:
                slot = item_slot(value, key, base)
                self.follow(
                    slot,
                    inner,
                    outer._replace(slot=slot, depth=outer.depth + 1) if outer.name else None,
                )
        if base is dict and not all(map(is_plain_key, dict.keys(value))):
            self.probes.append(Probe(place, partial(value_ids, value), "addresses"))

    def _code_among(self, members: list[object], place: Place) -> None:
        """Of a container whose data is digested."""
        for member in itertools.islice(within(members, NESTING), MAX_PARTS):
            if type(member) in FUNCTIONS:
                self.queue(member, place)
            elif is_users(type(member).__module__):
                self._code_walk.visit_class(type(member), place, True)

    def _digest_later(self, value: object, place: Place) -> None:
        """Once all the code is known, which decides how."""
        self._code_among(some_objects_in(value), place)
        if not is_within(place.path, self._shallow):
            self._digested.append((value, place))

    def _probe_content(self, value: Any, place: Place, whole: bool) -> None:
        is_shared = issubclass(type(value), _BUFFERS) and values.is_shared(value)
        try:
            seconds = values.seconds_to_digest(value)
            if libraries.draws_unseedably(value, self.code.names):
                self.unseedable = place.path
        except Exception as error:
            raise_if_from_a_handler()
            why = str(error) if type(error) is ValueError else "its state cannot be read"
            self.unchecked[place.path] = f"it is a {type(value).__name__}, and {why}"
            return
        if is_shared and isinstance(value, torch.Tensor):  # it may be given other memory
            self.probes.append(Probe(place, value.data_ptr, "addresses"))
        uses = self._uses[id(value)]
        is_large = seconds > TABLE_SECONDS
        if can_be_table(value) and all(self._only_indexes(use, value) for use in uses):
            self.only_indexed.add(place.path)
        if is_large and not whole and place.path in self.only_indexed:
            self.tables.append(Table(value, place.path, [use.slot for use in uses if use.slot]))
            self.probes.append(Probe(place, partial(outline_of, value), "content"))
            if type(value) is torch.Tensor:  # its rows are read through a view
                self.probes.append(Probe(place, value.data_ptr, "addresses"))
        elif is_large and (file := _mapped_file(value)):
            self.files.append(file)
        else:
            self.probes.append(
                Probe(place, Content(value, self._in_a_fork), "content", is_shared, seconds, value)
            )

    def _only_indexes(self, use: Use, table: object) -> bool:
        if use.slot and not use.name:
            return not use.depth or "tensors" not in self.code.users_names
        kind = None if use.depth else type(table)
        return bool(use.slot) and self.code.subscripts_of(use.name, use.holder, kind) > use.depth


def _mapped_file(value: Any) -> str | None:
    """Of an array that this process can only read."""
    is_read_only = type(value) is np.memmap and value.mode == "r" and value.filename
    return os.fspath(value.filename) if is_read_only else None
