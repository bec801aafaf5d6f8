"""Finds all that a dataset's reads and a `collate_fn` can use, without running their code.

Of the user's own objects, only the attributes that the reading code names are followed, so a
`collate_fn` that is a method of a model does not reach the weights unless it uses them.
"""

from __future__ import annotations

import argparse
import builtins
import ctypes
import functools
import gc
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
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from autotune.loaders import rng, torch_internals
from autotune.loaders.patches import (
    Slot,
    attribute_slot,
    class_slot,
    global_slot,
    item_slot,
    library_slot,
    original_of,
)
from autotune.loaders.reachable import attributes_of, container_base, is_users, slots_of
from autotune.platform import procfs
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress
from autotune.state import libraries, values
from autotune.state.definitions import function_in, imported, probe_of_definitions
from autotune.state.library_settings import (
    Named,
    is_a_setting,
    leading_to_settings,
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
from autotune.state.reading_code import CONSTRUCTORS, ENTRY_POINTS, EVALUATES, ReadingCode
from autotune.state.switches import switch_probes
from autotune.state.tables import Table, can_be_table, outline_of
from autotune.state.values import FEW, Content, cell_value, is_plain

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
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()))
_DRAWS = frozenset(libraries.DRAWS)


class Reads(Protocol):
    """A loader, or a worker's part of one."""

    dataset: Any
    collate_fn: Any


class _Use(NamedTuple):
    """One way in which the code gets at a value: through `name` and `depth` subscripts."""

    slot: Slot | None = None  # None: nothing can take the value's place there
    name: str = ""  # empty where torch itself only indexes it
    depth: int = 0
    holder: type | None = None  # the class of the object whose attribute `name` is


_OTHER_USE = _Use()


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
        self._shallow, self._todo = shallow, deque[Callable[[], None]]()
        self.code = ReadingCode(self._todo.append)
        self._seen: dict[object, object] = {}
        self._uses: dict[int, list[_Use]] = {}
        self._digested: list[tuple[Any, Place]] = []
        self._definitions: list[Callable[[], object]] = []  # of the user's code and classes
        self.probes += switch_probes()
        for hooks in torch_internals.global_hooks():
            self._queue(hooks, Place("torch's global hooks", False))
        self._queue(reads.dataset, Place("dataset"), _Use(attribute_slot(reads, "dataset")))
        self._queue(reads.collate_fn, Place("collate_fn"))
        for function in more:
            self._queue(function, Place("worker_init_fn"))
        while self._todo and len(self._seen) < MAX_OBJECTS:
            with suppress(RuntimeError, LookupError):  # another thread has changed a container
                self._todo.popleft()()
        if self._todo:
            self.unchecked["dataset"] = f"it leads to over {MAX_OBJECTS:,} objects"
        for value, place in self._digested:
            self._probe_content(value, place, whole)
        if any(nn.Parameter in type(v).__mro__ for v in self.buffers.values()):
            self.probes.append(
                Probe(Place("the gradient mode", False), torch.is_grad_enabled, "content")
            )
        self.probes.append(probe_of_definitions(self._definitions))
        self._todo.clear()
        self.code.close()
        del self._seen, self._uses, self._digested

    def _is_new(self, key: object, value: object = None) -> bool:
        is_new, self._seen[key] = key not in self._seen, value
        return is_new

    def _queue(
        self, value: object, place: Place, use: _Use = _OTHER_USE, is_called: bool = True
    ) -> None:
        if is_plain(value := original_of(value)):
            return self.code.add_template(value) if type(value) is str else None
        uses = self._uses.setdefault(id(value), [])
        uses.append(use)
        if issubclass(type(value), type) and is_users(value.__module__):
            self._once_called(value, place, "" if use.depth else use.name)
        if issubclass(type(value), types.ModuleType):
            return self._module(value, place.depth, "" if use.depth else use.name)
        if place.depth > MAX_DEPTH:
            self.unchecked[place.path[:60]] = f"it is nested over {MAX_DEPTH} levels deep"
        elif self._is_new(id(value), value):
            self._todo.append(partial(self._visit, value, place, is_called))
            if not is_called:
                self._seen[id(value), "not called"] = True
        elif is_called and self._seen.pop((id(value), "not called"), None):
            self._entry_points(type(value), place)
        elif container_base(value) and len(uses) == 2:  # its members have a second way in too
            for member in values.members_of(value)[: 2 * FEW]:
                self._queue(member, place)

    def _follow(self, slot: Slot, place: Place, use: _Use | None = None) -> None:
        self.probes.append(Probe(place, slot.get, "reference", source=slot))
        value = original_of(slot.get())
        if type(value) in (type, types.BuiltinFunctionType, types.FunctionType):
            self.functions.append(slot)
        self._queue(value, place, use or _Use())

    def _follow_name(self, slot: Slot, place: Place, name: str, holder: type | None = None) -> None:
        self._follow(slot, place, _Use(slot, name, 0, holder))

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
        elif issubclass(kind, SynchronizedBase):
            self._queue(value.get_obj(), place)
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
                self._class(value, place, is_called)
        elif "tqdm.tqdm" in libraries.names_of(kind):
            count = item_slot(attributes_of(value), "n")
            self.code.once_named("n", partial(self._follow, count, place.inner(".n")), False)
        elif kind is queue.Queue:  # what it holds, without its own counts
            self._follow(item_slot(attributes_of(value), "queue"), place.inner(".queue"))
        elif DataLoader in kind.__mro__:
            for name in ("dataset", "collate_fn", "sampler", "batch_sampler"):
                self._follow(item_slot(attributes_of(value), name), place.inner(f".{name}"))
        elif not (self._callable(value, place) or libraries.is_stateless(kind)):
            self._object(value, place, is_called)

    def _module(self, module: object, depth: int, name: str) -> None:
        """One that is only used as in `name.function` leads no further than such names do."""
        space = attributes_of(module)
        if not (is_users(own := space.get("__name__")) and self._is_new((id(space), name, "as"))):
            return
        follow = partial(self._namespace, space, Place(str(own), True, depth))
        if self._is_new((id(space), "module"), module):
            self._todo.append(partial(follow, is_data=False))
        if name:
            self.code.once_bare(name, object, follow)
        else:
            self._todo.append(follow)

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

    def _callable(self, value: Any, place: Place) -> bool:
        """False if it is none of Python's own ways to hold a function or another object."""
        kind = type(value)
        if kind is types.FunctionType:
            self._function(value, place)
        elif kind is types.MethodType:
            self._read_code(value.__func__, place, type(value.__self__))
            self._queue(value.__self__, place.inner(""), is_called=False)
        elif kind is types.BuiltinMethodType:
            self._note_native_draw(f"cv2:{value.__name__}", value)
            self._queue(value.__self__, place)
        elif issubclass(kind, functools.partial):
            for member in (value.func, *value.args, value.keywords):
                self._queue(member, place.inner(f".{type(member).__name__}"))
        elif kind is functools._lru_cache_wrapper:
            misses = Place(f"{place.path}.cache_info()", False)
            self.probes.append(Probe(misses, lambda: value.cache_info()[1:], "content"))
            self._queue(value.__wrapped__, place)
        elif kind is weakref.ref or kind in _VIEWS:
            self._queue(value() if kind is weakref.ref else gc.get_referents(value)[0], place)
        else:
            return False
        return True

    def _note_native_draw(self, path: str, function: object = None) -> None:
        if path in _DRAWS:
            slot = library_slot(path)
            if function is None or (slot and original_of(slot.get()) is function):
                self.native_draws = path.replace(":", ".")

    def _function(self, function: types.FunctionType, place: Place) -> None:
        if is_users(function.__globals__.get("__name__")):
            return self._read_code(function, place)
        self._generators_beside(function.__globals__, place)
        self._library_settings(function, place)
        for cell in function.__closure__ or ():  # a library's wrapper may hold the user's function
            self._queue(cell_value(cell), Place(place.path, False, place.depth + 1))

    def _library_settings(self, code: Any, place: Place) -> None:
        if self._is_new((id(code), "settings"), code):
            reach = reach_of(code)
            for named in reach.data:
                self._watch(leading_to_settings(named, reach.names), place)

    def _watch(self, settings: Iterable[Named], place: Place) -> None:
        for path, slot, key in settings:
            if self._is_new((*key, "setting")):
                own = Place(path, False, place.depth + 1)
                self.probes.append(Probe(own, slot.get, "reference", source=slot))
                if is_a_setting(value := slot.get()):
                    self._queue(value, own)

    def _generators_beside(self, space: Mapping[str, object], place: Place, key: int = 0) -> None:
        """Some libraries keep one for all their transforms."""
        if space and self._is_new((key or id(space), "generators"), space):
            for generator in rng.generators_among(space.values()):
                self._queue(generator, place)

    def _read_code(self, function: Any, place: Place, owner: type = object) -> None:
        if type(function := original_of(function)) is not types.FunctionType:
            return self._queue(function, place)
        code, known = function.__code__, function.__globals__
        is_own = is_users(known.get("__name__"))
        if not self._is_new((id(function), owner), function):
            return
        self.compiles |= torch_internals.is_compiled(function)
        words, top = self.code.add(code, is_own, owner), Place("", is_own, place.depth)
        for name in sorted(words.globals & known.keys()):
            value = original_of(known[name])
            if issubclass(type(value), types.ModuleType):
                self._queue(value, top, _Use(name=name))
            elif type(value) is types.FunctionType and value.__globals__ is known and not is_own:
                self._todo.append(partial(self._read_code, value, place))
            elif is_own or is_plain(value) or type(value) in (dict, list, set):
                if self._is_new((id(known), name)):
                    self._follow_name(item_slot(known, name), top.inner(name), name)
        if not is_own:
            return self._function(function, place)
        self._definitions.append(partial(getattr, function, "__code__"))
        for name in sorted(words.globals - known.keys() - vars(builtins).keys()):
            self._follow(global_slot(known, name), top.inner(name))  # a read may define it
        for name in sorted(words.globals - known.keys() & vars(builtins).keys()):
            if not callable(vars(builtins)[name]):  # the script has put it there
                self._follow(item_slot(vars(builtins), name), top.inner(name))
        by_name = ("sys", "modules") in words.dotted or "import_module" in words.names
        more = {*words.strings, str(known.get("__name__"))} if by_name else set()
        for module in imported(words.imports | more, known.get("__package__") or ""):
            self._queue(module, top)
        if {"globals", *EVALUATES} & words.globals and self._is_new(id(known), known):
            self._namespace(known, top)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in cells.items():
            if self._is_new(id(cell), cell):
                slot = Slot(partial(cell_value, cell), partial(setattr, cell, "cell_contents"))
                self._follow_name(slot, top.inner(name), name)
        for base, name in sorted(words.dotted):
            held = cell_value(cells[base]) if base in cells else known.get(base)
            self._library_attribute(held, base, name, top)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for number, default in enumerate(defaults):
            self._queue(default, top.inner(f"{code.co_name}(default {number})"))
        if own := attributes_of(function):
            self._namespace(own, top.inner(code.co_name))
        if {"environ", "getenv"} & words.names:
            self._queue(os.environ, top.inner("os.environ"))

    def _library_attribute(self, holder: object, base: str, name: str, top: Place) -> None:
        """As in `library.SETTING`. `holder` is None where the function imports it by itself."""
        is_module = issubclass(type(holder), types.ModuleType)
        module = str(attributes_of(holder).get("__name__")) if is_module else base
        self._note_native_draw(f"{module}:{name}")
        self.compiles |= (module, name) == ("torch", "compile")
        own = attributes_of(
            holder if is_module else sys.modules.get(base) if holder is None else None
        )
        if type(function := original_of(own.get(name))) is types.FunctionType:
            self._library_settings(function, top)
        if name in own and not (callable(own[name]) or isinstance(own[name], types.ModuleType)):
            if module != "sys" and not is_users(module) and self._is_new((id(own), name)):
                self._follow(item_slot(own, name), top.inner(f"{module}.{name}"))

    def _class(self, kind: type, place: Place, is_called: bool) -> None:
        entry_points = partial(self._entry_points, kind, place)
        entry_points() if is_called else self.code.once_bare("self", kind, entry_points)
        for base in kind.__mro__[:-1]:
            if not self._is_new((id(base), "class"), base):
                continue
            is_own, own = is_users(base.__module__), Place(base.__name__, True, place.depth)
            if is_own:
                self.probes.append(Probe(own, vars(base).__len__, "attributes", source=vars(base)))
            for name, member in list(vars(base).items()):
                if type(function_in(member)) is types.FunctionType:
                    if name not in ENTRY_POINTS:
                        read = partial(self._method, base, name, place)
                        self.code.once_a_method_can_run(name, is_own, read)
                elif is_own and (name in ENTRY_POINTS or not name.startswith(("__", "_abc"))):
                    inner = own.inner(f".{name}")
                    follow = partial(self._follow_name, class_slot(base, name), inner, name)
                    self.code.once_named(name, follow)

    def _entry_points(self, kind: type, place: Place) -> None:
        if _is_own(kind, place) and self._is_new((id(kind), "called"), kind):
            for base in kind.__mro__[:-1]:
                for name in sorted(vars(base).keys() & ENTRY_POINTS):
                    self._todo.append(partial(self._method, base, name, place))

    def _once_called(self, kind: Any, place: Place, name: str) -> None:
        """A class may also be named for `super`, `isinstance` or a constant."""
        read = partial(self._constructors, kind, place)
        for word in (name, "cls") if name else ():
            self.code.once_bare(word, kind, read)
        self._todo.extend([] if name else [read])

    def _constructors(self, kind: type, place: Place) -> None:
        for base in (base for base in kind.__mro__ if is_users(base.__module__)):
            for name in sorted(vars(base).keys() & CONSTRUCTORS):
                self._method(base, name, place)

    def _method(self, base: type, name: str, place: Place) -> None:
        slot = class_slot(base, name)
        if type(function := function_in(slot.get())) is types.FunctionType:
            self._definitions += [slot.get] * is_users(base.__module__)
            self._read_code(function, place, base)

    def _object(self, value: Any, place: Place, is_called: bool) -> None:
        kind, attributes = type(value), attributes_of(value)
        is_own = _is_own(kind, place)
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
            self._library_settings(kind, place)
            # Its code may look into the user's objects, which `self.code` knows nothing of.
            for name, held in list(attributes.items()) if reach_of(kind).names else ():
                if issubclass(type(held), _NAMESPACES) or is_users(type(held).__module__):
                    path = place.inner(f".{name}").path
                    self._watch(settings_in(held, path, reach_of(kind).names), place)
        if is_own:
            place = place._replace(is_users=True)
            self._definitions.append(partial(type, value))
            self._class(kind, place, is_called)
        elif not issubclass(kind, _NAMESPACES):
            place = place._replace(is_users=False)
            for base in kind.__mro__[:-1]:
                self._generators_beside(vars(base), place, id(base))
                self._generators_beside(attributes_of(sys.modules.get(base.__module__)), place)
        if issubclass(kind, TensorDataset) and kind.__getitem__ is TensorDataset.__getitem__:
            self._tensors(attributes, place)
        spaces = torch_internals.module_namespaces(attributes) if nn.Module in kind.__mro__ else []
        has_attributes = kind.__dictoffset__ or issubclass(kind, threading.local)
        is_filtered = is_own or issubclass(kind, _NAMESPACES)
        for space in (attributes, *spaces) if has_attributes else ():
            is_weights = space is not attributes  # such as a norm's running mean
            self._namespace(
                space, place._replace(is_users=True) if is_weights else place, is_filtered, kind
            )
        for name, member in slots_of(kind).items():
            slot = Slot(partial(values.slot_value, member, value), partial(member.__set__, value))
            follow = partial(self._follow, slot, place.inner(f".{name}"))
            self.code.once_named(name, follow) if is_filtered else follow()

    def _tensors(self, attributes: dict[str, Any], place: Place) -> None:
        """`TensorDataset` indexes each of them, which its code does not show."""
        if type(tensors := attributes.get("tensors")) is not tuple:
            return
        self._is_new((id(attributes), "tensors"))

        def put(number: int, new: object) -> None:
            now = attributes["tensors"]
            attributes["tensors"] = (*now[:number], new, *now[number + 1 :])

        self.probes.append(
            Probe(place.inner(".tensors"), lambda: len(attributes["tensors"]), "length")
        )
        for number in range(len(tensors)):
            slot = Slot(lambda number=number: attributes["tensors"][number], partial(put, number))  # type: ignore[misc]
            self._follow(slot, place.inner(f".tensors[{number}]"), _Use(slot, depth=1))

    def _namespace(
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
                if "hook" not in name or name in self.code.names:
                    self._follow(slot, inner)
            elif (id(space), name) not in self._seen:
                follow = partial(self._follow_once, (id(space), name), slot, inner, holder)
                self.code.once_named(name, follow, is_data)

    def _follow_once(self, key: tuple[int, str], slot: Slot, place: Place, holder: Any) -> None:
        if self._is_new((*key, holder)):
            self._follow_name(slot, place, key[1], holder)

    def _container(self, value: Any, base: Any, place: Place) -> None:
        length = base.__len__(value)
        if base not in (tuple, frozenset):
            self.containers[place.path] = value
            self.probes.append(Probe(place, partial(base.__len__, value), "length"))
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
            outer = _Use()
        members = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        for key, member in list(members):
            inner = place.inner(f"[{key!r:.40}]" if is_plain(key) else f"[{type(key).__name__}]")
            if base in (tuple, frozenset, set) or not is_plain_key(key):
                self._queue(member, inner)
            else:
                slot = item_slot(value, key, base)
                self._follow(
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
                self._queue(member, place)
            elif is_users(type(member).__module__):
                self._class(type(member), place, True)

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
        if can_be_table(value) and all(map(self._only_indexes, uses)):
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

    def _only_indexes(self, use: _Use) -> bool:
        if use.slot and not use.name:
            return not use.depth or "tensors" not in self.code.users_names
        return bool(use.slot) and self.code.subscripts_of(use.name, use.holder) > use.depth


def _is_own(kind: type, place: Place) -> bool:
    """Whether its code is read, to learn which attributes matter."""
    return is_users(kind.__module__) or place.depth == 0 or Dataset in kind.__mro__


def _mapped_file(value: Any) -> str | None:
    """Of an array that this process can only read."""
    is_read_only = type(value) is np.memmap and value.mode == "r" and value.filename
    return os.fspath(value.filename) if is_read_only else None
