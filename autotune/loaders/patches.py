"""The one way in which this package replaces a name of the user's or of a library, for a while."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import _lru_cache_wrapper, partial, wraps
from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

from autotune.platform.threads import on_the_main_thread

_ABSENT = object()
_wrappers: dict[object, object] = {}  # one for each function, since pickle finds it by name
_standing: dict[int, list[tuple[Slot, object, object]]] = {}  # of the main thread: old and new


class Slot(NamedTuple):
    """A place that refers to a value."""

    get: Callable[[], Any]
    put: Callable[[Any], None]


def item_slot(holder: Any, key: object, base: Any = dict) -> Slot:
    """Runs no code of a subclass of `base`."""
    get = dict.get if base is dict else base.__getitem__
    return Slot(partial(get, holder, key), partial(base.__setitem__, holder, key))


def global_slot(known: dict[str, Any], name: str) -> Slot:
    """Of a name that may not be there yet."""

    def put(value: object) -> None:
        known.pop(name, None) if value is _ABSENT else known.update({name: value})

    return Slot(partial(known.get, name, _ABSENT), put)


def attribute_slot(holder: object, name: str) -> Slot:
    return Slot(partial(getattr, holder, name), partial(setattr, holder, name))


def class_slot(kind: type, name: str) -> Slot:
    """An attribute that the class only inherits is removed again."""

    def put(value: object) -> None:
        delattr(kind, name) if value is _ABSENT else setattr(kind, name, value)

    return Slot(partial(vars(kind).get, name, _ABSENT), put)


def library_slot(path: str) -> Slot | None:
    """Of "module:name" or "module:Class.name". None unless the program has imported it."""
    module, _, names = path.partition(":")
    holder: Any = sys.modules.get(module)
    *classes, name = names.split(".")
    for one in classes:
        holder = vars(holder).get(one) if holder else None
    if holder is None or name not in vars(holder):
        return None
    return class_slot(holder, name) if classes else item_slot(vars(holder), name)


class Replacement:
    """Stands in a slot for `original`."""

    __slots__ = ("original",)
    original: Any

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        by_name = _by_name(original_of(self))
        return (original_of, (self.original,)) if by_name is NotImplemented else by_name


def _by_name(value: Any) -> Any:
    """Pickle refuses a function whose name stands for something else."""
    if type(value) not in (FunctionType, BuiltinFunctionType, _lru_cache_wrapper):
        return NotImplemented
    for module in [value.__module__] if value.__module__ else list(sys.modules):
        slot = library_slot(path := f"{module}:{value.__qualname__}")
        if slot and slot.get() is not value and original_of(slot.get()) is value:
            return pkgutil.resolve_name, (path,)
    return NotImplemented


class Call(Replacement):
    """For a function, a method or a class. `instead` gets the original and the arguments."""

    __slots__ = ("_instead",)

    def __init__(self, original: Any, instead: Callable[..., object]) -> None:
        self.original, self._instead = original, instead

    def __call__(self, /, *arguments: object, **named: object) -> object:
        return self._instead(self.original, *arguments, **named)

    def __get__(self, holder: object, kind: type | None = None) -> object:
        is_method = holder is not None and hasattr(type(original_of(self)), "__get__")
        return MethodType(self, holder) if is_method else self

    def __getattr__(self, name: str) -> object:
        return getattr(self.original, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.original)

    def __eq__(self, other: object) -> bool:
        return bool(original_of(self) == original_of(other))

    def __hash__(self) -> int:
        return hash(self.original)


def original_of(value: Any) -> Any:
    while issubclass(type(value), Replacement):
        value = value.original
    return value


Patch = tuple[Slot, Callable[[Any], object]]  # with what makes the new value of the old


def to(slot: Slot, new: object) -> Patch:
    return slot, lambda before: new


def calls_to(slot: Slot, instead: Callable[..., object]) -> Patch:
    return slot, partial(Call, instead=instead)


def sending_originals() -> Patch:
    """Lets a read hand a process pool a function that it had before that was replaced."""
    return to(class_slot(ForkingPickler, "reducer_override"), staticmethod(_by_name))


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """What the code inside puts in one of these slots stays there."""
    undo: list[tuple[Slot, object, object]] = []
    if on_the_main_thread():
        _standing[id(undo)] = undo

    def put(slot: Slot, replace: Callable[[Any], object]) -> None:
        before = slot.get()
        if (new := replace(before)) is not before:
            undo.append((slot, before, new))
            slot.put(new)

    try:
        for patch in patches:
            put(*patch)
        has_calls = id(undo) in _standing and any(type(new) is Call for *_, new in undo)
        if has_calls and type(_LOADER.get()) is not Call:
            put(*calls_to(_LOADER, _importing))
        yield
    finally:
        _standing.pop(id(undo), None)
        for slot, before, new in reversed(undo):
            if slot.get() is new:
                slot.put(before)


def _importing(load: Callable[..., object], name: str, *more: object, **named: object) -> object:
    """A module keeps what it finds as it is imported, as numba does with `print`."""
    if name in sys.modules or not on_the_main_thread():
        return load(name, *more, **named)
    calls = (patch for undo in _standing.values() for patch in undo if type(patch[2]) is Call)
    lifted = []
    for slot, before, new in reversed(list(calls)):
        if slot.get() is new:
            lifted.append((slot, before, new))
            slot.put(before)
    try:
        return load(name, *more, **named)
    finally:
        for slot, before, new in reversed(lifted):
            if slot.get() is before:
                slot.put(new)


_LOADER = item_slot(vars(importlib._bootstrap), "_find_and_load")


def patch_for_good(patches: Iterable[Patch]) -> None:
    """In a process of ours, which never goes back to the program."""
    for slot, replace in patches:
        slot.put(replace(slot.get()))


def wrap_for_good(slots: Iterable[Slot], instead: Callable[..., object]) -> None:
    """Once, for a library's function whose calls can come at any time."""
    for slot in slots:
        if slot.get() not in _wrappers.values():
            slot.put(_wrappers.setdefault(slot.get(), _wrapper_of(slot.get(), instead)))


def _wrapper_of(usual: Any, instead: Callable[..., object]) -> object:
    return wraps(usual)(lambda *given, **named: instead(usual, *given, **named))
