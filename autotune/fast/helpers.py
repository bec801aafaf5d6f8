"""The functions that a read calls, of which the sample cache may keep one's results."""

from __future__ import annotations

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.fast.pipelines import Site
from autotune.loaders.batches import addresses_in, leaves
from autotune.loaders.describe import datasets_in
from autotune.loaders.reachable import attributes_of, is_users
from autotune.platform.bytecode import words_in
from autotune.platform.signal_errors import suppress
from autotune.state.libraries import names_of
from autotune.state.reading_code import CONSTRUCTORS
from autotune.state.values import as_array, digest, is_ordinary, is_plain

MOST_MEMBERS, LEVELS = 256, 4  # of a container among the arguments
Held = dict[str, list[tuple[str, Any]]]  # by an attribute's name: its holder's class, and its value


class Helper(NamedTuple):
    site: Site
    name: str  # as the code calls it: `self.load`, `load_scan` or `ndimage.zoom`
    title: str  # for the report


def helpers_of(dataset: object) -> list[Helper]:
    """Its methods, the functions and objects that it holds, and the functions that those name."""
    found: dict[tuple[int, str], Helper] = {}
    functions: list[Any] = []
    held: Held = defaultdict(list)
    for holder in datasets_in(dataset):
        for name, member in attributes_of(holder).items():
            held[name] += [(type(holder).__name__, member)] * (not issubclass(type(member), type))
        for name in dir(holder):
            member = inspect.getattr_static(holder, name, None)
            if name not in CONSTRUCTORS:
                functions.append(member.__func__ if type(member) is staticmethod else member)
            if not name.startswith("__") and (site := _site_of(holder, name, member)):
                helper = Helper(site, f"self.{name}", f"{type(holder).__name__}.{name}")
                found.setdefault((id(site.holder), site.name), helper)
    for function in functions:  # which grows
        for helper in (*_named_by(function), *_methods_called_by(function, held)):
            if (key := (id(helper.site.holder), helper.site.name)) not in found:
                found[key] = helper
                functions.append(helper.site.function)
    return list(found.values())


def _site_of(holder: object, name: str, member: object) -> Site | None:
    if type(member) is FunctionType:
        return Site(holder, name)
    if type(member) is staticmethod and type(member.__func__) is FunctionType:
        return next((Site(base, name) for base in type(holder).__mro__ if name in vars(base)), None)
    is_held = name in attributes_of(holder) and not issubclass(type(member), type)
    if is_held and type(inspect.getattr_static(type(member), "__call__")) is FunctionType:
        return Site(member, "__call__")
    return None


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users(value.__globals__.get("__name__"))


def _methods_called_by(function: Any, held: Held) -> Iterator[Helper]:
    """As in `self.tokenizer.encode(text)`."""
    dotted = sorted(words_in(function.__code__).dotted) if _is_users_function(function) else []
    for name, method in dotted:
        for owner, member in held.get(name, ()):
            is_a_method = type(inspect.getattr_static(type(member), method, None)) is FunctionType
            if is_a_method and method not in attributes_of(member):
                yield Helper(
                    Site(member, method), f"self.{name}.{method}", f"{owner}.{name}.{method}"
                )


def _named_by(function: Any) -> Iterator[Helper]:
    if not _is_users_function(function):
        return
    words, home = words_in(function.__code__), sys.modules.get(function.__globals__["__name__"])
    if attributes_of(home) is not function.__globals__:
        return
    todo: list[tuple[Any, str, str]] = [(home, name, name) for name in sorted(words.globals)]
    for module, name, called in todo:  # which grows
        member = vars(module).get(name)
        if type(member) is FunctionType:
            yield Helper(Site(module, name), called, called)
        elif type(member) is ModuleType and called.count(".") < LEVELS:
            inner = sorted(own for base, own in words.dotted if base == name)
            todo += [(member, own, f"{called}.{own}") for own in inner]


def stamp_of(arguments: object) -> int | None:
    """None unless they are data and nothing else."""
    with suppress(Exception):
        return digest(ascii(_described(arguments, LEVELS))) // 2
    return None


def _described(value: Any, depth: int) -> object:
    kind = type(value)
    if kind is bytes:
        return [digest(value)]
    if is_plain(value) or issubclass(kind, os.PathLike):
        return kind.__name__, os.fspath(value) if issubclass(kind, os.PathLike) else value
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return value.dtype.str, value.strides, digest(value)
    if kind is torch.Tensor and is_ordinary(value) and not (value.requires_grad or value.is_neg()):
        return str(value.dtype), _described(as_array(value), depth)
    if names_of(kind)[0] == "pandas.Series" and len(value) <= MOST_MEMBERS:  # a table's row
        return str(value.dtype), _described([value.name, [*value.index], [*value]], depth)
    if kind in (tuple, list, dict) and depth and len(value) <= MOST_MEMBERS:
        members = [*value, *value.values()] if kind is dict else value
        return kind.__name__, [_described(member, depth - 1) for member in members]
    raise TypeError


def holds_an_argument(result: object, arguments: object) -> bool:
    """A copy from the store would not."""
    pairs = ((one, other) for one in _arrays_in(result) for other in _arrays_in(arguments))
    is_a_view = any(np.may_share_memory(*pair) for pair in pairs)
    return is_a_view or not addresses_in(result).isdisjoint(addresses_in(arguments))


def _arrays_in(value: object) -> list[np.ndarray]:
    parts: list[Any] = [leaf for _, leaf in leaves(value)]
    tensors = (one for one in parts if isinstance(one, torch.Tensor) and is_ordinary(one))
    return [*(one for one in parts if isinstance(one, np.ndarray)), *map(as_array, tensors)]
