"""The functions that a read calls, of which the sample cache may keep one's results."""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from autotune.fast.pipelines import Site
from autotune.loaders.describe import datasets_in
from autotune.loaders.reachable import attributes_of, is_users
from autotune.platform.bytecode import words_in
from autotune.state.reading_code import CONSTRUCTORS

LEVELS = 4  # of modules in a name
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
