"""The ranks of a job, talking through torch.distributed's key-value store.

The store works with every backend and lets a wait time out, which a collective does not.
"""

from __future__ import annotations

import pickle
import socket
import time
from datetime import timedelta
from typing import Any

from autotune.errors import TuneError
from autotune.machine.ranks import launcher_ranks, process_group
from autotune.units import format_seconds


class Team:
    """Of one, outside a process group."""

    def __init__(self, patience: float) -> None:
        dist = process_group()
        self.rank: int = dist.get_rank() if dist else 0
        self.size: int = dist.get_world_size() if dist else 1
        self._patience, self._round = patience, 0
        if self.size > 1:
            root = dist.PrefixStore("autotune", dist.distributed_c10d._get_default_store())
            self._store = dist.PrefixStore(str(self._arrive(root)), root)

    def _arrive(self, store: Any) -> int:
        """Waits for every rank, and returns the number of this call."""
        call = (store.add("arrivals", 1) - 1) // self.size
        deadline = time.monotonic() + self._patience
        while (missing := (call + 1) * self.size - store.add("arrivals", 0)) > 0:
            if time.monotonic() > deadline:
                store.add("arrivals", -1)
                raise TuneError(
                    f"{missing} of {self.size} ranks did not call tune() within"
                    f" {format_seconds(self._patience)}. It is collective: call it on every rank,"
                    " or before init_process_group()."
                )
            time.sleep(0.01)
        return call

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of ranks."""
        if self.size == 1:
            return [value]
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        try:
            self._store.set(keys[self.rank], pickle.dumps(value))
            self._store.wait(keys, timedelta(seconds=self._patience))
            values = [pickle.loads(self._store.get(key)) for key in keys]
            if self._round > 2:  # everyone has read it by now
                self._store.delete_key(f"{self._round - 2}/{self.rank}")
        except RuntimeError as error:
            self._patience = 0.1  # there is no point in waiting for it again
            raise TuneError(f"Another rank stopped answering during tuning: {error}") from None
        return values

    def largest(self, value: float) -> float:
        return max(self.exchange(value))

    def ranks_on_node(self) -> int | None:
        if self.size == 1:
            return None
        hosts = self.exchange(socket.gethostname())
        return launcher_ranks() or hosts.count(hosts[self.rank])

    def part(self) -> None:
        """Rank 0 may host the store, so it leaves last."""
        if self.size > 1:
            self._store.add("left", 1)
            deadline = time.monotonic() + 5
            while not self.rank and self._store.add("left", 0) < self.size:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.01)
