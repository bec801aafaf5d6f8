"""What the user's code outside the reads looks at."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType

from autotune.loaders.reachable import attributes_of, is_users
from autotune.platform.bytecode import attributes_of_others, variables_loaded_by
from autotune.state.definitions import function_in
from autotune.state.probes import name_in
from autotune.state.reading_code import CEREMONIAL


def attributes_in_the_script(reading: set[CodeType]) -> set[str]:
    """Those that the running code loads from any object but `self`."""
    codes = (code for frame in _users_frames() for code in _outside(frame.f_code, reading))
    return {name for code in codes for name in attributes_of_others(code)}


def named_elsewhere(values: Mapping[str, object], reading: set[CodeType]) -> list[str]:
    """The paths of those that any other code may load, as an attribute or a variable."""
    modules = [attributes_of(module) for module in list(sys.modules.values())]
    spaces = [space for space in modules if is_users(space.get("__name__"))]
    members = [member for space in spaces for member in list(space.values())]
    # The frames of a read that has begun hold what it uses.
    frames = [frame for frame in _users_frames() if frame.f_code not in reading]
    variables = [pair for space in spaces for pair in list(space.items())]
    variables += [pair for frame in frames for pair in list(frame.f_locals.items())]
    readers = [kind for kind in members if _has_a_method_among(kind, reading)]
    readers += [type(held) for _, held in variables if _has_a_method_among(type(held), reading)]
    own = {code for kind in readers for top in _codes_of(kind) for code in _outside(top, reading)}
    tops = {frame.f_code for frame in frames}.union(*map(_codes_of, members))
    codes = {code for top in tops for code in _outside(top, reading)} | own

    def is_named(path: str) -> bool:
        name = name_in(path) if "." in path else ""
        aliases = {alias for alias, held in variables if held is values[path]}
        for code in codes:
            if name in code.co_names and (code in own or name in attributes_of_others(code)):
                return True
            known = (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
            if aliases.intersection(known) and aliases & variables_loaded_by(code):
                return True
        return False

    return list(filter(is_named, values))


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_users(frame.f_globals.get("__name__", "")):
            yield frame
        frame = frame.f_back


def _outside(code: CodeType, reading: set[CodeType]) -> Iterator[CodeType]:
    """It and the code inside it, without what reads run."""
    if code not in reading and code.co_name not in CEREMONIAL:
        yield code
        for inner in code.co_consts:
            if type(inner) is CodeType:
                yield from _outside(inner, reading)


def _codes_of(value: object) -> list[CodeType]:
    """Of the user's function, or of the methods of the user's class."""
    members = [value]
    if issubclass(type(value), type):
        bases = (base for base in value.__mro__ if is_users(base.__module__))  # type: ignore[attr-defined]
        members = [function_in(member) for base in bases for member in vars(base).values()]
    functions = (member for member in members if type(member) is FunctionType)
    return [one.__code__ for one in functions if is_users(one.__globals__.get("__name__"))]


def _has_a_method_among(kind: object, reading: set[CodeType]) -> bool:
    return issubclass(type(kind), type) and not reading.isdisjoint(_codes_of(kind))
