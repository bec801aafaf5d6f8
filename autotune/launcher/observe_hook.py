"""Inside a program under `autotune run --observe`. The program keeps torch's own iterators.

It takes the place of `hook`, and imports none of the tuner.
"""

import atexit
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress

from torch.utils.data import DataLoader, get_worker_info

from autotune.launcher.observer import ObservedPass, Observer
from autotune.live.identity import identity_of, note_site, role_of, site_of
from autotune.live.run_directory import ObservedReport, RunDirectory, RunOptions
from autotune.loaders import torch_internals
from autotune.loaders.describe import datasets_in
from autotune.loaders.patches import attribute_slot, patched, to
from autotune.loaders.rebuild import settings_of
from autotune.machine.clock import SYSTEM_CLOCK
from autotune.machine.device import has_started_a_device
from autotune.machine.limits import usable_cores
from autotune.machine.ranks import node_name, ranks_on_node, this_rank
from autotune.platform.per_process import PerProcess
from autotune.schema.observed import Observed

_observers = PerProcess(dict[str, Observer])  # a forked rank keeps sums of its own
_known = PerProcess(weakref.WeakKeyDictionary[DataLoader, Observer])
_passes: weakref.WeakKeyDictionary[object, ObservedPass] = weakref.WeakKeyDictionary()
_has_configs = RunOptions.of_this_program().configs is not None


class _Now(threading.local):
    is_iterating = False


_now = _Now()


def built(loader: DataLoader) -> None:
    with suppress(Exception):  # a fault of ours must not end the training
        note_site(loader)
    if _has_configs:
        from autotune.launcher import hook

        hook.built(loader)


def iterate(
    loader: DataLoader, plain: Callable[[DataLoader], Iterator[object]], is_custom: bool
) -> Iterator[object]:
    observer = None
    with suppress(Exception):
        observer = None if get_worker_info() else _observer_for(loader)
    asked = SYSTEM_CLOCK.now()
    with patched([to(attribute_slot(_now, "is_iterating"), True)]):
        if _has_configs and plain.__name__ == "__iter__":
            from autotune.launcher import hook

            batches = hook.iterate(loader, plain, is_custom)
        else:
            batches = plain(loader)
    if observer and not torch_internals.is_torchs(batches) and _has_configs:
        return _Observed(batches, ObservedPass(observer, asked, []))
    if observer:
        with suppress(Exception):
            pids = [worker.pid for worker in torch_internals.workers_of(batches) if worker.pid]
            _passes[batches] = ObservedPass(observer, asked, pids)
    return batches


def _make_iterator(
    loader: DataLoader, make: Callable[[DataLoader], Iterator[object]]
) -> Iterator[object]:
    """A loader may make one without its `__iter__`."""
    return make(loader) if _now.is_iterating else iterate(loader, make, False)


class _Observed(Iterator[object]):
    """Around an iterator of ours, under `--config`."""

    def __init__(self, batches: Iterator[object], observed: ObservedPass) -> None:
        self._batches, self._observed = batches, observed

    def __next__(self) -> object:
        return self._observed.take(self._batches.__next__)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]


def _take(batches: object, read: Callable[[], object]) -> object:
    # A subclass may define equality, and so have no hash.
    observed = _passes.get(batches) if isinstance(batches, Hashable) else None
    return observed.take(read) if observed else read()


def _observer_for(loader: DataLoader) -> Observer:
    """Looks into each loader once, since a program may begin thousands of passes."""
    known, observers = _known.here(), _observers.here()
    if loader not in known:
        if (identity := identity_of(loader)) not in observers:
            observers[identity] = _new_observer(loader, identity)
        known[loader] = observers[identity]
    return known[loader]


def _new_observer(loader: DataLoader, identity: str) -> Observer:
    directory, role = RunDirectory.of_this_program(), role_of(loader)
    number = len(_observers.here())
    assert directory

    def save(seen: Observed) -> None:
        with suppress(Exception):
            seen.has_device = has_started_a_device()
            directory.write_observed(number, ObservedReport(role, identity, seen))

    seen = Observed(
        dataset="/".join(dict.fromkeys(type(one).__name__ for one in datasets_in(loader.dataset))),
        site=site_of(loader),
        settings=settings_of(loader),
        rank=this_rank(),
        node=node_name(),
        cores=_cores(),
    )
    return Observer(seen, save, SYSTEM_CLOCK)


@functools.cache
def _cores() -> float:
    return usable_cores(ranks_on_node())[0]


@atexit.register
def _save_all() -> None:
    for observer in list(_observers.here().values()):
        observer.save()


torch_internals.intercept_batches(_take)
torch_internals.hook_all_iterators(DataLoader, _make_iterator)
