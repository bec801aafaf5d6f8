"""The memory that reads use, as it is now: to notice any later write to it."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Collection
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType
from typing import Any

from autotune.loaders.patches import original_of
from autotune.loaders.reachable import container_base
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress
from autotune.schema.units import format_seconds
from autotune.state.probes import Place, Probe, is_within
from autotune.state.values import FEW, digest, is_plain
from autotune.state.walk import Reads, ReadWalk

CHECK_SHARE = 0.1  # of what skipping or moving reads saves, the most that checking them may cost
FREE_SECONDS = 5e-4  # a check that takes less is always made
ROWS_ADVICE = (
    "A large table costs nothing to check if reads only index it, as in self.table[key], and a"
    " handle if each process opens it on its first read."
)


def objection(walk: ReadWalk, saved_seconds: float, only_large: bool = False) -> str:
    """Why one look at this state cannot vouch for reads that save that much. Empty if it can."""
    for path, why in walk.unchecked.items():
        return f"{path} cannot be checked for changes: {why}"
    seconds = sum(p.seconds for p in walk.probes if p.seconds > FREE_SECONDS * only_large)
    if seconds <= max(FREE_SECONDS, CHECK_SHARE * saved_seconds):
        return ""
    costliest = max(walk.probes, key=lambda probe: probe.seconds)
    path = costliest.place.path if costliest.seconds > seconds / 4 else "what reads use"
    return (
        f"checking {path} for changes would take ~{format_seconds(seconds)}, to save"
        f" ~{format_seconds(saved_seconds)}"
    )


class Snapshot:
    """It leaves out the paths of `ignored`, values whose digest takes over `most_seconds`, and,
    unless `with_shared`, memory that processes share."""

    def __init__(
        self,
        walk: ReadWalk,
        ignored: Collection[str] = (),
        with_shared: bool = False,
        most_seconds: float = math.inf,
    ) -> None:
        self.walk, self._ignored = walk, ignored
        probes = [
            probe
            for probe in walk.probes
            if (with_shared or not probe.is_shared) and probe.seconds <= most_seconds
            if probe.kind == "attributes" or not is_within(probe.place.path, ignored)
        ]
        self._probes = sorted(probes, key=lambda probe: probe.kind != "reference")
        self._references = sum(probe.kind == "reference" for probe in probes)
        self._reads = [probe.read for probe in self._probes]
        self._values = self._read()
        self._named = {id(p): self._names(p) for p in probes if p.kind == "attributes"}

    def _names(self, namespace: Probe) -> set[str]:
        """An attribute that is added matters only if the code uses it."""
        names = set(namespace.source)
        return names & self.walk.code.names if namespace.place.is_users else names

    def _read(self) -> list[object]:
        try:
            return [read() for read in self._reads]
        except Exception:  # a list has shrunk, or a buffer was closed
            raise_if_from_a_handler()
            return list(map(_or_nothing, self._reads))

    def __copy__(self) -> Snapshot:
        twin = object.__new__(Snapshot)
        vars(twin).update(vars(self), _named=dict(self._named))
        return twin

    def from_now(self) -> Snapshot:
        """Another of the same values. This one will still report what has changed so far."""
        twin = copy.copy(self)
        twin.changes()
        return twin

    def changes(self, only_users: bool = False) -> list[str]:
        """The paths that were written since the last call."""
        before, count = self._values, self._references
        self._values = now = self._read()
        if all(map(operator.is_, before[:count], now)) and before[count:] == now[count:]:
            return []
        return sorted(
            {
                path
                for probe, old, new in zip(self._probes, before, now, strict=True)
                if old is not new and (probe.place.is_users or not only_users)
                for path in self._differences(probe, original_of(old), original_of(new))
                if not is_within(path, self._ignored)
            }
        )

    def undo(self, may_undo: Callable[[Place, object, object], bool]) -> None:
        """Puts back each reference that was replaced or added since the last look, if `may_undo`
        agrees. It gets the place, the old value or None, and the new one."""
        for probe, old in zip(self._probes, self._values, strict=True):
            if probe.kind == "reference" and (new := _or_nothing(probe.read)) is not old:
                if may_undo(probe.place, old, new):
                    probe.source.put(old)
            elif probe.kind == "attributes" and type(probe.source) is not MappingProxyType:
                for name in self._names(probe) - self._named[id(probe)]:
                    if may_undo(probe.place.inner(f".{name}"), None, probe.source[name]):
                        del probe.source[name]

    def _differences(self, probe: Probe, old: object, new: object) -> list[str]:
        is_by_identity = probe.kind == "reference" and not (
            type(old) is type(new) and is_plain(old)
        )
        if old is new or (not is_by_identity and old == new):
            return []
        if probe.kind != "attributes":
            return [probe.place.path.removesuffix("{}")]
        before, self._named[id(probe)] = self._named[id(probe)], self._names(probe)
        return [probe.place.inner(f".{name}").path for name in before ^ self._named[id(probe)]]

    def summaries(self, only_users: bool = False, anywhere: bool = False) -> dict[str, object]:
        """By path, as of the last look. They compare with those of a later snapshot in this
        process or, with `anywhere`, in any other."""
        found: dict[str, object] = {}
        for probe, value in zip(self._probes, self._values, strict=True):
            if probe.kind == "attributes" or (only_users and not probe.place.is_users):
                continue
            if probe.kind == "addresses" and anywhere:
                continue
            if probe.kind == "reference":
                value = (anywhere and _name_of(value)) or _summary_of(original_of(value))
            elif probe.source is not None and (anywhere or probe.seconds < FREE_SECONDS / 100):
                value = _or_nothing(lambda: digest(probe.source))  # noqa: B023
            path = probe.place.path
            found[path] = (found[path], value) if path in found else value
        return found


def portable_digests(snapshot: Snapshot) -> dict[str, int]:
    """By path. They are equal in a spawned process, if it has the same values."""
    summaries = snapshot.summaries(anywhere=True).items()
    return {
        path: digest(repr(value).replace("__mp_main__", "__main__")) for path, value in summaries
    }


class SharedWrites:
    """Notices writes to memory that processes share, by whichever of them."""

    def __init__(self, reads: Reads) -> None:
        self._probes = [p for p in ReadWalk(reads).probes if p.is_shared and p.seconds < 0.1]
        self._values = [probe.read() for probe in self._probes]

    def paths(self) -> list[str]:
        pairs = zip(self._probes, self._values, strict=True)
        return sorted({p.place.path for p, old in pairs if _or_nothing(p.read) != old})


def _name_of(code: Any) -> object:
    """Of a function or a class. None for any other value."""
    code = original_of(code)
    if type(code) in (MethodType, partial):
        return _name_of(code.__func__ if type(code) is MethodType else code.func)
    if type(code) is FunctionType:
        return code.__qualname__, code.__code__.co_firstlineno, _constants_of(code.__code__)
    return code.__qualname__ if issubclass(type(code), type | BuiltinFunctionType) else None


def _constants_of(code: CodeType) -> object:
    """They tell the lambdas of one line apart."""
    return code.co_code, code.co_names, [one for one in code.co_consts if is_plain(one)]


def _summary_of(value: Any, depth: int = 2) -> object:
    """Equal for equal values that are different objects. Any content has a probe of its own."""
    if is_plain(value):
        return repr(value) if value != value else value
    if depth and container_base(value) is tuple and tuple.__len__(value) <= FEW:
        return tuple(_summary_of(member, depth - 1) for member in tuple.__iter__(value))
    return type(value)


def _or_nothing(read: Callable[[], object]) -> object:
    with suppress(Exception):
        return read()
    return None
