"""Looks at one rank's data before the trials, through children."""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import ChainDataset

from autotune.errors import TuneError
from autotune.loaders.describe import length_of, start_method
from autotune.loaders.plan import Plan, draw_plan
from autotune.loaders.rebuild import rebuild, settings_of
from autotune.loaders.source import Source
from autotune.records import Failure, Finding, Workload
from autotune.trials import integrity, witness
from autotune.trials.child import Link, Task
from autotune.trials.integrity import Clearance
from autotune.trials.supervisor import INTERPRETER_SECONDS, Supervisor
from autotune.trials.survey import Survey, survey
from autotune.trials.witness import Hearing
from autotune.units import format_seconds

STREAM_SECONDS = 0.6
CHAIN_LINKS = 3
EMPTY = (
    "The loader is empty: it gives no batch. Check the dataset's path and filters, and that"
    " drop_last does not drop a dataset smaller than one batch."
)


@dataclass
class Check:
    """What a rank has learned so far."""

    workload: Workload
    clearance: Clearance
    survey: Survey
    failure: Failure | None = None
    cold: bool = False  # a sample's first read is much slower than its second


class Inspector:
    def __init__(self, source: Source, supervisor: Supervisor, budget: float) -> None:
        self.source, self.supervisor, self.budget = source, supervisor, budget
        self.plan: Plan | None = None
        self.survey = Survey()
        self.workload = Workload(stream=source.stream, drop_last=source.inner.drop_last)
        self._alone: list[Hearing] = []

    def patience(self, workers: int, expected: float = 0.0, scale: float = 1.0) -> float:
        """How long a wait for a batch may be before it counts as a hang."""
        size = scale * self.source.given.size
        reading = 3 * self.survey.first_seconds + 10 * max(
            expected, size * self.survey.cold_seconds
        )
        spawning = workers and start_method(self.source.inner) != "fork"
        starting = INTERPRETER_SECONDS + 2 * workers if spawning else 0.05 * workers
        return min(max(3.0, self.budget / 6), self.budget / 4, 60.0) + reading + starting

    def summary(self, clearance: Clearance | None = None, failure: Failure | None = None) -> Check:
        return Check(self.workload, clearance or Clearance(), self.survey, failure)

    def look(self) -> Check:
        """Draw the plan, and read a few samples without workers."""
        inner = self.source.inner
        if not self.source.stream:
            plan = self.supervisor.run(partial(_draw, inner), self.budget)
            if isinstance(plan, Failure):
                return self.summary(failure=plan)
            self.adopt(plan)
        elif inner.batch_size is None:
            self.workload = replace(self.workload, batches=length_of(inner.dataset) or None)
        else:
            self.workload = replace(self.workload, samples=length_of(inner.dataset) or None)
        task = partial(survey, loader=inner, plan=self.plan, slow=self.budget / 60)
        found = self.supervisor.run(task, max(3.0, self.budget / 2))
        if isinstance(found, Failure):
            return self.summary(failure=found)
        self.survey, self.workload = found, replace(self.workload, growth=found.growth)
        return self.summary(integrity.judge_epoch_hook(found, self.source.given))

    def adopt(self, plan: Plan) -> None:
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

    def _check_samples(self, workers: int) -> Check:
        assert self.plan
        count = len(self.survey.digests) if self.survey.warm_seconds is not None else 0
        asked, task = compare_samples(self.source.inner, self.plan, count, workers)
        hearing = self.supervisor.run(task, self.patience(workers))
        if isinstance(hearing, Failure):
            return self.summary(failure=hearing)
        self.workload = hearing.added_to(self.workload)
        check = self.summary(
            integrity.judge_samples(self.survey, hearing, asked, self.source.given)
        )
        # A read by another process tells the system's cache from one inside the dataset.
        # Each worker's quickest is the one sample that it reads twice.
        elsewhere = [s for t in hearing.workers.values() for s in sorted(t.seconds[1:])[1:2]]
        return self._with_cache_state(check, min(elsewhere, default=0.0))

    def _with_cache_state(self, check: Check, elsewhere: float = 0.0) -> Check:
        cold, warm = self.survey.cold_seconds, self.survey.warm_seconds
        if warm is None or cold < 2 * warm or cold - warm < 2e-4:
            return check
        message = (
            f"A sample took {format_seconds(cold)} on its first read and {format_seconds(warm)} on"
            f" its second ({1 / cold:,.0f} against {1 / warm:,.0f} samples/s in one process)."
        )
        check.cold = cold >= 2 * elsewhere
        if not check.cold:
            message += (
                " The dataset caches it in the process that read it. These figures are for first"
                " reads: if the cache holds the whole dataset, later epochs are faster with no"
                " workers or persistent ones, since other workers lose it every epoch."
            )
            if self.survey.stays_warm:
                cached = warm + sum(p.seconds for p in self.survey.parts if p.kind == "collate")
                check.workload = self.workload = replace(self.workload, cached_seconds=cached)
        code = "cold-cache" if check.cold else "dataset-cache"
        check.clearance.findings.append(Finding(code, message))
        return check

    def _hear(self, workers: int, seed: int, seconds: float) -> Hearing | Failure:
        inner = self.source.inner
        task = partial(
            witness.read_stream, loader=inner, workers=workers, seed=seed, seconds=seconds
        )
        return self.supervisor.run(task, self.patience(workers))

    def _hear_alone(self, seconds: float) -> list[Hearing]:
        """Twice, under different seeds. Empty where the stream cannot be read that way."""
        if not self._alone or not (self._alone[0].ended or self._alone[0].seconds > seconds):
            # A worker_init_fn may be what sets the stream up.
            workers = int(self.source.inner.worker_init_fn is not None)
            heard: list[Any] = [self._hear(workers, seed, seconds) for seed in (witness.SEED, 1)]
            self._alone = heard if all(isinstance(h, Hearing) and h.digests for h in heard) else []
        return self._alone

    def _later_links(self) -> list[Inspector]:
        """For the parts of a chain that a look at its start never reaches, one of each class
        first. A worker_init_fn may expect the whole chain."""
        inner = self.source.inner
        if not isinstance(inner.dataset, ChainDataset) or inner.worker_init_fn:
            return []
        later = inner.dataset.datasets[1:] if isinstance(inner.dataset.datasets, list) else []
        kinds = {type(dataset): dataset for dataset in later}
        inspectors = []
        for dataset in list({id(d): d for d in (*kinds.values(), *later)}.values())[:CHAIN_LINKS]:
            loader = rebuild(inner, settings_of(inner))
            vars(loader).update(dataset=dataset, drop_last=False)  # only a chain's end is dropped
            inspectors.append(Inspector(Source(loader, {}), self.supervisor, self.budget))
        return inspectors

    def _check_stream(self, workers: int) -> Check:
        hearing = self._hear(workers, witness.SEED, min(STREAM_SECONDS, self.budget / 25))
        if isinstance(hearing, Failure):
            return self.summary(failure=hearing)
        given, inner = self.source.given, self.source.inner
        self.workload = hearing.added_to(self.workload)
        clearance = integrity.judge_handles(hearing)
        clearance.add(integrity.judge_stream_generators(hearing))
        alone = []
        if hearing.ended:
            alone = self._hear_alone(min(self.budget / 12, 0.5 + 2 * workers * hearing.seconds))
            if not alone and not hearing.digests:
                raise TuneError(EMPTY)
        elif (integrity.overlap(hearing) or 0) > 0.5:
            alone = self._hear_alone(0.1)
        if hearing.ended and alone and all(one.ended for one in alone):
            clearance.add(integrity.judge_whole_stream(alone, hearing, workers))
            count = len(alone[0].digests)
            known = {"samples": count} if inner.batch_size else {"batches": count}
            self.workload = replace(self.workload, **known)  # type: ignore[arg-type]
        elif workers > 1:
            finite = hearing.ended or length_of(inner.dataset) is not None
            repeats = finite or (bool(alone) and integrity.same_start(*alone))
            has_init = inner.worker_init_fn is not None
            clearance.add(integrity.judge_stream_start(hearing, repeats, given, has_init))
        if not hearing.ended and workers > 1:
            for link in self._later_links():
                with suppress(TuneError):  # an empty one
                    check = link.check_workers(workers)
                    clearance.add(check.clearance)
                    if check.failure:
                        why = f"a later part of the chain failed ({check.failure.reason})"
                        clearance.add(integrity.unverified_stream(why, given, doubt_one=True))
        if 0 < len(hearing.workers) < workers:
            self.workload = replace(self.workload, shards=len(hearing.workers))
        return self._with_cache_state(self.summary(clearance))


def compare_samples(
    loader: Any, plan: Plan, count: int, workers: int
) -> tuple[dict[int, list[int]], Task]:
    """Which of the plan's first `count` samples each worker will read, and the task to do it."""
    indices = list(itertools.islice(plan.indices(), max(1, count)))
    # All read the same sample first. Then each reads the rest, every other one backwards.
    asked = {w: [0, *range(count)[:: -1 if w % 2 else 1]] for w in range(workers)}
    numbers = [number for turn in zip(*asked.values(), strict=True) for number in turn]
    requests = [[indices[n]] if plan.batched else indices[n] for n in numbers]
    return asked, partial(witness.read_samples, loader=loader, workers=workers, requests=requests)


def _draw(loader: Any, link: Link) -> Plan:
    return draw_plan(loader)
