"""The part of a `ReadWalk` that reads functions, classes and modules for the values they name."""

from __future__ import annotations

import builtins
import functools
import gc
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import Dataset

from autotune.loaders import rng, torch_internals
from autotune.loaders.patches import (
    Slot,
    class_slot,
    global_slot,
    item_slot,
    library_slot,
    original_of,
)
from autotune.loaders.reachable import attributes_of, is_users
from autotune.state import libraries
from autotune.state.cached_results import are_still_held, few_results_of
from autotune.state.definitions import function_in, imported
from autotune.state.library_settings import (
    Named,
    is_a_setting,
    leading_to_settings,
    reach_of,
)
from autotune.state.probes import Place, Probe
from autotune.state.reading_code import CONSTRUCTORS, ENTRY_POINTS, EVALUATES
from autotune.state.values import cell_value, is_plain

if TYPE_CHECKING:
    from autotune.state.walk import ReadWalk

_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()))
_DRAWS = frozenset(libraries.DRAWS)
_READ_THE_ENVIRONMENT = frozenset({"environ", "getenv", "expandvars", "expanduser", "home"})


class Use(NamedTuple):
    """One way in which the code gets at a value: through `name` and `depth` subscripts."""

    slot: Slot | None = None  # None: nothing can take the value's place there
    name: str = ""  # empty where torch itself only indexes it
    depth: int = 0
    holder: type | None = None  # the class of the object whose attribute `name` is


def is_read_as_code(kind: type, place: Place) -> bool:
    """Whether its code is read, to learn which attributes matter."""
    return is_users(kind.__module__) or place.depth == 0 or Dataset in kind.__mro__


def _names_in(getter: Any) -> list[str]:
    """Of an `attrgetter` or a `methodcaller`."""
    make, arguments = getter.__reduce__()[:2]
    given = (*getattr(make, "args", ()), *arguments)
    return [name for one in given if type(one) is str for name in one.split(".")]


class CodeWalk:
    def __init__(self, walk: ReadWalk) -> None:
        self._walk, self._code = walk, walk.code
        self.definitions: list[Callable[[], object]] = []  # of the user's code and classes

    def module(self, module: object, depth: int, name: str) -> None:
        """One that is only used as in `name.function` leads no further than such names do."""
        space = attributes_of(module)
        if not (
            is_users(own := space.get("__name__")) and self._walk.is_new((id(space), name, "as"))
        ):
            return
        follow = partial(self._walk.namespace, space, Place(str(own), True, depth))
        if self._walk.is_new((id(space), "module"), module):
            self._walk.todo.append(partial(follow, is_data=False))
        if name:
            self._code.once_bare(name, object, follow)
        else:
            self._walk.todo.append(follow)

    def visit_callable(self, value: Any, place: Place) -> bool:
        """False if it is none of Python's own ways to hold a function or another object."""
        kind = type(value)
        if kind is types.FunctionType:
            self._function(value, place)
        elif kind is types.MethodType:
            self._read_code(value.__func__, place, type(value.__self__))
            self._walk.queue(value.__self__, place.inner(""), is_called=False)
        elif kind is types.BuiltinMethodType:
            self._note_native_draw(f"cv2:{value.__name__}", value)
            if value is getattr:
                self._code.use_any_name()
            self._walk.queue(value.__self__, place)
        elif issubclass(kind, functools.partial):
            for member in (value.func, *value.args, value.keywords):
                self._walk.queue(member, place.inner(f".{type(member).__name__}"))
        elif kind is functools._lru_cache_wrapper:
            self._cached_function(value, place)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._code.add_names(_names_in(value))
            return False  # for the arguments that it holds
        elif kind is weakref.ref or kind in _VIEWS:
            self._walk.queue(value() if kind is weakref.ref else gc.get_referents(value)[0], place)
        else:
            return False
        return True

    def _cached_function(self, function: Any, place: Place) -> None:
        """The loop may edit a result, such as the program's settings, or make it anew."""
        walk, counts = self._walk, Place(f"{place.path}.cache_info()", False, place.depth)
        walk.probes.append(Probe(counts, lambda: function.cache_info()[1:], "content"))
        walk.queue(function.__wrapped__, place)
        if is_users(function.__module__) and (results := few_results_of(function)):
            walk.probes.append(Probe(counts, partial(are_still_held, function, results), "content"))
            for key, result in results:
                walk.queue(result, counts._replace(is_users=True).inner(f"[{key or 'result':.40}]"))

    def _note_native_draw(self, path: str, function: object = None) -> None:
        if path in _DRAWS:
            slot = library_slot(path)
            if function is None or (slot and original_of(slot.get()) is function):
                self._walk.native_draws = path.replace(":", ".")

    def _function(self, function: types.FunctionType, place: Place) -> None:
        if is_users(function.__globals__.get("__name__")):
            return self._read_code(function, place)
        self.generators_beside(function.__globals__, place)
        self.library_settings(function, place)
        for cell in function.__closure__ or ():  # a library's wrapper may hold the user's function
            self._walk.queue(cell_value(cell), Place(place.path, False, place.depth + 1))

    def library_settings(self, code: Any, place: Place) -> None:
        if self._walk.is_new((id(code), "settings"), code):
            reach = reach_of(code)
            for named in reach.data:
                self.watch(leading_to_settings(named, reach.names), place)

    def watch(self, settings: Iterable[Named], place: Place) -> None:
        for path, slot, key in settings:
            if self._walk.is_new((*key, "setting")):
                own = Place(path, False, place.depth + 1)
                self._walk.probes.append(Probe(own, slot.get, "reference", source=slot))
                if is_a_setting(value := slot.get()):
                    self._walk.queue(value, own)

    def generators_beside(self, space: Mapping[str, object], place: Place, key: int = 0) -> None:
        """Some libraries keep one for all their transforms."""
        if space and self._walk.is_new((key or id(space), "generators"), space):
            for generator in rng.generators_among(space.values()):
                self._walk.queue(generator, place)

    def _read_code(self, function: Any, place: Place, owner: type = object) -> None:
        if type(function := original_of(function)) is not types.FunctionType:
            return self._walk.queue(function, place)
        code, known = function.__code__, function.__globals__
        is_own = is_users(known.get("__name__"))
        if not self._walk.is_new((id(function), owner), function):
            return
        self._walk.compiles |= torch_internals.is_compiled(function)
        words, top = self._code.add(code, is_own, owner), Place("", is_own, place.depth)
        for name in sorted(words.globals & known.keys()):
            value = original_of(known[name])
            if issubclass(type(value), types.ModuleType):
                self._walk.queue(value, top, Use(name=name))
            elif type(value) is types.FunctionType and value.__globals__ is known and not is_own:
                self._walk.todo.append(partial(self._read_code, value, place))
            elif is_own or is_plain(value) or type(value) in (dict, list, set):
                if self._walk.is_new((id(known), name)):
                    self._walk.follow_name(item_slot(known, name), top.inner(name), name)
        if not is_own:
            return self._function(function, place)
        self.definitions.append(partial(getattr, function, "__code__"))
        for name in sorted(words.globals - known.keys() - vars(builtins).keys()):
            self._walk.follow(global_slot(known, name), top.inner(name))  # a read may define it
        for name in sorted(words.globals - known.keys() & vars(builtins).keys()):
            if not callable(vars(builtins)[name]):  # the script has put it there
                self._walk.follow(item_slot(vars(builtins), name), top.inner(name))
        by_name = ("sys", "modules") in words.dotted or "import_module" in words.names
        more = {*words.strings, str(known.get("__name__"))} if by_name else set()
        for module in imported(words.imports | more, known.get("__package__") or ""):
            self._walk.queue(module, top)
        if {"globals", *EVALUATES} & words.globals and self._walk.is_new(id(known), known):
            self._walk.namespace(known, top)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in cells.items():
            if self._walk.is_new(id(cell), cell):
                slot = Slot(partial(cell_value, cell), partial(setattr, cell, "cell_contents"))
                self._walk.follow_name(slot, top.inner(name), name)
        for base, name in sorted(words.dotted):
            held = cell_value(cells[base]) if base in cells else known.get(base)
            self._library_attribute(held, base, name, top)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        for number, default in enumerate(defaults):
            self._walk.queue(default, top.inner(f"{code.co_name}(default {number})"))
        if own := attributes_of(function):
            self._walk.namespace(own, top.inner(code.co_name))
        if _READ_THE_ENVIRONMENT & words.names:
            self._walk.queue(os.environ, top.inner("os.environ"))

    def _library_attribute(self, holder: object, base: str, name: str, top: Place) -> None:
        """As in `library.SETTING`. `holder` is None where the function imports it by itself."""
        is_module = issubclass(type(holder), types.ModuleType)
        module = str(attributes_of(holder).get("__name__")) if is_module else base
        self._note_native_draw(f"{module}:{name}")
        self._walk.compiles |= (module, name) == ("torch", "compile")
        own = attributes_of(
            holder if is_module else sys.modules.get(base) if holder is None else None
        )
        if type(function := original_of(own.get(name))) is types.FunctionType:
            self.library_settings(function, top)
        if name in own and not (callable(own[name]) or isinstance(own[name], types.ModuleType)):
            if module != "sys" and not is_users(module) and self._walk.is_new((id(own), name)):
                self._walk.follow(item_slot(own, name), top.inner(f"{module}.{name}"))

    def visit_class(self, kind: type, place: Place, is_called: bool) -> None:
        entry_points = partial(self.entry_points, kind, place)
        entry_points() if is_called else self._code.once_bare("self", kind, entry_points)
        if is_users(type(kind).__module__):  # its `__call__` may hand out one object each time
            self.visit_class(type(kind), place, True)
        for base in kind.__mro__[:-1]:
            if not self._walk.is_new((id(base), "class"), base):
                continue
            is_own, own = is_users(base.__module__), Place(base.__name__, True, place.depth)
            if is_own:
                self._walk.probes.append(
                    Probe(own, vars(base).__len__, "attributes", source=vars(base))
                )
            for name, member in list(vars(base).items()):
                if type(function_in(member)) is types.FunctionType:
                    if name not in ENTRY_POINTS:
                        read = partial(self._method, base, name, place)
                        self._code.once_a_method_can_run(name, is_own, read)
                elif is_own and (name in ENTRY_POINTS or not name.startswith(("__", "_abc"))):
                    inner = own.inner(f".{name}")
                    follow = partial(self._walk.follow_name, class_slot(base, name), inner, name)
                    self._code.once_named(name, follow)

    def entry_points(self, kind: type, place: Place) -> None:
        if is_read_as_code(kind, place) and self._walk.is_new((id(kind), "called"), kind):
            for base in kind.__mro__[:-1]:
                for name in sorted(vars(base).keys() & ENTRY_POINTS):
                    self._walk.todo.append(partial(self._method, base, name, place))

    def once_called(self, kind: Any, place: Place, name: str) -> None:
        """A class may also be named for `super`, `isinstance` or a constant."""
        read = partial(self._constructors, kind, place)
        for word in (name, "cls") if name else ():
            self._code.once_bare(word, kind, read)
        self._walk.todo.extend([] if name else [read])

    def _constructors(self, kind: type, place: Place) -> None:
        for base in (base for base in kind.__mro__ if is_users(base.__module__)):
            for name in sorted(vars(base).keys() & CONSTRUCTORS):
                self._method(base, name, place)

    def _method(self, base: type, name: str, place: Place) -> None:
        slot = class_slot(base, name)
        if type(function := function_in(slot.get())) is types.FunctionType:
            self.definitions += [slot.get] * is_users(base.__module__)
            self._read_code(function, place, base)
