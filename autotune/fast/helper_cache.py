"""Caches what one of a dataset's own functions returns, for a read that has no pipeline to cut."""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from autotune.fast import codec
from autotune.fast.cut import are_alike, read_one
from autotune.fast.pipelines import helpers_of, standing_in
from autotune.fast.randomness import Draws
from autotune.fast.store import Pieces, SampleStore
from autotune.loaders import rng
from autotune.loaders.contents import is_plain


class HelperCache:
    """The read runs as it is. Only its first call of the function `name` is answered."""

    def __init__(self, dataset: object, name: str, store: SampleStore) -> None:
        self._dataset, self._store = dataset, store
        self._sites = [site for site in helpers_of(dataset) if site.name == name]
        self._asked: tuple[int, int] | None = None  # an index and its stamp
        self.new: list[tuple[int, int, Pieces]] = []
        self.hits = self.checks_due = 0
        self.has_differed = False

    def read(
        self, indices: Sequence[int], stamps: Sequence[int], owned: Sequence[rng.Generator]
    ) -> list[object]:
        self.new, self.hits, self._owned, samples = [], 0, owned, []
        self._thread = threading.get_ident()
        with standing_in(self._sites, self._answer):
            for self._asked in zip(indices, stamps, strict=True):
                samples.append(read_one(self._dataset, self._asked[0]))
        return samples

    def _answer(
        self, site: int, usual: Callable[..., Any], values: tuple[Any, ...], named: dict[str, Any]
    ) -> object:
        if threading.get_ident() != self._thread:
            return usual(*values, **named)
        asked, self._asked, store = self._asked, None, self._store
        is_known = all(
            is_plain(v) or isinstance(v, os.PathLike) for v in (*values, *named.values())
        )
        if asked is None or not is_known or self.has_differed or store.is_refused(asked[0]):
            return usual(*values, **named)
        index, stamp = asked[0], asked[1] ^ zlib.crc32(ascii((site, values, named)).encode())
        record = store.get(index, stamp)
        if record and not self.checks_due:
            self.hits += 1
            return codec.decode(record)
        if not record and store.is_full:
            return usual(*values, **named)
        draws = Draws(self._owned)
        with draws.watching():
            result = usual(*values, **named)
        try:
            fresh = None if draws.happened else b"".join(codec.encode(result))
        except Exception:
            fresh = None
        if record:
            self.checks_due -= 1
            self.has_differed = not (fresh and are_alike(record, fresh))
        elif fresh:
            self.new.append((index, stamp, [fresh]))
        else:
            store.refuse(index)
        return result
