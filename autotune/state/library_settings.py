"""The settings that an installed package's code looks at, such as a flag or a global `cfg`.

Its other state is its own affair: caches, registries, and whatever that code itself assigns.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from autotune.loaders import rng
from autotune.loaders.patches import Slot, class_slot, item_slot, original_of
from autotune.loaders.reachable import attributes_of, container_base, is_users
from autotune.platform.bytecode import outline_of
from autotune.state import libraries
from autotune.state.definitions import function_in, imported
from autotune.state.reading_code import CONSTRUCTORS, ENTRY_POINTS
from autotune.state.values import FEW, cell_value, is_plain

MOST_FUNCTIONS = 300  # the nearest, from one class or function
LEVELS = 4  # as in `cfg.data.train.size`
# `libraries.SWITCHES` and `switch_probes` have what matters of these.
_KNOWN = frozenset({"torch", "numpy", "PIL", "cv2", "pandas", "scipy", "autotune"})


class Named(NamedTuple):
    path: str
    slot: Slot
    key: tuple[int, str]  # its holder's id, and its name


class Reach(NamedTuple):
    """Of the code that a class or a function leads to, within its package."""

    data: tuple[Named, ...] = ()  # globals, and attributes of classes
    names: frozenset[str] = frozenset()  # that it looks at, and never assigns


def _package_of(code: Any) -> str:
    """Empty unless it is one to be read."""
    module = code.__globals__.get("__name__") if type(code) is FunctionType else code.__module__
    package = str(module).partition(".")[0]
    is_known = package in _KNOWN or package in sys.stdlib_module_names
    return "" if is_known or is_users(module) else package


def reach_of(root: Any) -> Reach:
    """`root` is a class or a function."""
    kinds = root.__mro__ if isinstance(root, type) else [root]
    return _reach_of(root) if any(map(_package_of, kinds)) else Reach()


@functools.lru_cache(maxsize=512)
def _reach_of(root: Any) -> Reach:
    return _Reading(root).reach()


class _Reading:
    def __init__(self, root: Any) -> None:
        kinds = root.__mro__ if isinstance(root, type) else [root]
        self._packages = set(map(_package_of, kinds)) - {""}
        self._names, self._assigned = set(ENTRY_POINTS), set[str]()
        self._unnamed: dict[str, list[type]] = defaultdict(list)  # the classes that have it
        self._data: dict[tuple[int, str], Named] = {}
        self._seen: set[object] = set()
        self._functions: deque[FunctionType] = deque()
        self._code(root, is_called=False)

    def reach(self) -> Reach:
        for _ in range(MOST_FUNCTIONS):
            if self._functions:
                self._read(self._functions.popleft())
        data = (one for (_, name), one in self._data.items() if name not in self._assigned)
        return Reach(tuple(data), frozenset(self._names - self._assigned))

    def _code(self, value: Any, is_called: bool = True) -> bool:
        """False for data."""
        value = function_in(value)
        if type(value) is FunctionType:
            if _package_of(value) in self._packages and self._is_new(value):
                self._functions.append(value)
        elif issubclass(type(value), type):
            for base in value.__mro__:
                if _package_of(base) in self._packages and self._is_new(base):
                    self._class(base, is_called)
        else:
            return issubclass(type(value), ModuleType)
        return True

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def _class(self, kind: type, is_called: bool) -> None:
        for name in list(vars(kind)):
            if name in self._names or (is_called and name in CONSTRUCTORS):
                self._member(kind, name)
            else:
                self._unnamed[name].append(kind)

    def _member(self, kind: type, name: str) -> None:
        self._value(Named(f"{kind.__name__}.{name}", class_slot(kind, name), (id(kind), name)))

    def _global(self, space: dict[str, Any], name: str) -> None:
        path = f"{space.get('__name__')}.{name}"
        self._value(Named(path, item_slot(space, name), (id(space), name)))

    def _value(self, named: Named) -> None:
        if not (self._code(named.slot.get()) or named.key[1].startswith("__")):
            self._data[named.key] = named

    def _read(self, function: FunctionType) -> None:
        words, known = outline_of(function.__code__), function.__globals__
        self._assigned |= words.assigned
        if function.__name__ not in CONSTRUCTORS:
            self._assigned |= words.stored
        for name in sorted(words.names - self._names):
            self._names.add(name)
            for kind in self._unnamed.pop(name, ()):
                self._member(kind, name)
        modules = deque(imported(words.imports, known.get("__package__") or ""))
        for name in sorted(words.names & known.keys()):
            self._global(known, name)
            modules.append(known[name])
        seen = set[int]()
        while modules:
            if issubclass(type(module := modules.popleft()), ModuleType) and id(module) not in seen:
                seen.add(id(module))
                space = attributes_of(module)
                if str(space.get("__name__")).partition(".")[0] in self._packages:
                    for name in sorted(words.names & space.keys()):
                        self._global(space, name)
                        modules.append(space[name])
        for cell in function.__closure__ or ():  # as of a decorator
            self._code(cell_value(cell))


def is_a_setting(value: Any) -> bool:
    """A dict may be a cache, so only its named keys count."""
    if type(value) in (list, tuple, set):
        return len(value) <= FEW and all(map(is_plain, value))
    return is_plain(value) or rng.is_generator(value) or libraries.is_stateless(type(value))


def settings_in(
    holder: Any, path: str, names: Collection[str], levels: int = LEVELS
) -> Iterator[Named]:
    """Those of its attributes and keys that are named, with the objects on the way to them."""
    kind = type(holder)
    if not levels or libraries.is_stateless(kind) or issubclass(kind, type | ModuleType):
        return
    for space in (attributes_of(holder), *[holder] * (container_base(holder) is dict)):
        for key in list(dict.keys(space)):
            if type(key) is str and key in names:
                named = Named(f"{path}.{key}", item_slot(space, key), (id(space), key))
                yield from leading_to_settings(named, names, levels - 1)


def leading_to_settings(named: Named, names: Collection[str], levels: int = LEVELS) -> list[Named]:
    if is_a_setting(value := original_of(named.slot.get())):
        return [named]
    inner = list(settings_in(value, named.path, names, levels))
    return [named, *inner] if inner else []
