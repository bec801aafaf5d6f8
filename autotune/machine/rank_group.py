"""The ranks of a job, talking through torch.distributed's key-value store.

The store works with every backend and lets a wait time out, which a collective does not.
"""

from __future__ import annotations

import logging
import pickle
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from autotune.errors import TuneError
from autotune.loaders.torch_internals import default_store
from autotune.machine.clock import Clock
from autotune.machine.ranks import launcher_ranks, node_name, process_group
from autotune.schema.units import format_seconds

log = logging.getLogger(__name__)

Value = TypeVar("Value")
POLL_SECONDS = 0.01
LEAVING_SECONDS = 5.0


class RankGroup:
    """The ranks that tune together. Outside a process group, there is one."""

    def __init__(self, patience: float, clock: Clock) -> None:
        self.rank = dist.get_rank() if process_group() else 0
        self.size = dist.get_world_size() if process_group() else 1
        self._patience, self._clock, self._round = patience, clock, 0
        if self.size > 1:
            root = dist.PrefixStore("autotune", default_store())
            self._store = dist.PrefixStore(str(self._arrive(root)), root)
            log.debug("rank %d: all %d ranks have called tune()", self.rank, self.size)

    def _arrive(self, store: dist.Store) -> int:
        """Waits for every rank, and returns the number of this call."""
        call = (store.add("arrivals", 1) - 1) // self.size
        deadline = self._clock.now() + self._patience
        while (missing := (call + 1) * self.size - store.add("arrivals", 0)) > 0:
            if self._clock.now() > deadline:
                store.add("arrivals", -1)
                raise TuneError(
                    f"{missing} of {self.size} ranks did not call tune() within"
                    f" {format_seconds(self._patience)}. It is collective: call it on every rank,"
                    " or before init_process_group()."
                )
            self._clock.sleep(POLL_SECONDS)
        return call

    def exchange(self, value: Value) -> list[Value]:
        """Every rank's value, in the order of ranks."""
        if self.size == 1:
            return [value]
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        try:
            self._store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
            self._store.wait(keys, timedelta(seconds=self._patience))
            values = [pickle.loads(self._store.get(key)) for key in keys]
            if self._round > 2:  # everyone has read it by now
                self._store.delete_key(f"{self._round - 2}/{self.rank}")
        except RuntimeError as error:
            self._patience = 0.1  # there is no point in waiting for it again
            raise TuneError(f"Another rank stopped answering during tuning: {error}") from None
        return values

    def first(self, value: Value | None) -> Value | None:
        """Of the lowest rank that has one."""
        return next(filter(None, self.exchange(value)), None)

    def largest(self, value: float) -> float:
        return max(self.exchange(value))

    def ranks_on_node(self) -> int | None:
        """None outside a process group."""
        if self.size == 1:
            return None
        nodes = self.exchange(node_name())
        return launcher_ranks() or nodes.count(nodes[self.rank])

    def leave(self) -> None:
        """Rank 0 may host the store, so it leaves last."""
        if self.size > 1:
            self._store.add("left", 1)
            deadline = self._clock.now() + LEAVING_SECONDS
            while not self.rank and self._store.add("left", 0) < self.size:
                if self._clock.now() > deadline:
                    return
                self._clock.sleep(POLL_SECONDS)
