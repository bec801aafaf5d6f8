"""The shortcuts of one loader, as the training process keeps them from epoch to epoch."""

from __future__ import annotations

import copy
import hashlib
import logging
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader

from autotune.engine.passes import MakeIterator, Passes
from autotune.engine.stages import Stage
from autotune.fast.calls.store import CallStore, lookups
from autotune.fast.calls.store_files import kept_store, private_store, store_of_the_job
from autotune.fast.capacity import cache_capacity
from autotune.fast.library_stage import LibraryStage
from autotune.fast.options import FastOptions
from autotune.fast.reader import Dropped
from autotune.fast.sample_stage import SampleStage
from autotune.fast.state import DatasetState
from autotune.fast.store import Field, SampleStore
from autotune.fast.survey import prepare_kernels, survey
from autotune.loaders import rng
from autotune.loaders.describe import length_of
from autotune.machine.clock import SYSTEM_CLOCK
from autotune.machine.limits import read_limits
from autotune.platform import system
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.process.supervisor import Supervisor
from autotune.schema.records import Limits, Settings, Shortcuts
from autotune.schema.wording import printable
from autotune.state.snapshot import CHECK_SHARE, FREE_SECONDS, objection
from autotune.state.values import are_equal
from search_spaces.knobs import READ_KNOBS

log = logging.getLogger(__name__)

SURVEY_SECONDS = 120.0
STRIKES = 2  # caches in a row that were dropped before they were of use
_JOB = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)
_WHY_DROPPED = {
    Dropped.CHANGED: "the dataset changed in mid-epoch",
    Dropped.DIFFERED: "a cached sample differed from a fresh read",
    Dropped.BY_BATCH: "a sample depends on the others of its batch, as with padding",
    Dropped.BY_READ: "a read changed what other reads use",
    Dropped.BY_WORKER: "worker_init_fn changes what reads use",
}


class FastReads:
    def __init__(
        self, fast_options: FastOptions, limits: Limits | None = None, waits: bool = True
    ) -> None:
        """Unless it `waits`, passes go without the kernels until those are compiled."""
        self._waits, self._passes = waits, Passes(limits.memory if limits else None)
        self.calls: CallStore | None = None
        self._tally: CallStore | None = None  # of this loader's calls
        self._has_prepared = self._has_tried_calls = False
        self.fast_options, self._limits = fast_options, limits
        self.found: Shortcuts | None = None
        self.store: SampleStore | None = None
        self.why_off = ""  # the cache, for good
        self.is_frozen = False  # in a trial, which is given its store
        self._dataset: object = None
        self._state: DatasetState | None = None
        self._stage: SampleStage | None = None  # of this process
        self._generation = self._epochs = self._strikes = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_dataset": None, "_state": None, "_stage": None}

    def adopt(self, dataset: object, found: Shortcuts) -> None:
        """`found` holds for the dataset as it is now."""
        self.found, self._dataset, self._stage = found, dataset, None
        self._state = self._look(dataset, found) if found.cut or found.threads else None

    def _look(self, dataset: object, found: Shortcuts) -> DatasetState:
        return DatasetState(dataset, found, self.fast_options.static_data)

    def survey(self, loader: DataLoader, why_no_samples: str = "") -> Shortcuts:
        limits, deadline = self._limits or read_limits(), SYSTEM_CLOCK.now() + SURVEY_SECONDS
        with (
            rng.keeping_states(rng.global_generators()),
            closing(Supervisor(limits, deadline, SYSTEM_CLOCK)) as supervisor,
        ):
            patience = SURVEY_SECONDS / 4
            return survey(
                loader, supervisor, self.fast_options, patience, why_no_samples, self._waits
            )

    def size_calls_anew(self, fast_options: FastOptions, keeps_them: bool) -> None:
        """For a store that was opened before the survey."""
        self.fast_options = fast_options
        if self.calls and not self.calls.is_kept:
            self.calls.grow_to(self._room_for_calls())
        if not keeps_them:
            self.calls, self._has_tried_calls = None, False

    def begin_epoch(self, loader: DataLoader, settings: Settings) -> None:
        """Before workers copy the dataset."""
        if self.is_frozen:
            return self.note_epoch()
        if settings.fast_transforms and not self._has_prepared:
            self._has_prepared = True
            prepare_kernels(self._waits)
        if settings.call_cache and not self._has_tried_calls:
            self._open_calls()
        if settings.changes_samples:
            self._prepare_samples(loader, settings)
        self.note_epoch()

    def _room_for_calls(self) -> int:
        found = self.found
        is_sized = found and found.calls and found.is_in_memory
        limits = self._limits or read_limits()
        room = found.room if found and is_sized else cache_capacity(limits, None, 0)
        return min(room, self.fast_options.most_bytes or room)

    def _open_calls(self) -> None:
        fast_options, limits = self.fast_options, self._limits or read_limits()
        self._has_tried_calls = True
        try:
            if not system.FORKS:
                raise OSError(0, system.NEEDS_LINUX)
            if fast_options.keep_dir:
                self.calls = kept_store(fast_options.keep_dir, fast_options.keep_limit)
            else:
                job = _key_of(_job()) if limits.ranks > 1 else None
                self.calls = store_of_the_job(self._room_for_calls(), job)
            self._tally = private_store(0, "tally")
        except OSError as error:
            raise_if_from_a_handler()
            log.warning("autotune: the call cache is off: %s", printable(str(error.strerror)))

    def _prepare_samples(self, loader: DataLoader, settings: Settings) -> None:
        is_new = loader.dataset is not self._dataset
        is_stale = is_new and not self._equals_the_last(loader.dataset)
        is_stale |= bool(self.found and self.found.rows not in (0, length_of(loader.dataset)))
        if self._state:
            is_stale = self._drop_if_stale(self._state, is_stale)
        if is_new and not is_stale and self.found:
            self.adopt(loader.dataset, self.found)
        if is_stale and not (self.why_off and not settings.read_threads):
            # With the knobs that are on, so that it does not prefer a cache which is not.
            self.fast_options = self.fast_options._replace(
                knobs=frozenset(k for k in READ_KNOBS if getattr(settings, k)) - {"call_cache"}
            )
            self.adopt(loader.dataset, found := self.survey(loader))
            if settings.sample_cache and not (found.cut or found.can_batch or self.why_off):
                self._turn_off(found.why_no_cache)
        if (
            settings.sample_cache
            and self.found
            and self.found.cut
            and not (self.store or self.why_off)
        ):
            self._open_store(self.found)

    def _equals_the_last(self, dataset: object) -> bool:
        """A script may build its dataset anew for each pass."""
        if not (found := self.found) or self._dataset is None:
            return False
        saved = found.rows * (found.read_cpu + found.read_blocked - found.hit_cpu)
        return are_equal(self._dataset, dataset, max(FREE_SECONDS, CHECK_SHARE * saved))

    def release(self) -> None:
        """Lets go of the dataset, its cache and its workers. A later pass starts over."""
        self._dataset = self._state = self._stage = self.store = None
        self._passes = Passes(self._limits.memory if self._limits else None)

    def frozen(self) -> FastReads:
        """For a trial: with what was found, and with no store or workers yet."""
        twin = copy.copy(self)
        vars(twin).update(
            is_frozen=True,
            calls=None,
            _tally=None,
            _state=self._state,
            _passes=Passes(self._limits.memory if self._limits else None),
        )
        return twin

    def note_epoch(self) -> None:
        self._epochs += 1
        if self.store:
            self.store.add(EPOCH=1)

    def _drop_if_stale(self, state: DatasetState, is_replaced: bool) -> bool:
        changed = [*state.changes(), *["dataset"] * is_replaced]
        changed += self._stage.reader.changed if self._stage and self._stage.reader else []
        store, dropped = self.store, self.store.header[Field.DROPPED] if self.store else 0
        if store and (changed or dropped):
            store.drop(Dropped.CHANGED)  # for other ranks, and for an epoch that is still running
            self.store, self._stage, self._generation = None, None, self._generation + 1
            self._strikes = self._strikes + 1 if self._epochs < 2 else 1
            why = f"{changed[0]} has changed" if changed else _WHY_DROPPED[Dropped(dropped)]
            if self._strikes >= STRIKES:
                self._turn_off(f"{why} again")
            elif not changed and dropped != Dropped.CHANGED:
                self._turn_off(why)
            else:
                log.warning("autotune: the sample cache starts anew: %s", printable(why))
        return bool(changed or dropped)

    def _turn_off(self, why: str) -> None:
        self.why_off = why
        log.warning("autotune: the sample cache is off: %s", printable(why))

    def _open_store(self, found: Shortcuts) -> None:
        key = secrets.token_hex(16)
        if found.ranks > 1 and self._state:
            key = _key_of(
                _job(), found.identity, self._generation, self._state.summaries(anywhere=True)
            )
        room = min(found.room, self.fast_options.most_bytes or found.room)
        try:
            self.store = SampleStore.open(
                key, found.rows, room, self.fast_options.folder, found.ranks
            )
        except OSError as error:
            raise_if_from_a_handler()
            self._turn_off(f"its file cannot be made ({error.strerror})")
        self._epochs = 0

    def make_iterator(
        self, loader: DataLoader, settings: Settings, make: MakeIterator
    ) -> Iterator[Any]:
        """`make` gives torch's own, whose batches then go through the stages of these settings."""
        stages: list[Stage] = []
        calls = self.calls if settings.call_cache else None
        if calls or settings.fast_transforms:
            stages.append(LibraryStage(calls, settings.fast_transforms, calls and self._tally))
        if settings.changes_samples and (stage := self._sample_stage(loader, settings)):
            stages.append(stage)
        return self._passes.open(
            loader, settings, stages, make, bool(self.found and self.found.can_reuse)
        )

    def _sample_stage(self, loader: DataLoader, settings: Settings) -> SampleStage | None:
        found, store = self.found, self.store if settings.sample_cache else None
        if not found or not (store or found.threads or found.can_batch):
            return None
        if loader.dataset is not self._dataset and not self.is_frozen:
            return None  # they are another loader's, which has begun a pass since
        stage = SampleStage(settings, found, store, self.fast_options.static_data)
        if not loader.num_workers:
            stage.state = self._state or self._look(loader.dataset, found)
            if not found.can_batch and (why := self._objection(stage.state, found, loader)):
                if store:
                    self.store = None
                    self._turn_off(f"with no workers, {why}")
                return None
            self._stage = stage
        return stage

    def _objection(self, state: DatasetState, found: Shortcuts, loader: DataLoader) -> str:
        """To a look at the dataset before each batch."""
        saved = found.read_cpu + found.read_blocked - found.hit_cpu
        return objection(state.walk, saved * (loader.batch_size or found.batch_size))

    @property
    def restarts_workers(self) -> bool:
        return self._passes.restarts_workers

    def call_counts(self) -> Counter[str]:
        """Of this loader alone."""
        return Counter(self._tally.header().counts if self.calls and self._tally else {})

    @property
    def answered_seconds(self) -> float:
        """The CPU time that the calls would have taken, by the mean of those that were kept."""
        own = self.call_counts()
        kept = own if own["entries"] or not self.calls else self.calls.header().counts
        return own["hits"] * kept["microseconds"] / max(1, kept["entries"]) / 1e6

    @property
    def hit_share(self) -> float | None:
        """Of the reads of all ranks that share the store, or else of this loader's calls."""
        if self.calls and not self.store:
            counts = self.call_counts()
            return counts["hits"] / lookups(counts) if lookups(counts) else None
        hits, misses = (
            self.store.header[f] if self.store else 0 for f in (Field.HITS, Field.MISSES)
        )
        return hits / (hits + misses) if hits + misses else None


def _job() -> object:
    """Equal on the ranks of one job."""
    variables = [os.environ.get(name) for name in _JOB]
    return variables if any(variables) else os.getppid()


def _key_of(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
