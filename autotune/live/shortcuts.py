"""The knobs of `fast` during training.

They are on as soon as the dataset is known to allow them: a trial without the cache would leave
holes in it. The user's own settings run later, once the training can afford that.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from statistics import median
from typing import Any

from torch.utils.data import DataLoader

from autotune.engine.passes import MakeIterator
from autotune.fast.calls.store import CallStore
from autotune.fast.calls.store_files import kept_store
from autotune.fast.fast_reads import FastReads
from autotune.fast.options import fast_options_of, open_knobs, opens_shortcuts
from autotune.fast.store import Field
from autotune.platform import system
from autotune.schema.records import CacheUse, Limits, Settings, Shortcuts, Timing, Workload
from autotune.search.grid import lay_out
from search_spaces import SearchSpace
from search_spaces.knobs import READ_KNOBS, SAMPLE_KNOBS

KEEPS_UP = "once a pass was under way, the loop waited too little for that to pay"
UNSURVEYED = 1 / 4  # of the memory, for a call cache whose worth and neighbours are not yet known
FILLED = 0.5  # of the samples that the cache can hold: from here on an epoch is a later one


class LiveShortcuts:
    def __init__(self, space: SearchSpace) -> None:
        self._space, self._fast_options = space, fast_options_of(space)
        self.are_open = opens_shortcuts(space)
        self.reads: FastReads | None = None
        self.knobs: dict[str, int] = {}  # those that are on
        self.keeps_writes = False  # of the user's own workers, as plain Python would
        self.untuned: FastReads | None = None  # for passes that no search decides
        self.untuned_knobs: tuple[str, ...] = ()
        self.filling_speed: float | None = None  # of such passes, in samples a second

    @cached_property
    def kept_store(self) -> CallStore | None:
        """Why there is none is said as the first pass begins."""
        folder, limit = self._fast_options.keep_dir, self._fast_options.keep_limit
        with suppress(OSError):
            return kept_store(folder, limit) if folder and system.FORKS else None
        return None

    def survey(
        self,
        loader: DataLoader,
        limits: Limits,
        why_no_samples: str = "",
        beside: Timing | None = None,
        is_urgent: bool = True,
    ) -> Shortcuts:
        """`beside` has timed the loop with a full call cache."""
        options, reads = self._fast_options, beside.reads if beside else ()
        if beside and reads:
            options = options._replace(
                hit_cpu=median(cpu for cpu, _ in reads) / beside.samples_per_batch
            )
        why = why_no_samples or KEEPS_UP * (not is_urgent)
        return FastReads(options, limits, waits=False).survey(loader, why)

    def begin_unchecked(self, limits: Limits) -> None:
        """Until `end_unchecked`, passes are untuned ones."""
        modest = self._fast_options._replace(most_bytes=int(UNSURVEYED * limits.memory))
        self.untuned = FastReads(modest, limits, waits=False)

    def end_unchecked(self, is_tuned: bool) -> bool:
        """True if the workers that run are filling a store which is of no further use."""
        assert self.untuned
        keeps_calls = not is_tuned or "call_cache" in self.knobs
        is_wasted = not keeps_calls and self.untuned.call_counts()["new"] > 0
        self.untuned.size_calls_anew(self._fast_options, keeps_calls)
        if is_tuned:
            self.untuned, self.untuned_knobs = None, ()
        return is_wasted

    def adopt(
        self, loader: DataLoader, found: Shortcuts, workload: Workload, limits: Limits
    ) -> Workload:
        """What passes have begun before the survey goes on: their slots, store and workers."""
        self.reads = self.untuned or FastReads(self._fast_options, limits, waits=False)
        self.reads.adopt(loader.dataset, found)
        grid = lay_out(self._space, Settings(), {}, replace(workload, shortcuts=found), limits)
        self.knobs = {knob: value for knob in READ_KNOBS if (value := max(grid.of(knob)))}
        is_filling = self.on(Settings()).caches
        return replace(workload, shortcuts=replace(found, is_filling=is_filling))

    def on(self, settings: Settings) -> Settings:
        """A read that writes on a thread is done again, which only an added worker's copy hides."""
        off = {knob: getattr(Settings, knob) for knob in READ_KNOBS}
        threads = {} if settings.num_workers and not self.keeps_writes else {"read_threads": 0}
        return settings.change(**off | self.knobs | threads)

    def open_untuned(
        self, loader: DataLoader, make: MakeIterator, limits: Limits | None
    ) -> Iterator[Any]:
        """With the knobs that suit any loader, and leave its workers and its draws alone."""
        knobs = open_knobs(self._space) - set(SAMPLE_KNOBS)
        knobs -= set() if loader.num_workers else {"reuse_workers", "shared_slots"}
        if not knobs:
            return make(loader)
        self.untuned = self.untuned or FastReads(self._fast_options, limits, waits=False)
        self.untuned_knobs = tuple(knob for knob in READ_KNOBS if knob in knobs)
        settings = Settings().change(**dict.fromkeys(knobs, True))
        self.untuned.begin_epoch(loader, settings)
        return self.untuned.make_iterator(loader, settings, make)

    @property
    def hit_share(self) -> float | None:
        reads = self.reads or self.untuned
        return reads.hit_share if reads else None

    @property
    def answers_calls(self) -> bool:
        """Whether the untuned passes make calls that the store has, or has room for."""
        counts = self.untuned.call_counts() if self.untuned else Counter[str]()
        return counts["hits"] + counts["new"] > 0 and not counts["full"]

    def is_filling(self, found: Shortcuts | None) -> bool:
        """Whether later epochs will find more in a cache than this one does."""
        if self.untuned_knobs:
            return self.answers_calls and (self.hit_share or 0) < FILLED
        return bool(found and found.is_filling and self.knobs)

    def note_timing(self, timing: Timing | None) -> None:
        is_first = self.filling_speed is None and (self.hit_share or 0) < FILLED
        if timing and is_first and self.answers_calls:
            self.filling_speed = timing.samples_per_second

    @property
    def is_warm(self) -> bool:
        """Whether an earlier run has filled the store."""
        return bool(self.kept_store) and (self.hit_share or 0) > FILLED

    def release(self) -> None:
        for reads in filter(None, (self.reads, self.untuned)):
            reads.release()

    def hand_over_to_untuned_passes(self) -> None:
        """They go on with the call cache, whose room is then not given twice."""
        if self.reads:
            self.reads.release()
            self.untuned = self.reads

    def close(self) -> None:
        self.reads, self.knobs = None, {}

    def begin_epoch(self, loader: DataLoader, keeps_workers: bool) -> None:
        if self.reads and self.knobs and keeps_workers:
            self.reads.note_epoch()
        elif self.reads and self.knobs:
            self.reads.begin_epoch(loader, Settings().change(**self.knobs))

    def phase(self, known: Shortcuts, samples: float | None) -> Shortcuts:
        """`known`, for the epoch that begins."""
        if self.reads and self.reads.calls and known.calls and not known.cut:
            counts, lap = self.reads.call_counts(), min(samples or 1, known.rows or math.inf)
            calls = counts["hits"] + counts["new"] + counts["full"]
            return replace(known, is_filling=calls < FILLED * lap)
        if not (self.reads and known.cut and "sample_cache" in self.knobs):
            return known
        if not (store := self.reads.store):
            del self.knobs["sample_cache"]
            return replace(known, cut="", is_filling=False, why_no_cache=self.reads.why_off)
        enough = FILLED * min(known.rows, (samples or known.rows) * known.ranks)
        return replace(known, is_filling=not store.is_full and store.header[Field.HELD] < enough)

    def if_warm(self, known: Shortcuts | None) -> Shortcuts | None:
        """That shows in the first trial."""
        is_warm = known and known.is_filling and not known.cut and self.is_warm
        return replace(known, is_filling=False) if known and is_warm else known

    def as_stored(self, found: Shortcuts) -> Shortcuts:
        """After as many reads as there are rows. A few could not show that samples share files."""
        counts = self.reads.call_counts() if self.reads else Counter[str]()
        is_all = found.rows and found.ranks == 1 and not (found.cut or self.kept_store)
        if not (is_all and counts["bytes"]) or counts["full"]:
            return found
        stored, read = (counts[name] // found.rows for name in ("bytes", "source_bytes"))
        return replace(found, sample_bytes=stored, source_bytes=read)

    def use(self, found: Shortcuts | None, first_speed: float | None) -> CacheUse | None:
        if not (found and found.is_cached and self.on(Settings()).caches):
            return None
        return CacheUse(
            max(1, found.room), self._space.sample_cache_dir, first_speed, self.hit_share
        )
