"""`adaptive`: a loader that tunes itself."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TypeVar

from torch.utils.data import DataLoader

from autotune.cache import entry_in
from autotune.engine.passes import MakeIterator
from autotune.live.dispatch import iterate
from autotune.live.space import live_space
from autotune.live.tuner import LiveTuner
from autotune.loaders.accelerate import PASS_ON, pass_knobs_through_accelerate
from autotune.loaders.rebuild import inner_loader, rebuild, settings_of
from autotune.loaders.torch_internals import attributes_without_iterator, subclass_with_iterators
from autotune.platform.per_process import PerProcess
from autotune.schema.arguments import parse_memory_limit, parse_space, parse_switch
from autotune.schema.files import PathLike
from autotune.search.policy import DEFAULT_POLICY, SearchPolicy
from search_spaces import SearchSpace

Loader = TypeVar("Loader")


def adaptive(
    loader: Loader,
    *,
    cache: PathLike | None = None,
    memory_limit: int | str | None = None,
    space: SearchSpace | Mapping[str, object] | PathLike | None = None,
    static_data: bool = False,
    exact: bool = False,
    keep_dir: PathLike | None = None,
    _policy: SearchPolicy = DEFAULT_POLICY,
) -> Loader:
    """A copy of `loader` that tunes its workers, prefetch and pinning while you train with it.

    Args:
        loader: A DataLoader, a subclass, or a wrapper around one.
        space: As for `tune`, less the knobs that would change a running training.
        cache: A folder in which the outcome is kept, so that the next job starts with it.
        memory_limit: The host memory that loading may add: bytes, or "8GiB".
        static_data: Your word that files and remote objects do not change during the run.
        exact: Give the plain loader's batches bit for bit, random draws included.
        keep_dir: A folder in which decoded data is kept, so that the next run starts warm.
    """
    if cache is not None:
        entry_in(cache)
    searched = live_space(
        parse_space(space, static_data, keep_dir),
        "Search that before training, with autotune.tune.",
    )
    limit = parse_memory_limit(memory_limit) or searched.memory_limit
    copy = rebuild(loader, settings_of(loader))
    _make_adaptive(
        inner_loader(copy), cache, limit, _policy, searched, parse_switch(exact, "exact")
    )
    return copy


def _make_adaptive(
    loader: DataLoader,
    cache: PathLike | None,
    memory_limit: int | None,
    policy: SearchPolicy,
    space: SearchSpace | None,
    exact: bool,
) -> DataLoader:
    return _give_tuner(
        loader,
        PerProcess(partial(LiveTuner, cache, memory_limit, policy, space=space, exact=exact)),
        (cache, memory_limit, space, exact),
    )


def _give_tuner(
    loader: DataLoader, tuner: PerProcess[LiveTuner], options: tuple[object, ...]
) -> DataLoader:
    """The tuner lives on a class of its own, so that a framework's rebuilt loader keeps it."""
    base = getattr(type(loader), "_autotune_base", type(loader))

    def __iter__(self: DataLoader) -> Iterator[object]:
        return iterate(self, tuner.here(), base.__iter__, base.__iter__ is not DataLoader.__iter__)

    def open_untuned(self: DataLoader, make: MakeIterator) -> Iterator[object]:
        return tuner.here().open_untuned(self, make)

    def __reduce_ex__(self: DataLoader, protocol: int) -> tuple[object, ...]:
        return (
            _unpickle,
            (base, *options),
            attributes_without_iterator(self),
        )

    members = {"__iter__": __iter__, "__reduce_ex__": __reduce_ex__, "_autotune_base": base}
    members[PASS_ON] = partial(_give_tuner, tuner=tuner, options=options)
    pass_knobs_through_accelerate()
    loader.__class__ = subclass_with_iterators(
        base, open_untuned, {**members, "_autotune_tuner": tuner}
    )
    return loader


def _unpickle(
    base: type[DataLoader],
    cache: PathLike | None,
    memory_limit: int | None,
    space: SearchSpace | None = None,
    exact: bool = False,
) -> DataLoader:
    """Saved pickles name this function: it must keep its place and its arguments."""
    return _make_adaptive(object.__new__(base), cache, memory_limit, DEFAULT_POLICY, space, exact)
