"""Finding the objects that a step or a dataset can reach, in bounded time."""

import csv
import functools
import itertools
import os
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

MAX_OBJECTS = 100_000
_ATOMS = (str, bytes, int, float, complex, type(None), torch.Tensor, np.ndarray)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LIBRARIES += (os.path.join(sys.base_prefix, "DLLs"),)  # Python's own extensions, on Windows


def reachable(
    *roots: object, opaque: tuple[type, ...] = (), width: int = 64, depth: int = 8
) -> Iterator[Any]:
    """Through attributes, closures, the globals that user code names, and the first `width`
    members of containers; nearest first. Instances of `opaque` are found but not entered."""
    seen: dict[int, object] = {}
    queue = deque((root, 0) for root in roots)
    while queue and len(seen) < MAX_OBJECTS:
        value, level = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if level < depth and not issubclass(type(value), _ATOMS + opaque):
            queue.extend((member, level + 1) for member in _members(value, width))


def _members(value: Any, width: int) -> Iterable[object]:
    kind = type(value)
    if kind is types.FunctionType:
        return _function_members(value)
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is types.BuiltinMethodType:
        return (value.__self__,)
    if issubclass(kind, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if issubclass(kind, types.ModuleType):
        return ()
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if is_users(value.__module__) else ()
    members: list[object] = [kind, *attributes_of(value).values()]
    if issubclass(kind, dict):
        members += itertools.islice(dict.values(value), width)
    elif base := container_base(value):
        members += itertools.islice(base.__iter__(value), width)
    for slot in slots_of(kind).values():
        with suppress(AttributeError):  # not yet assigned
            members.append(slot.__get__(value))
    return members


def container_base(value: object) -> Any:
    """The built-in container that it derives from, whose methods run none of the user's code."""
    return next((base for base in _CONTAINERS if issubclass(type(value), base)), None)


def attributes_of(value: object) -> dict[str, Any]:
    """Its `__dict__`. `getattr` could run the user's code: proxies answer to any name."""
    if type(value) is types.ModuleType or type(value) is types.FunctionType:
        return value.__dict__
    for base in type(value).__mro__:
        getter = vars(base).get("__dict__")
        if isinstance(getter, types.GetSetDescriptorType | types.MemberDescriptorType):
            with suppress(Exception):
                own = getter.__get__(value)
                return own if type(own) is dict else dict(own)
    return {}


def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


def _function_members(function: types.FunctionType) -> list[object]:
    members = [*vars(function).values(), *(function.__defaults__ or ())]
    members += (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            members.append(cell.cell_contents)
    if is_users(function.__module__):
        names = set(names_in(function.__code__))
        members += (function.__globals__[name] for name in names & function.__globals__.keys())
        for module in [m for m in members if type(m) is types.ModuleType]:
            if is_users(module.__name__):
                members += (vars(module)[name] for name in names & vars(module).keys())
    return members


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def is_users(module: str | None) -> bool:
    if module == "__main__" or not isinstance(module, str) or module not in sys.modules:
        return True
    if module.startswith("autotune."):  # also where it is installed for editing
        return False
    return is_users_file(str(attributes_of(sys.modules[module]).get("__file__") or ""))


@functools.lru_cache(maxsize=2**16)
def is_users_file(file: str) -> bool:
    if not file or file.startswith((*_LIBRARIES, "<built-in", "<frozen")):
        return False
    if "site-packages" in file or "dist-packages" in file:  # of any environment
        return False
    folders = (one for one in sys.path if type(one) is str and file.startswith(one))
    return not any(file.startswith(_installed_in(folder)) for folder in folders)


@functools.cache
def _installed_in(folder: str) -> tuple[str, ...]:
    """The starts of the paths of what pip has put there, as with `--target`."""
    tops = set()
    for record in Path(folder).glob("*.dist-info/RECORD"):
        with suppress(OSError), record.open(encoding="utf-8", errors="replace") as lines:
            tops |= {"".join(row[0].partition("/")[:2]) for row in csv.reader(lines) if row}
    return tuple(os.path.join(folder, top.replace("/", os.sep)) for top in tops if top)
