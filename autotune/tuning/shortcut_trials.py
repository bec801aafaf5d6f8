"""For one rank: what its trials of the knobs of `fast` need."""

from __future__ import annotations

import itertools
import math
import secrets
from dataclasses import replace
from functools import partial
from time import perf_counter

from torch.utils.data import DataLoader

from autotune.checks.preflight import Preflight
from autotune.fast.calls.store_files import private_store
from autotune.fast.fast_reads import FastReads
from autotune.fast.loader import NOT_STOCK, give_shortcuts
from autotune.fast.options import FastOptions
from autotune.fast.sample_survey import none_because
from autotune.fast.store import SampleStore
from autotune.fast.survey import survey
from autotune.loaders.index_plan import Entry, IndexPlan
from autotune.loaders.rebuild import keeps_an_iterator, rebuild, stock_copy
from autotune.loaders.torch_internals import has_stock_iterator
from autotune.measure.child_tasks import TrialSetup
from autotune.process.isolation import keep_alive
from autotune.process.messages import MessageFile
from autotune.schema.records import Failure, Settings, Shortcuts

FILL_SECONDS = 2.0  # the trials of later epochs go round the samples that were cached by then
_SCATTER = 2654435761


class ShortcutTrials:
    def __init__(self, preflight: Preflight) -> None:
        self._preflight = preflight
        self.reads: FastReads | None = None  # for the loader that the user gets
        self.may_use_workers = False  # to fill the cache
        self._warm: tuple[FastReads, IndexPlan | None] | Failure | None = None

    def survey(self, fast_options: FastOptions, why_no_samples: str) -> Shortcuts:
        preflight, inner = self._preflight, self._preflight.source.inner
        if not has_stock_iterator(inner):
            why_no_samples = NOT_STOCK
        found = none_because(NOT_STOCK)
        if not keeps_an_iterator(inner):
            found = survey(
                inner, preflight.supervisor, fast_options, preflight.patience(0), why_no_samples
            )
        self.reads = FastReads(fast_options, preflight.supervisor.limits)
        self.reads.adopt(inner.dataset, found)
        return found

    def prepare(self, settings: Settings) -> Failure | None:
        """Fills the cache that all trials of later epochs share."""
        if settings.caches and self._warm is None:
            try:
                self._warm = self._fill(settings)
            except OSError as error:
                self._warm = Failure("error", f"the cache's file cannot be made ({error.strerror})")
        return self._warm if settings.caches and isinstance(self._warm, Failure) else None

    def applied_to(self, setup: TrialSetup) -> TrialSetup:
        if not any(setup.settings.read_knobs):
            return setup
        if setup.settings.caches and isinstance(self._warm, tuple):
            return replace(setup, reads=self._warm[0], plan=self._warm[1])
        return replace(setup, reads=self._frozen(with_store=setup.settings.caches))

    def forget_samples(self) -> None:
        """Each trial from here on starts with an empty cache."""
        self._warm = None

    def _frozen(self, with_store: bool) -> FastReads:
        assert self.reads and self.reads.found
        reads, found = self.reads.frozen(), self.reads.found
        if with_store and found.calls:
            reads.calls = private_store(found.room)
        if with_store and found.cut:
            key, folder = secrets.token_hex(16), reads.fast_options.folder
            reads.store = SampleStore.open(key, found.rows, found.room, folder)
        return reads

    def _fill(self, settings: Settings) -> tuple[FastReads, IndexPlan | None] | Failure:
        preflight, reads = self._preflight, self._frozen(with_store=True)
        plan, found, cores = preflight.plan, reads.found, preflight.supervisor.limits.cores
        assert found
        entries = plan.entries if plan and plan.batched else []
        kept = (
            [
                [i for i in entry if hash(i) * _SCATTER % 2**32 < found.share * 2**32]
                for entry in entries
            ]
            if found.share < 1
            else entries
        )
        workers = max(1, int(cores)) if settings.num_workers or self.may_use_workers else 0
        if not entries:  # a stream is split as its trials will split it
            workers = settings.num_workers
        knobs = {knob: value for knob, value in found.offered.items() if getattr(settings, knob)}
        knobs |= {"read_threads": found.threads, "reuse_workers": False}
        filling = preflight.source.given.change(num_workers=workers, pin_memory=False, **knobs)
        loader = rebuild(stock_copy(preflight.source.inner), filling)
        seconds = min(FILL_SECONDS if entries else math.inf, preflight.budget / 10)
        task = partial(_read, loader, filling, reads, kept, seconds)
        count = preflight.supervisor.run(task, preflight.patience(workers))
        if isinstance(count, Failure):
            return count
        if reads.store:
            reads.store.add(IS_FULL=1)
        if reads.calls and found.share < 1:
            reads.calls.resize(0)
        return reads, replace(plan, entries=entries[:count]) if plan and entries else plan


def _read(
    loader: DataLoader,
    settings: Settings,
    reads: FastReads,
    entries: list[Entry],
    seconds: float,
    messages: MessageFile,
) -> int:
    """Returns how many of the entries are now cached."""
    places = [place for place, entry in enumerate(entries) if entry]
    if entries:
        vars(loader).update(
            batch_sampler=[entries[place] for place in places], collate_fn=len, in_order=True
        )
    give_shortcuts(loader, settings, reads)
    began, batches = perf_counter(), iter(loader)
    keep_alive(batches)
    for place, _ in zip(places or itertools.count(), batches, strict=False):
        messages.expect("batch")
        if perf_counter() - began > seconds:
            return place + 1
    return len(entries)
