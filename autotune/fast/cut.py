"""A read in two parts: the one that repeats, which gives a record, and the rest."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch

from autotune.fast import codec
from autotune.fast.deferred import Deferred, NeedsTheResult, Notes, loading
from autotune.fast.later_uses import may_be_used_again
from autotune.fast.pipelines import Site, part_of, pipelines_of, stages_of, standing_in
from autotune.fast.store import Pieces
from autotune.loaders.batches import exact_digest
from autotune.loaders.describe import name_of
from autotune.loaders.reachable import is_users, reachable

_CONVERTERS = ("tensor", "as_tensor", "from_numpy")  # which do not ask their argument first


def read_one(dataset: Any, index: Any) -> Any:
    """In the way that torch would."""
    if not (many := getattr(dataset, "__getitems__", None)):
        return dataset[index]
    (sample,) = many([index])
    return sample


def _is_users_code(value: object) -> bool:
    return type(value) is FunctionType and is_users(value.__module__)


class _Reading(threading.local):
    notes: Notes | None = None  # None outside the repeatable part, and inside a pipeline's start


class Cut:
    """After `depth` stages of each pipeline. With None, the whole read repeats."""

    def __init__(self, dataset: object, depth: int | None, is_in_place: bool = False) -> None:
        """`is_in_place`: the rest writes to its input, which the read must then leave alone."""
        self.is_in_place = is_in_place
        self._dataset, self._depth, self._reading = dataset, depth or 0, _Reading()
        every = [] if depth is None else pipelines_of(dataset)
        self._sites = [s for s in every if max(1, len(stages_of(s.function))) > self._depth]
        self.rests = [site.function for site in self._sites]
        self._starts = []
        if depth:
            self._starts = [part_of(whole, slice(depth)) for whole in self.rests]
            self.rests = [part_of(whole, slice(depth, None)) for whole in self.rests]
        # Libraries' transforms leave a Pillow image as it is, and its digest costs.
        self._may_draw_on_images = any(map(_is_users_code, reachable(*self.rests)))
        self.first_deferred = ""  # the name of the stage

    @property
    def defers(self) -> bool:
        return bool(self._sites)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Around calls of `start`, which may come from several threads."""
        converters = [Site(torch, name) for name in _CONVERTERS if self._sites]
        with standing_in(self._sites, self._defer), standing_in(converters, self._convert):
            yield

    def _convert(
        self, site: int, usual: Callable[..., Any], values: tuple[Any, ...], named: dict[str, Any]
    ) -> object:
        if values and type(values[0]) is Deferred and (notes := self._reading.notes):
            return notes.defer("torch", _CONVERTERS[site], values, named)
        return usual(*values, **named)

    def start(self, index: int) -> Pieces:
        """Raises NeedsTheResult if this read cannot be cut."""
        if not self._sites:
            return codec.encode(read_one(self._dataset, index))
        self._reading.notes = notes = Notes()
        try:
            sample = read_one(self._dataset, index)
        except (TypeError, AttributeError, RuntimeError, ValueError):
            notes.needs_the_result |= bool(notes)  # a library has met a `Deferred`
            if not notes:
                raise
        finally:
            self._reading.notes = None
        try:
            if notes.needs_the_result or notes.were_arguments_written():
                raise NeedsTheResult
            return codec.encode((list(notes), sample))
        finally:
            notes.clear()  # they refer to each other, and hold the sample

    def _defer(
        self, site: int, usual: Callable[..., Any], values: tuple[Any, ...], named: dict[str, Any]
    ) -> object:
        if (notes := self._reading.notes) is None:
            return usual(*values, **named)
        if self._depth:
            self._reading.notes = None
            try:
                started = self._starts[site](*values, **named)
            finally:
                self._reading.notes = notes
            if values:
                values = tuple(started) if len(values) > 1 else (started,)
            else:
                named = dict(started)
        if not self.first_deferred:
            rest = self.rests[site]
            self.first_deferred = name_of(next(iter(stages_of(rest)), rest))
        if self.is_in_place and may_be_used_again([*values, *named.values()], read_one.__code__):
            notes.needs_the_result = True
        notes.note_arguments((values, named))
        return notes.defer(site, values, named, parts=len(values))

    def finish(self, record: bytes | memoryview) -> object:
        if not self._sites:
            return codec.decode(record)
        loading.rests, loading.may_draw_on_images = self.rests, self._may_draw_on_images
        loading.is_in_place = self.is_in_place
        try:
            return codec.decode(record)[1]
        finally:
            loading.rests = None


def are_alike(one: bytes | memoryview, other: bytes | memoryview) -> bool:
    """Whether two records would give the same sample. Equal objects may pickle differently."""
    if bytes(one) == bytes(other):
        return True
    return exact_digest(codec.decode(one)) == exact_digest(codec.decode(other))
