"""Caches what one of a dataset's own functions returns, for a read that has no pipeline to cut."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from autotune.fast import codec
from autotune.fast.checked_store import CheckedStore, New
from autotune.fast.cut import are_alike, read_one
from autotune.fast.pipelines import helpers_of, standing_in
from autotune.fast.randomness import Draws
from autotune.fast.state import DatasetState
from autotune.fast.store import SampleStore
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.state.trace import Inputs
from autotune.state.values import digest, is_plain


class HelperCache:
    """The read runs as it is. Only its first call of the function `name` is answered."""

    def __init__(self, dataset: object, name: str, store: SampleStore, state: DatasetState) -> None:
        self._dataset, self._store, self._state = dataset, store, state
        self.checked = CheckedStore(store, state.tracer)
        self._sites = [site for site in helpers_of(dataset) if site.name == name]
        self._index: int | None = None
        self.new: list[New] = []
        self.hits = self.checks_due = 0
        self.has_differed = False

    def read(self, indices: Sequence[int]) -> list[object]:
        self.new, self.hits, samples = [], 0, []
        self._thread = threading.get_ident()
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
        is_known = all(
            is_plain(v) or isinstance(v, os.PathLike) for v in (*values, *named.values())
        )
        if index is None or not is_known or self.has_differed or store.is_refused(index):
            return usual(*values, **named)
        stamp = digest(ascii((site, values, named))) // 2
        record = self.checked.get(int(index), stamp)
        if record and (not self._state.is_quick or self._is_outdated()):  # by an earlier read
            return usual(*values, **named)
        if record and not self.checks_due:
            self.hits += 1
            return codec.decode(record)
        if not record and store.is_full:
            return usual(*values, **named)
        draws, inputs, tracer = Draws(self._state.generators), Inputs(), self._state.tracer
        with tracer.opened(), draws.watching(), tracer.tracing(inputs, notes_errors=True):
            result = usual(*values, **named)
        try:
            is_random = draws.happened or inputs.drew
            fresh = None if is_random else b"".join(codec.encode(result, is_in_use=True))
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
        return result
