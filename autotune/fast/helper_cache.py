"""Caches the results of one function that a read calls, for a read that has no pipeline to cut."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from autotune.fast import codec
from autotune.fast.checked_store import CheckedStore, New
from autotune.fast.cut import are_alike, read_one
from autotune.fast.helper_values import arrays_in, is_held_elsewhere, shares_memory, stamp_of
from autotune.fast.helpers import helpers_of
from autotune.fast.pipelines import Site, standing_in
from autotune.fast.randomness import Draws
from autotune.fast.state import DatasetState
from autotune.fast.store import SampleStore
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.state.trace import Inputs


class HelperCache:
    """The read runs as it is. Only its first call of the function `name` is answered."""

    def __init__(self, dataset: object, name: str, store: SampleStore, state: DatasetState) -> None:
        self._dataset, self._store, self._state = dataset, store, state
        self.checked = CheckedStore(store, state.tracer)
        self._name, self._sites = name, list[Site]()
        self._index: int | None = None
        self.new: list[New] = []
        self.hits = self.checks_due = 0
        self.has_differed = False

    def read(self, indices: Sequence[int]) -> list[object]:
        self.new, self.hits, samples = [], 0, []
        self._thread = threading.get_ident()
        self._own_arrays = cache(partial(arrays_in, [*self._state.walk.buffers.values()]))
        if not self._sites:  # a library may bring a function in at its first use
            self._sites = [one.site for one in helpers_of(self._dataset) if one.name == self._name]
        with standing_in(self._sites, self._answer):
            self._is_outdated = self._state.watch_reads()
            for self._index in indices:
                samples.append(read_one(self._dataset, self._index))
        return samples

    def _answer(
        self, site: int, usual: Callable[..., Any], values: tuple[Any, ...], named: dict[str, Any]
    ) -> object:
        if threading.get_ident() != self._thread:
            return usual(*values, **named)
        index, self._index, store = self._index, None, self._store
        if index is None or self.has_differed or store.is_refused(index):
            return usual(*values, **named)
        arguments = site, values, named
        if (stamp := stamp_of(arguments)) is None:
            return usual(*values, **named)
        record = self.checked.get(int(index), stamp)
        # Other arguments than the first time may be random ones, which would fill the store.
        if not record and store.has_another(int(index), stamp):
            return usual(*values, **named)
        # By an earlier read, or by this one, which may put the value back afterwards.
        if self._is_outdated() if self._state.is_quick else record:
            return usual(*values, **named)
        if record and not self.checks_due:
            self.hits += 1
            return codec.decode(record)
        if not record and store.is_full:
            return usual(*values, **named)
        draws, inputs, tracer = Draws(self._state.generators), Inputs(), self._state.tracer
        with tracer.opened(), draws.watching(), tracer.tracing(inputs, notes_errors=True):
            held = [usual(*values, **named)]
        try:
            is_pure = not (draws.happened or inputs.drew) and stamp_of(arguments) == stamp
            fresh = self._record_of(held, arguments) if is_pure else None
        except Exception:
            raise_if_from_a_handler()
            fresh = None
        if record:
            self.checks_due -= 1
            self.has_differed = not (fresh and are_alike(record, fresh))
        elif fresh:
            self.new.append((int(index), stamp, fresh, inputs))
        else:
            store.refuse(index)
        return held[0]

    def _record_of(self, held: list[object], arguments: object) -> bytes | None:
        """Of the result in `held`, if a copy would be as good."""
        if held[0] is None or is_held_elsewhere(held):
            return None
        if shares_memory(held[0], [*arrays_in(arguments), *self._own_arrays()]):
            return None
        return b"".join(codec.encode(held[0], is_in_use=True))
