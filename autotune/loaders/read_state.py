"""The state that reads use, as it is now: to notice any later write to it, in constant time."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from autotune.loaders.contents import is_plain, summary_of
from autotune.loaders.read_walk import Probe, Reach, Reads, ReadWalk

QUICK = Reach(probes=600, width=32)  # at most some 50 microseconds a look
THOROUGH = Reach(probes=4000, width=256)


class ReadState:
    """Paths that start with one of `ignored` are left out. So is memory that processes share,
    unless `with_shared`."""

    def __init__(
        self,
        loader: Reads,
        ignored: Collection[str] = (),
        with_shared: bool = False,
        rows: Mapping[int, Sequence[int]] | None = None,
        reach: Reach = QUICK,
    ) -> None:
        self.walk, self._ignored = ReadWalk(loader, reach, rows or {}), ignored
        probes = [
            probe
            for probe in self.walk.probes
            if with_shared or not probe.is_shared
            if probe.kind == "attributes" or not is_within(probe.place.path, ignored)
        ]
        self._probes = sorted(probes, key=lambda probe: probe.kind != "reference")
        self._references = sum(probe.kind == "reference" for probe in probes)
        self._reads = [probe.read for probe in self._probes]
        self._values = self._read()
        self._named = {key: self.walk.names & set(own) for key, own in self.walk.namespaces.items()}

    def leave_out(self, paths: Collection[str]) -> None:
        """Stop looking at the content of these tables, where their rows are compared instead."""
        self._probes = [
            p
            for p in self._probes
            if p.kind not in ("content", "members") or p.place.path not in paths
        ]
        self._reads = [probe.read for probe in self._probes]
        self._values = self._read()

    def _read(self) -> list[object]:
        try:
            return [read() for read in self._reads]
        except Exception:  # a list has shrunk, or a buffer was closed
            return list(map(_or_nothing, self._reads))

    def changes(self, only_users: bool = False) -> list[str]:
        """The paths that were written since the last call."""
        before, count = self._values, self._references
        self._values = now = self._read()
        if all(map(operator.is_, before[:count], now)) and before[count:] == now[count:]:
            return []
        return sorted(
            path
            for probe, old, new in zip(self._probes, before, now, strict=True)
            if probe.place.is_users or not only_users
            for path in self._differences(probe, old, new)
            if not is_within(path, self._ignored)
        )

    def _differences(self, probe: Probe, old: object, new: object) -> list[str]:
        is_by_identity = probe.kind == "reference" and not (
            type(old) is type(new) and is_plain(old)
        )
        if old is new or (not is_by_identity and old == new):
            return []
        if probe.kind != "attributes":
            return [probe.place.path]
        before, now = self._named[id(probe)], self.walk.names & set(self.walk.namespaces[id(probe)])
        self._named[id(probe)] = now
        return [probe.place.inner(f".{name}").path for name in before ^ now]

    def summaries(self, only_users: bool = False) -> dict[str, object]:
        """By path, as of the last look. They compare with those of a later `ReadState`."""
        found: dict[str, object] = {}
        for probe, value in zip(self._probes, self._values, strict=True):
            if probe.kind not in ("attributes", "members") and (
                probe.place.is_users or not only_users
            ):
                path = probe.place.path
                new = summary_of(value) if probe.kind == "reference" else value
                found[path] = (found[path], new) if path in found else new
        return found


class SharedWrites:
    """Notices writes to memory that processes share, by whichever of them."""

    def __init__(self, loader: Reads) -> None:
        self._state = ReadState(loader, with_shared=True)

    def paths(self) -> list[str]:
        shared = {probe.place.path for probe in self._state.walk.probes if probe.is_shared}
        return sorted(shared.intersection(self._state.changes()))


def is_within(path: str, others: Collection[str]) -> bool:
    return any(
        path.startswith(other) and path[len(other) :][:1] in ("", ".", "[", "{") for other in others
    )


def _or_nothing(read: Callable[[], object]) -> object:
    with suppress(Exception):
        return read()
    return None
