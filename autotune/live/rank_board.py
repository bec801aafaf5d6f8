"""Where the ranks of a job leave their results for rank 0, which may be on another node.

It is a few keys of the process group's store. No rank ever waits for another here.
"""

import functools
import os
from contextlib import suppress

from pydantic import TypeAdapter

from autotune.loaders.torch_internals import default_store
from autotune.machine.clock import Clock
from autotune.machine.ranks import process_group
from autotune.schema.records import RankResult

READING_COST = 0.002  # of the time, that rank 0 may spend on reading it


class RankBoard:
    """For one loader, by a name that it has on every rank."""

    def __init__(self, loader: str, ranks: int, clock: Clock) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._keys = [f"autotune/live/{attempt}/{loader}/{rank}" for rank in range(ranks)]
        self._store = default_store()  # kept, since a script ends its group before it exits
        self._clock, self._next_reading = clock, 0.0
        self._results: tuple[RankResult, ...] = ()

    def post(self, result: RankResult) -> None:
        if process_group():  # else the rank that hosts the store may be gone
            with suppress(RuntimeError):  # a lost report must not end the training
                self._store.set(self._keys[result.rank], _records().dump_json(result).decode())

    def results(self, afresh: bool) -> tuple[RankResult, ...]:
        """The latest of each rank that has one."""
        if afresh or self._clock.now() >= self._next_reading:
            parse, began = _records().validate_json, self._clock.now()
            with suppress(RuntimeError):
                posted = (key for key in self._keys if self._store.check([key]))
                self._results = tuple(parse(self._store.get(key)) for key in posted)
            self._next_reading = began + (self._clock.now() - began) / READING_COST
        return self._results


@functools.cache
def _records() -> TypeAdapter[RankResult]:
    return TypeAdapter(RankResult)
