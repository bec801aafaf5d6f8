"""Workers that serve another pass, where fresh ones would be the same.

The program sees workers that restart, and pays for persistent ones.
"""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from autotune.engine.restarting import Restarting
from autotune.engine.stages import Stage, WorkerStart, with_stages
from autotune.engine.starting_point import SAVED_SECONDS, StartingPoint
from autotune.loaders import torch_internals
from autotune.loaders.patches import attribute_slot, wrap_for_good
from autotune.loaders.rebuild import stock_copy
from autotune.platform import system
from autotune.platform.signal_errors import suppress
from autotune.process.workers import worker_pids
from autotune.state.snapshot import CHECK_SHARE
from autotune.state.values import are_equal

IDLE_SECONDS = 30.0  # after which they end: they hold memory, and the program's pipes
STRIKES = 2  # passes in a row whose workers were of no further use
DESCRIPTORS = 4  # that the program holds for an idle worker
Start = Callable[[DataLoader], Iterator[Any]]


class _Reads:
    def __init__(self, loader: DataLoader) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn


class KeptWorkers:
    """Of one loader."""

    def __init__(self) -> None:
        self._idle: list[_Crew] = []  # at most one
        # The collector would close their queues first, and then wait for workers that hear nothing.
        weakref.finalize(self, _stop_all, self._idle).atexit = False
        self._lock, self._strikes = threading.RLock(), 0
        self._has_given_up = self._were_tried = False  # for the last pass
        self._has_reused = self._has_refused = False  # in any pass
        _keepers.add(self)

    @property
    def are_of_no_use(self) -> bool:
        """By what the passes have shown: a later verdict renews the tries, but not the facts."""
        return self._has_given_up or (self._has_refused and not self._has_reused)

    def open(
        self,
        loader: DataLoader,
        stages: Sequence[Stage],
        start: Start,
        were_tried: bool,
    ) -> Iterator[Any]:
        """`loader` has `stages` in its `worker_init_fn`. `start` starts new workers for a copy."""
        with self._lock:
            crew = self._idle.pop() if self._idle else None
        if were_tried and not self._were_tried:  # its workers may now put back more
            self._strikes = 0
        self._has_given_up, self._were_tried = False, were_tried
        if crew and crew.can_serve(loader, stages):
            self._strikes, self._has_reused = 0, True
            crew.restart(loader)
            return ReusedPass(crew, self._put_back)
        if crew:
            if crew.has_same_settings(loader, stages):
                self._strike()
            crew.stop()
        if (
            self._strikes >= STRIKES
            or not system.can_spare(DESCRIPTORS * loader.num_workers)
            or not (point := StartingPoint(loader, _users_init(loader))).memory
        ):
            self._has_given_up = True
            return start(loader)
        return ReusedPass(_Crew(loader, stages, point, start, were_tried), self._put_back)

    def _strike(self) -> None:
        self._strikes, self._has_refused = self._strikes + 1, True

    def _put_back(self, crew: _Crew) -> None:
        if not crew.is_running():
            return
        if not crew.all_say_yes():  # to whether they have gone back to their start
            self._strike()
            return crew.stop()
        crew.hide()
        _stop_the_idle_as_it_ends(os.getpid())
        with self._lock:
            _stop_all(self._idle)
            self._idle.append(crew)
        crew.timer = threading.Timer(IDLE_SECONDS, _end_if_idle, [weakref.ref(self), id(crew)])
        crew.timer.daemon = True
        with suppress(RuntimeError):  # the interpreter is ending
            crew.timer.start()


_keepers: weakref.WeakSet[KeptWorkers] = weakref.WeakSet()


@atexit.register
def _stop_the_idle() -> None:
    """Python would terminate them, and their sockets would stay in the temporary folder."""
    for kept in list(_keepers):
        with suppress(Exception):
            _stop_all(kept._idle)


@functools.cache
def _stop_the_idle_as_it_ends(pid: int) -> None:
    """A process that multiprocessing has forked runs no `atexit` function, nor does `exec`."""
    multiprocessing.util.Finalize(None, _stop_the_idle, exitpriority=100)
    wrap_for_good([attribute_slot(os, name) for name in ("execv", "execve")], _exec)


def _exec(usual: Callable[..., object], *arguments: object, **named: object) -> object:
    _stop_the_idle()
    return usual(*arguments, **named)


def _end_if_idle(reference: weakref.ref[KeptWorkers], crew: int) -> None:
    if kept := reference():
        with kept._lock:
            if kept._idle and id(kept._idle[0]) == crew:
                _stop_all(kept._idle)


def _stop_all(crews: list[_Crew]) -> None:
    while crews:
        crews.pop().stop()


def _users_init(loader: DataLoader) -> object:
    init = loader.worker_init_fn
    return init.user_init if isinstance(init, WorkerStart) else init


class _Crew:
    """One set of workers."""

    timer: threading.Timer | None = None

    def __init__(
        self,
        loader: DataLoader,
        stages: Sequence[Stage],
        point: StartingPoint,
        start: Start,
        were_tried: bool,
    ) -> None:
        self._point, self._pid = point, os.getpid()
        self._settings = _settings_of(loader, stages)
        self._shared = multiprocessing.RawArray("q", 1 + loader.num_workers)
        self._rewinds = multiprocessing.RawValue("q", 0)
        restarting = Restarting(
            self._shared, self._rewinds, _Reads(loader), _users_init(loader), were_tried
        )
        self.loader = twin = stock_copy(loader)
        init = with_stages(loader.worker_init_fn, restarting)
        vars(twin).update(persistent_workers=True, worker_init_fn=init)
        self.iterator, self._stages = start(twin), stages
        torch_internals.disown_in_forks(self.iterator)

    def __del__(self) -> None:
        if self.timer:
            self.timer.cancel()

    def has_same_settings(self, loader: DataLoader, stages: Sequence[Stage]) -> bool:
        return self._settings == _settings_of(loader, stages)

    def can_serve(self, loader: DataLoader, stages: Sequence[Stage]) -> bool:
        is_there = self.is_running() and self.has_same_settings(loader, stages)
        are_seeded = any(stage.seeds_batches for stage in stages)
        is_same = (
            is_there and self._reads_the_same(loader) and not self._point.has_moved(are_seeded)
        )
        return is_same and self.all_say_yes()  # to whether their first files are as they were

    def _reads_the_same(self, loader: DataLoader) -> bool:
        """A script may build an equal dataset for each pass."""
        pairs = zip(_parts_of(self.loader), _parts_of(loader), strict=True)
        return all(a is b or are_equal(a, b, CHECK_SHARE * SAVED_SECONDS) for a, b in pairs)

    def is_running(self) -> bool:
        """A worker's own `is_alive` stays true once the program has reaped it."""
        is_open = os.getpid() == self._pid and torch_internals.has_workers(self.iterator)
        return is_open and all(map(system.is_running, worker_pids(self.iterator)))

    def hide(self) -> None:
        self._show = torch_internals.hide_workers(self.iterator)

    def all_say_yes(self) -> bool:
        """To the question whose `Turn` it is."""
        self._shared[1:] = [0] * (len(self._shared) - 1)
        with suppress(Exception):
            torch_internals.resume_workers(self.iterator, times=2)
            return all(self._shared[1:])
        return False

    def restart(self, loader: DataLoader) -> None:
        if self.timer:
            self.timer.cancel()
        self._show()
        for stage in self._stages:
            stage.before_restart()
        self._shared[0] = torch_internals.begin_as_a_new_iterator(self.iterator, loader)
        torch_internals.restart_iterator(self.iterator, loader)

    def rewind(self, loader: DataLoader) -> None:
        """They drop what they have queued, and go on as they are."""
        self._rewinds.value += 1
        torch_internals.restart_iterator(self.iterator, loader)

    def stop(self) -> None:
        if os.getpid() == self._pid:
            torch_internals.shut_down_workers(self.iterator)


def _parts_of(loader: DataLoader) -> tuple[object, ...]:
    return loader.dataset, loader.collate_fn, _users_init(loader)


def _settings_of(loader: DataLoader, stages: Sequence[Stage]) -> object:
    knobs = loader.num_workers, loader.prefetch_factor, loader.pin_memory, loader.timeout
    batching = loader.batch_sampler is None, loader.drop_last, loader.in_order
    return knobs, batching, [stage.signature for stage in stages]


class ReusedPass(torch_internals.AroundIterator, torch_internals.Restartable):
    """The iterator of one pass. As it ends or is dropped, its workers are free for the next."""

    def __init__(self, crew: _Crew, put_back: Callable[[_Crew], None]) -> None:
        self.inner, self.first_loader = crew.iterator, crew.loader
        self._crew, self._end = weakref.ref(crew), weakref.finalize(self, put_back, crew)
        self._end.atexit = False

    def restart(self, loader: DataLoader) -> None:
        if crew := self._crew():
            crew.rewind(loader)

    def __next__(self) -> object:
        if not self._end.alive:
            raise StopIteration
        try:
            return next(self.inner)
        except StopIteration:
            ended = torch_internals.as_ended(self.inner)
            self._end()
            self.inner = ended
            raise

    def __len__(self) -> int:
        return len(self.first_loader)
