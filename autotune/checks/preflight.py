"""Before any worker is used: children read the data with and without workers, and compare."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from torch.utils.data import ChainDataset

from autotune.checks import crossing, same_samples, same_stream, stream_shuffle, worker_reads
from autotune.checks.clearance import Clearance
from autotune.checks.dataset_profile import CACHE_GAIN, DatasetProfile, profile_dataset
from autotune.checks.file_writes import without_writes
from autotune.checks.pinned_data import pinned_data
from autotune.checks.worker_reads import SEED, WorkerReads
from autotune.errors import TuneError
from autotune.fast.calls.store import CallStore
from autotune.fast.library_stage import answered_from
from autotune.loaders.describe import length_of, start_method
from autotune.loaders.index_plan import IndexPlan, draw_plan
from autotune.loaders.rebuild import rebuild, settings_of
from autotune.loaders.source import Source
from autotune.measure.child_tasks import Measured
from autotune.process.messages import MessageFile
from autotune.process.supervisor import INTERPRETER_SECONDS, Supervisor
from autotune.schema.records import Failure, Finding, Workload
from autotune.schema.units import format_seconds
from autotune.state.walk import Reads

log = logging.getLogger(__name__)

STREAM_SECONDS = 0.6
CHAIN_PARTS = 3
LEAD_SECONDS = 0.3
HURRIED_SAMPLES, HURRIED_SECONDS = 6, 0.03  # while a training loop waits for its first batch
EMPTY = (
    "The loader is empty: it gives no batch. Check the dataset's path and filters, and that"
    " drop_last does not drop a dataset smaller than one batch."
)


@dataclass
class Check:
    """What one check found."""

    workload: Workload
    clearance: Clearance
    failure: Failure | None = None
    cold: bool = False  # a sample's first read is much slower than its second


def _answered(
    store: CallStore | None, reads: Reads, task: Callable[[MessageFile], Any], messages: MessageFile
) -> Any:
    with answered_from(store, reads):
        return task(messages)


class Preflight:
    """For one rank's loader. `budget` is the time for the whole tuning, and scales each wait."""

    def __init__(self, source: Source, supervisor: Supervisor, budget: float) -> None:
        self.source, self.supervisor, self.budget = source, supervisor, budget
        self.plan: IndexPlan | None = None
        self.profile = DatasetProfile()
        self.workload = Workload(stream=source.stream, drop_last=source.inner.drop_last)
        self.alone: list[WorkerReads] = []  # the stream as one process reads it
        self.stream_reads: WorkerReads | None = None  # of the last check

    def patience(self, workers: int, expected: float = 0.0, scale: float = 1.0) -> float:
        """How long a wait for a batch may be before it counts as a hang."""
        size = scale * self.source.given.size
        reading = 3 * self.profile.first_seconds + 10 * max(
            expected, size * self.profile.cold_seconds
        )
        spawning = workers and start_method(self.source.inner) != "fork"
        starting = INTERPRETER_SECONDS + 2 * workers if spawning else 0.05 * workers
        return min(max(3.0, self.budget / 6), self.budget / 4, 60.0) + reading + starting

    def summary(self, clearance: Clearance | None = None, failure: Failure | None = None) -> Check:
        """Adds what the last children did with the program's connections and pipes."""
        used, given = self.supervisor.used, self.source.given
        if failure is None and used - {"log"}:  # whatever they read then was not the data
            failure = Failure(
                "error", "a read needed a channel of the program's", cause="inherited"
            )
        found = crossing.judge_channels(used, given)
        if failure:
            found = crossing.judge_failure(failure, used, given)
        found.add(clearance or Clearance())
        for finding in found.findings:
            log.debug("%s: %s", finding.code, finding.message)
        return Check(self.workload, found, failure)

    def profile_without_workers(self) -> Check:
        """Draw the sampler's indices, and time a few samples without workers."""
        inner = self.source.inner
        if failure := pinned_data(inner):
            return Check(self.workload, Clearance(), failure)
        if not self.source.stream:
            plan = self.supervisor.run(lambda messages: draw_plan(inner), self.budget)
            if isinstance(plan, Failure):
                return Check(self.workload, Clearance(), plan)
            self.adopt(plan)
        elif inner.batch_size is None:
            self.workload = replace(self.workload, batches=length_of(inner.dataset) or None)
        else:
            self.workload = replace(self.workload, samples=length_of(inner.dataset) or None)
        found = self.supervisor.run(self._profiling(), max(3.0, self.budget / 2))
        if isinstance(found, Failure):
            return self.summary(failure=found)
        return self.summary(self._adopt_profile(found))

    def adopt(self, plan: IndexPlan) -> None:
        if not plan.entries:
            raise TuneError(EMPTY)
        self.plan = plan
        self.workload = replace(
            self.workload,
            samples=plan.samples,
            batches=plan.batches,
            sampler_seconds=plan.first_seconds,
        )

    def check_workers(self, workers: int) -> Check:
        return self._check_stream(workers) if self.source.stream else self._check_samples(workers)

    def check_in_parallel(
        self, probe: Callable[[MessageFile], Measured], store: CallStore | None, leads: bool
    ) -> tuple[Check, Measured | None]:
        """Profile the dataset, compare two workers and run `probe`, in parallel: a slow first read
        is then waited for once. Call `adopt` first. `store` is that of an earlier run. With
        `leads`, the profile has the cores to itself for its first reads, and for their imports."""
        if failure := pinned_data(self.source.inner):
            return self.summary(failure=failure), None
        asked, compare = self._comparison(HURRIED_SAMPLES, workers=2)
        tasks = [self._profiling(HURRIED_SECONDS, in_training=True, store=store)]
        tasks += [partial(_answered, store, self.source.inner, task) for task in (compare, probe)]
        outcomes = self.supervisor.run_together(tasks, self.budget / 6, LEAD_SECONDS * leads)
        if isinstance(outcomes, Failure):
            return self.summary(failure=outcomes), None
        profile, reads, probed = cast(tuple[DatasetProfile, WorkerReads, Measured], outcomes)
        clearance = self._adopt_profile(profile)
        clearance.add(self._judge_samples(reads, asked, in_training=True))
        check = self.summary(clearance)
        # The children's reads were mixed in time, so only memory shows whose cache it is.
        if profile.growth.kept_per_sample:
            check = self._with_cache_state(check, elsewhere=profile.cold_seconds)
        return check, probed

    def _profiling(
        self, phase: float = 0.08, in_training: bool = False, store: CallStore | None = None
    ) -> Callable[[MessageFile], DatasetProfile]:
        inner, slow = self.source.inner, self.budget / 60
        profile = partial(
            profile_dataset,
            loader=inner,
            plan=self.plan,
            slow=slow,
            phase=phase,
            in_training=in_training,
            store=store,
        )
        return without_writes(profile)

    def _adopt_profile(self, profile: DatasetProfile) -> Clearance:
        log.debug("a sample takes %s to read", format_seconds(profile.cold_seconds))
        self.profile, self.workload = profile, replace(self.workload, growth=profile.growth)
        clearance = crossing.judge_profile(profile, self.source.given)
        clearance.add(same_samples.judge_epoch_hook(profile, self.source.given))
        return clearance

    def _comparison(
        self, count: int, workers: int
    ) -> tuple[dict[int, list[int]], Callable[[MessageFile], WorkerReads]]:
        """Which of the plan's first `count` samples each worker will read, and the task for it."""
        assert self.plan
        indices = list(itertools.islice(self.plan.indices(), max(1, count)))
        # All read the same sample first. Then each reads the rest, every other one backwards.
        asked = {w: [0, *range(count)[:: -1 if w % 2 else 1]] for w in range(workers)}
        numbers = [number for turn in zip(*asked.values(), strict=True) for number in turn]
        requests = [[indices[n]] if self.plan.batched else indices[n] for n in numbers]
        read = partial(worker_reads.read_samples, loader=self.source.inner, workers=workers)
        return asked, partial(read, requests=requests)

    def _check_samples(self, workers: int) -> Check:
        count = len(self.profile.digests) if self.profile.warm_seconds is not None else 0
        asked, task = self._comparison(count, workers)
        reads = self.supervisor.run(task, self.patience(workers))
        if isinstance(reads, Failure):
            return self.summary(failure=reads)
        check = self.summary(self._judge_samples(reads, asked))
        # A read by another process tells the system's cache from one inside the dataset.
        # Each worker's quickest is the one sample that it reads twice.
        elsewhere = [s for t in reads.workers.values() for s in sorted(t.seconds[1:])[1:2]]
        return self._with_cache_state(check, min(elsewhere, default=0.0))

    def _judge_samples(
        self, reads: WorkerReads, asked: dict[int, list[int]], in_training: bool = False
    ) -> Clearance:
        self.workload = reads.added_to(self.workload)
        self.profile.effects.written += reads.shared_writes
        has_init = self.source.inner.worker_init_fn is not None
        return same_samples.judge_samples(
            self.profile, reads, asked, self.source.given, has_init, in_training
        )

    def _with_cache_state(self, check: Check, elsewhere: float = 0.0) -> Check:
        """`elsewhere` is how long another process took for a sample that had been read."""
        cold, warm = self.profile.cold_seconds, self.profile.warm_seconds
        if warm is None or not self.profile.second_read_is_cached:
            return check
        message = (
            f"A sample took {format_seconds(cold)} on its first read and {format_seconds(warm)} on"
            f" its second ({1 / cold:,.0f} against {1 / warm:,.0f} samples/s in one process)."
        )
        check.cold = cold >= CACHE_GAIN * elsewhere
        if not check.cold:
            message += (
                " The dataset caches it in the process that read it. These figures are for first"
                " reads: if the cache holds the whole dataset, later epochs are faster with no"
                " workers or persistent ones, since other workers lose it every epoch."
            )
            if self.profile.stays_warm:
                cached = warm + sum(
                    p.seconds for p in self.profile.reads.parts if p.kind == "collate"
                )
                check.workload = self.workload = replace(self.workload, cached_seconds=cached)
        code = "cold-cache" if check.cold else "dataset-cache"
        check.clearance.findings.append(Finding(code, message))
        return check

    def _stream_reading(
        self, workers: int, seed: int, seconds: float
    ) -> Callable[[MessageFile], WorkerReads]:
        read = partial(worker_reads.read_stream, loader=self.source.inner)
        return partial(read, workers=workers, seed=seed, seconds=seconds)

    def read_stream(self, workers: int, seconds: float, seeds: Sequence[int]) -> list[WorkerReads]:
        """Once under each seed, side by side. Empty if any of them fails."""
        tasks = [self._stream_reading(workers, seed, seconds) for seed in seeds]
        found = self.supervisor.run_together(tasks, self.patience(workers))
        return [] if isinstance(found, Failure) else found

    def _read_alone(self, seconds: float) -> list[WorkerReads]:
        """Twice, under different seeds. Empty where the stream cannot be read that way."""
        if not self.alone or not (self.alone[0].ended or self.alone[0].seconds > seconds):
            # A worker_init_fn may be what sets the stream up.
            workers = int(self.source.inner.worker_init_fn is not None)
            tries = self.read_stream(workers, seconds, (SEED, 1))
            self.alone = tries if all(one.digests for one in tries) else []
        return self.alone

    def _later_parts(self) -> list[Preflight]:
        """For the parts of a chain that a look at its start never reaches, one of each class
        first. A worker_init_fn may expect the whole chain."""
        inner = self.source.inner
        if not isinstance(inner.dataset, ChainDataset) or inner.worker_init_fn:
            return []
        later = inner.dataset.datasets[1:] if isinstance(inner.dataset.datasets, list) else []
        kinds = {type(dataset): dataset for dataset in later}
        preflights = []
        for dataset in list({id(d): d for d in (*kinds.values(), *later)}.values())[:CHAIN_PARTS]:
            loader = rebuild(inner, settings_of(inner))
            vars(loader).update(dataset=dataset, drop_last=False)  # only a chain's end is dropped
            preflights.append(Preflight(Source(loader, {}), self.supervisor, self.budget))
        return preflights

    def _judge_its_shuffle(self, workers: int) -> Clearance:
        draw = partial(stream_shuffle.first_draws, loader=self.source.inner)
        tasks = [partial(draw, seat=seat) for seat in stream_shuffle.seats(workers)]
        found = self.supervisor.run_together(tasks, self.patience(workers))
        if isinstance(found, Failure):
            why = f"a look at its shuffle failed ({found.reason})"
            return same_stream.unverified_stream(why, self.source.given, doubt_one=False)
        return stream_shuffle.judge_draws(*found)

    def _check_stream(self, workers: int) -> Check:
        task = self._stream_reading(workers, SEED, min(STREAM_SECONDS, self.budget / 25))
        reads = self.supervisor.run(task, self.patience(workers))
        if isinstance(reads, Failure):
            return self.summary(failure=reads)
        given, inner, self.stream_reads = self.source.given, self.source.inner, reads
        self.workload = reads.added_to(self.workload)
        clearance = same_samples.judge_workers(reads, given)
        clearance.add(same_stream.judge_stream_generators(reads))
        alone = []
        if reads.ended:
            alone = self._read_alone(min(self.budget / 12, 0.5 + 2 * workers * reads.seconds))
            if not alone and not reads.digests:
                raise TuneError(EMPTY)
        elif (same_stream.overlap(reads) or 0) > same_stream.REPEATED:
            alone = self._read_alone(0.1)
        if reads.ended and alone and all(one.ended for one in alone):
            clearance.add(same_stream.judge_whole_stream(alone, reads, workers))
            count = len(alone[0].digests)
            known = {"samples": count} if inner.batch_size else {"batches": count}
            self.workload = replace(self.workload, **known)  # type: ignore[arg-type]
        elif workers > 1:
            finite = reads.ended or length_of(inner.dataset) is not None
            repeats = finite or (bool(alone) and same_stream.same_start(*alone))
            has_init = inner.worker_init_fn is not None
            clearance.add(same_stream.judge_stream_start(reads, repeats, given, has_init))
            clearance.add(same_stream.judge_unfinished_stream(inner.drop_last, given))
        splits = inner.worker_init_fn or any(w.asked_worker_count for w in reads.workers.values())
        if splits and given.num_workers <= 1 < min(workers, clearance.max_workers):
            clearance.add(self._judge_its_shuffle(workers))
        if not reads.ended and workers > 1:
            for part in self._later_parts():
                with suppress(TuneError):  # an empty one
                    check = part.check_workers(workers)
                    clearance.add(check.clearance)
                    if check.failure:
                        why = f"a later part of the chain failed ({check.failure.reason})"
                        clearance.add(same_stream.unverified_stream(why, given, doubt_one=True))
        if 0 < len(reads.workers) < workers:
            self.workload = replace(self.workload, shards=len(reads.workers))
        return self._with_cache_state(self.summary(clearance))
