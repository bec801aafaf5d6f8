"""What the user's code outside the reads looks at."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType

from autotune.loaders.reachable import attributes_of, is_users
from autotune.platform.bytecode import attributes_of_others, loads_of, variables_loaded_by
from autotune.state.definitions import function_in
from autotune.state.probes import name_in
from autotune.state.reading_code import CONSTRUCTORS, ENTRY_POINTS


def attributes_in_the_script(reading: set[CodeType]) -> set[str]:
    """Those that the running code loads from any object but `self`."""
    codes = (code for frame in _users_frames() for code in _outside(frame.f_code, reading))
    return {name for code in codes for name in attributes_of_others(code)}


def named_elsewhere(values: Mapping[str, object], reading: set[CodeType]) -> list[str]:
    """The paths of those that any other code may get at."""
    other = _OtherCode(reading)
    return [path for path, value in values.items() if other.may_use(path, value)]


class _OtherCode:
    def __init__(self, reading: set[CodeType]) -> None:
        self._reading = reading
        modules = [attributes_of(module) for module in list(sys.modules.values())]
        spaces = [space for space in modules if is_users(space.get("__name__"))]
        # The frames of a read that has begun hold what it uses.
        frames = [frame for frame in _users_frames() if frame.f_code not in reading]
        self._variables = [
            pair
            for space in (*spaces, *(frame.f_locals for frame in frames))
            for pair in list(space.items())
        ]
        held = {id(one): one for _, value in self._variables for one in (value, type(value))}
        groups = {key: _codes_of(one) for key, one in held.items()}
        self._readers = {key for key, codes in groups.items() if not reading.isdisjoint(codes)}
        self._own = {
            c for key in self._readers for top in groups[key] for c in _outside(top, reading)
        }
        tops = {frame.f_code for frame in frames}.union(*groups.values())
        self._codes = {code for top in tops for code in _outside(top, reading)}

    def may_use(self, path: str, value: object) -> bool:
        name = name_in(path)
        getters = {code.co_name for code in self._reading if name in code.co_names}
        return (
            self._has_an_alias(value)
            or ("." in path and any(self._loads(code, name, value) for code in self._codes))
            or any(
                self._loads(code, getter, None)
                for getter in getters.difference(ENTRY_POINTS, ["__len__"])
                for code in self._codes
            )
        )

    def _has_an_alias(self, value: object) -> bool:
        aliases = {name for name, held in self._variables if held is value}
        kinds = ((type(held), held) for _, held in self._variables)
        others = (
            held
            for kind, held in kinds
            if is_users(kind.__module__) and id(kind) not in self._readers
        )
        if any(one is value for held in others for one in list(attributes_of(held).values())):
            return True
        return bool(aliases) and any(aliases & variables_loaded_by(code) for code in self._codes)

    def _loads(self, code: CodeType, name: str, value: object) -> bool:
        """`value` is None for a method."""
        if name not in code.co_names:
            return "getattr" in code.co_names and name in code.co_consts
        return any(
            code in self._own
            if variable == "self"
            else not self._has_another(variable, name, value)
            for variable, member in loads_of(name, code)
            if not member or hasattr(value, member)
        )

    def _has_another(self, variable: str, name: str, value: object) -> bool:
        """As `args.cache` is beside a dataset's cache."""
        spaces = [attributes_of(held) for own, held in self._variables if own == variable]
        found = [space[name] for space in spaces if name in space]
        return bool(found) and not any(one is value for one in found)


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_users(frame.f_globals.get("__name__", "")):
            yield frame
        frame = frame.f_back


def _outside(code: CodeType, reading: set[CodeType]) -> Iterator[CodeType]:
    """It and the code inside it, without what reads run."""
    if code not in reading and code.co_name not in CONSTRUCTORS:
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
    functions = (_unwrapped(member) for member in members if type(member) is FunctionType)
    return [one.__code__ for one in functions if is_users(one.__globals__.get("__name__"))]


def _unwrapped(function: FunctionType) -> FunctionType:
    """Of decorators such as `torch.no_grad`."""
    return inspect.unwrap(function, stop=lambda one: type(one.__wrapped__) is not FunctionType)  # type: ignore[attr-defined]
