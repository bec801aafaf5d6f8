"""`adaptive`: a loader that tunes itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from autotune.arguments import parse_memory_limit
from autotune.cache import entry_in
from autotune.live.epochs import iterate
from autotune.live.pilot import Pilot
from autotune.loaders.rebuild import inner_loader, rebuild, settings_of
from autotune.storage import PathLike

Loader = TypeVar("Loader")


def adaptive(
    loader: Loader, *, cache: PathLike | None = None, memory_limit: int | str | None = None
) -> Loader:
    """A copy of `loader` that tunes its workers, prefetch and pinning while you train with it.

    Args:
        loader: A DataLoader, a subclass, or a wrapper around one.
        cache: A folder in which the outcome is kept, so that the next job starts with it.
        memory_limit: The host memory that loading may add: bytes, or "8GiB".
    """
    if cache is not None:
        entry_in(cache)
    copy = rebuild(loader, settings_of(loader))
    _make_adaptive(inner_loader(copy), cache, parse_memory_limit(memory_limit))
    return copy


def _make_adaptive(loader: Any, cache: PathLike | None, memory_limit: int | None) -> Any:
    """The pilot lives on a class of its own, so that a framework's rebuilt loader keeps it."""
    base = getattr(type(loader), "_autotune_base", type(loader))
    pilot = Pilot(cache, memory_limit)

    def __iter__(self: Any) -> Iterator[Any]:
        return iterate(self, pilot, base.__iter__, base.__iter__ is not DataLoader.__iter__)

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        return _unpickle, (base, cache, memory_limit), {**vars(self), "_iterator": None}

    members = {"__iter__": __iter__, "__reduce_ex__": __reduce_ex__, "_autotune_base": base}
    loader.__class__ = type(base.__name__, (base,), members)
    return loader


def _unpickle(base: type, cache: PathLike | None, memory_limit: int | None) -> Any:
    return _make_adaptive(object.__new__(base), cache, memory_limit)
