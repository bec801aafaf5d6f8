"""The shortcuts of one loader, as the training process keeps them from epoch to epoch."""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader

from autotune.engine.sending import PipeSending
from autotune.engine.stages import staged_here, with_stages
from autotune.fast.reader import Dropped
from autotune.fast.sample_stage import SampleStage
from autotune.fast.state import DatasetState
from autotune.fast.store import Field, SampleStore
from autotune.fast.survey import Wishes, survey
from autotune.loaders import rng
from autotune.loaders.describe import length_of
from autotune.machine.clock import SYSTEM_CLOCK
from autotune.machine.limits import read_limits
from autotune.process.supervisor import Supervisor
from autotune.schema.records import Limits, Settings, Shortcuts
from autotune.schema.wording import printable
from autotune.state.snapshot import objection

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
    Dropped.BY_WORKER: "worker_init_fn changes what reads use",
}


class FastReads:
    def __init__(self, wishes: Wishes, limits: Limits | None = None) -> None:
        self.wishes, self._limits = wishes, limits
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
        return DatasetState(dataset, found, self.wishes.static_data)

    def look_at(self, loader: DataLoader) -> Shortcuts:
        limits, deadline = self._limits or read_limits(), SYSTEM_CLOCK.now() + SURVEY_SECONDS
        with (
            rng.keeping_states(rng.global_generators()),
            closing(Supervisor(limits, deadline, SYSTEM_CLOCK)) as supervisor,
        ):
            found = survey(loader, supervisor, self.wishes, SURVEY_SECONDS / 4)
        self.adopt(loader.dataset, found)
        return found

    def begin_epoch(self, loader: DataLoader, settings: Settings) -> None:
        """Before workers copy the dataset."""
        if self.is_frozen:
            return self.note_epoch()
        is_stale = loader.dataset is not self._dataset
        is_stale |= bool(self.found and self.found.rows not in (0, length_of(loader.dataset)))
        if self._state:
            is_stale = self._drop_if_stale(self._state, is_stale)
        if is_stale and not (self.why_off and not settings.read_threads):
            found = self.look_at(loader)
            if settings.sample_cache and not (found.cut or found.can_batch or self.why_off):
                self._turn_off(found.why_no_cache)
        if (
            settings.sample_cache
            and self.found
            and self.found.cut
            and not (self.store or self.why_off)
        ):
            self._open_store(self.found)
        self.note_epoch()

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
        job = [os.environ.get(name) for name in _JOB]
        key = secrets.token_hex(16)
        if found.ranks > 1 and self._state:
            same = (
                job if any(job) else os.getppid(),
                found.identity,
                self._generation,
                self._state.summaries(anywhere=True),
            )
            key = hashlib.sha256(ascii(same).encode()).hexdigest()[:32]
        room = min(found.room, self.wishes.most_bytes or found.room)
        try:
            self.store = SampleStore.open(key, found.rows, room, self.wishes.folder, found.ranks)
        except OSError as error:
            self._turn_off(f"its file cannot be made ({error.strerror})")
        self._epochs = 0

    def make_iterator(
        self, loader: DataLoader, settings: Settings, usual: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """`usual` makes torch's own, whose reads then go through a `Reader`."""
        found, store = self.found, self.store if settings.sample_cache else None
        if not found or not (store or found.threads or found.can_batch):
            return usual()
        stage = SampleStage(settings, found, store, self.wishes.static_data)
        if not loader.num_workers:
            stage.state = self._state or self._look(loader.dataset, found)
            if not found.can_batch and (why := self._objection(stage.state, found, loader)):
                if store:
                    self.store = None
                    self._turn_off(f"with no workers, {why}")
                return usual()
            self._stage = stage
            return staged_here(usual(), [stage])
        own = loader.worker_init_fn
        vars(loader)["worker_init_fn"] = with_stages(own, stage, PipeSending())
        try:
            return usual()
        finally:
            vars(loader)["worker_init_fn"] = own

    def _objection(self, state: DatasetState, found: Shortcuts, loader: DataLoader) -> str:
        """To a look at the dataset before each batch."""
        saved = found.read_cpu + found.read_blocked - found.hit_cpu
        return objection(state.walk, saved * (loader.batch_size or found.batch_size))

    @property
    def hit_share(self) -> float | None:
        """Of the reads of all ranks that share the store."""
        hits, misses = (
            self.store.header[f] if self.store else 0 for f in (Field.HITS, Field.MISSES)
        )
        return hits / (hits + misses) if hits + misses else None
