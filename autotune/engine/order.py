"""An epoch's order: what the user's sampler yields, position by position.

The sampler itself is asked exactly when the untuned loader would ask it. A longer queue is filled
from a forecast, made by a fork that runs its copy of the sampler ahead. `confirms` compares them.
"""

from __future__ import annotations

import copy
import itertools
import pickle
import random
import time
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import numpy as np
import torch
from torch.utils import data

from autotune.loaders.batches import digest
from autotune.loaders.index_plan import Entry
from autotune.platform import system
from autotune.platform.signal_errors import suppress
from autotune.process.isolation import silence_output
from autotune.process.quarantine import Quarantine
from autotune.process.quiet_context import QuietContext

END = object()
KEPT_ENTRIES = 4  # that were delivered
FORECAST_PATIENCE = 5.0  # seconds, on top of ten times the sampler's slowest answer
_DRAW_AT_ONCE = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler)


class EpochOrder:
    def __init__(self, sampler: object, entries: Iterator[Entry], lead: int) -> None:
        """`lead` is how many entries the untuned loader keeps queued."""
        self._entries, self._lead = entries, lead
        self._may_run_ahead = not system.FORKS or _is_fixed_by_its_first_entry(sampler)
        self._batcher = sampler if type(sampler) is data.BatchSampler else None
        self._size = self._batcher.batch_size if self._batcher is not None else 0
        self._drawn: dict[int, Entry] = {}
        self._count, self._has_ended, self._slowest = 0, False, 0.0
        self._error: Exception | None = None
        self._forecast: _Forecast | None = None

    def ask(self, position: int) -> None:
        """The loop asks for that batch; -1 as the iterator is made."""
        self._drawn.pop(position - KEPT_ENTRIES - 1, None)
        if self._batcher is not None and self._batcher.batch_size != self._size:
            self._batch_again(self._batcher, position + self._lead)
        self._draw_until(position + 1 + self._lead)

    def _batch_again(self, batcher: data.BatchSampler, first: int) -> None:
        """Unless it drops the last batch, torch's sampler looks at its size for every one."""
        self._size = batcher.batch_size
        if first < self._count and not batcher.drop_last:
            ahead = [self._drawn.pop(position) for position in range(first, self._count)]
            indices = itertools.chain.from_iterable(itertools.chain(ahead, self._entries))
            self._entries = iter(lambda: list(itertools.islice(indices, batcher.batch_size)), [])
            self._count, self._has_ended = first, False

    def _draw_until(self, count: int) -> None:
        while self._count < count and not self._has_ended:
            began = time.perf_counter()
            try:
                self._drawn[self._count] = _own(next(self._entries))
                self._count += 1
            except StopIteration:
                self._has_ended = True
            except Exception as error:  # the sampler's own: due after the batches before it
                self._has_ended, self._error = True, error
            self._slowest = max(self._slowest, time.perf_counter() - began)

    def expected(self, position: int) -> Entry:
        """END past the last."""
        if self._may_run_ahead:
            self._draw_until(position + 1)
        if position < self._count or self._has_ended:
            return self._drawn.get(position, END)
        self._forecast = self._forecast or _Forecast(self._entries, self._count)
        return self._forecast.entry(position, self._count, FORECAST_PATIENCE + 10 * self._slowest)

    def confirms(self, position: int, entry: Entry) -> bool:
        """For a position that the loop has asked for."""
        actual = self._drawn.get(position, END)
        if actual is entry or END is actual or END is entry:
            return actual is entry
        with suppress(Exception):  # arrays have no single truth
            if (actual == entry) is True:
                return True
        return digest(actual) == digest(entry)

    def around(self, position: int) -> list[Entry]:
        """A few entries from there on, else the last that were delivered."""
        ahead = [self.expected(position + step) for step in range(KEPT_ENTRIES)]
        self.drop_forecast()
        return [entry for entry in ahead if entry is not END] or list(self._drawn.values())

    def drop_forecast(self) -> None:
        self._forecast = None

    def finish(self) -> None:
        self.drop_forecast()
        error, self._error = self._error, None
        if error:
            raise error


def _is_fixed_by_its_first_entry(sampler: object) -> bool:
    """Then drawing ahead changes nothing. With a generator, torch's draw once more as they end."""
    while type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) in (range, data.DistributedSampler):
        return True
    return type(sampler) in _DRAW_AT_ONCE and getattr(sampler, "generator", None) is None


def _own(entry: Entry) -> Entry:
    """A sampler may fill the same list again, or yield views of one large tensor."""
    if type(entry) is list:
        holds_tensors = entry and type(entry[0]) is torch.Tensor
        return list(map(_own, entry)) if holds_tensors else entry.copy()
    if type(entry) is torch.Tensor:
        return entry.clone()
    return copy.copy(entry) if type(entry) in (np.ndarray, dict) else entry


class _Forecast:
    """Its process ends when it is dropped."""

    def __init__(self, entries: Iterator[Entry], position: int) -> None:
        self._first = self._next = position
        self._entries: dict[int, Entry] = {}
        self._has_ended = False
        context = QuietContext(Quarantine())
        self._pipe, sender = Pipe(duplex=False)
        arguments = (entries, random.getstate(), sender, self._pipe)
        self._process = context.Process(target=_run_ahead, args=arguments, daemon=True)
        self._process.start()
        sender.close()

    def entry(self, position: int, needed_from: int, patience: float) -> Entry:
        while self._next <= position and not self._has_ended:
            self._has_ended = True
            with suppress(EOFError):
                if self._pipe.poll(patience):
                    self._entries[self._next] = pickle.loads(self._pipe.recv_bytes())
                    self._next, self._has_ended = self._next + 1, False
        while self._first < min(needed_from, self._next):
            del self._entries[self._first]
            self._first += 1
        return self._entries.get(position, END)


def _run_ahead(
    entries: Iterator[Entry], state: tuple[object, ...], sender: Connection, receiver: Connection
) -> None:
    receiver.close()
    random.setstate(state)  # Python seeds it anew in a fork
    torch.set_num_threads(1)
    silence_output()
    with suppress(Exception):  # the sampler itself will raise it
        for entry in entries:
            sender.send_bytes(pickle.dumps(_own(entry)))
