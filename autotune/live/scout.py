"""Before the first read: children find out whether workers are safe, and what they cost."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from torch.utils.data import DataLoader

from autotune.loaders.plan import Plan
from autotune.loaders.source import Source
from autotune.records import Effort, Failure, Limits, Settings, Trial, Workload
from autotune.search.costs import costs_for
from autotune.search.model import epoch_seconds
from autotune.trials import integrity, tasks
from autotune.trials.child import Task
from autotune.trials.inspector import compare_samples
from autotune.trials.integrity import Clearance
from autotune.trials.supervisor import Supervisor
from autotune.trials.survey import Survey, survey

PATIENCE = 30.0
COMPARED = 6
GLANCE = Effort(min_seconds=0.0, max_seconds=0.1, precision=1.0, steps=3)
CLEAR_GAIN = 1.15  # that workers must promise, since there is no way back from them
FIRST_WORKERS = 6  # at most, until the step has been timed


@dataclass
class Findings:
    workload: Workload
    clearance: Clearance = field(default_factory=Clearance)
    survey: Survey = field(default_factory=Survey)
    probe: Trial | None = None  # of one worker, with no step

    @property
    def inline_seconds(self) -> float:
        """To load a batch without workers."""
        timing = self.probe.timing if self.probe else None
        return sum(p.seconds for p in self.survey.parts) * (
            timing.samples_per_batch if timing else 0
        )


def scout(loader: DataLoader, plan: Plan, workload: Workload, limits: Limits) -> Findings:
    """The three children run side by side, so that a slow first read is waited for once."""
    source, began = Source(loader, {}), time.monotonic()
    settings = source.given.change(num_workers=1, prefetch_factor=1, pin_memory=False)
    setup = tasks.Setup(source, settings.change(persistent_workers=True), workload, plan, 1)
    asked, compare = compare_samples(loader, plan, COMPARED, workers=2)
    jobs: list[Task] = [
        partial(survey, loader=loader, plan=plan, slow=PATIENCE / 10, phase=0.03),
        compare,
        partial(tasks.run_trial, setup, GLANCE, None, None),
    ]
    supervisor = Supervisor(limits, began + 3 * PATIENCE, lambda: None)
    try:
        found, hearing, probed = supervisor.run_together(jobs, PATIENCE)
    finally:
        supervisor.janitor.close()
    probe = Trial(settings, "probe", time.monotonic() - began, "none")
    if isinstance(found, Failure):
        unchanged = Clearance(trusted={source.given.num_workers})
        return Findings(workload, unchanged, probe=replace(probe, failure=found))
    return Findings(
        replace(hearing.added_to(workload), growth=found.growth),
        integrity.judge_samples(found, hearing, asked, source.given),
        found,
        replace(probe, timing=probed[0], footprint=probed[1]),
    )


def first_workers(found: Findings, given: Settings, cores: float) -> int:
    """For a loader with none. The step is not known yet: workers must gain with one as long as
    loading, and not lose with a short one."""
    probe, seen, inline = found.probe, found.survey, found.inline_seconds
    if not (probe and probe.timing):
        return 0
    remembers = seen.growth.kept_per_sample and (seen.warm_seconds or 1) < seen.cold_seconds / 2
    if remembers:  # workers would throw the dataset's own cache away every epoch
        return 0
    costs = costs_for(probe.settings, [probe], found.workload, cores)
    cpu, blocked = (fmean(column) for column in zip(*costs.reads, strict=True))
    # The other children competed with this one, so CPU time says more than the clock.
    costs = replace(costs, inline_read=inline, step=inline, receive=costs.receive_cpu, startups=())
    batches = found.workload.epoch_batches(given.batch_size)
    most = min(
        FIRST_WORKERS, batches or FIRST_WORKERS, round(cores * (1 + blocked / max(cpu, 1e-6)))
    )
    options = [given.change(num_workers=count) for count in range(max(1, most) + 1)]
    alone, *others = epoch_seconds(costs, options, batches, cores)
    hurried, *crowded = epoch_seconds(replace(costs, step=inline / 4), options, batches, cores)
    return max(1, most) if alone > CLEAR_GAIN * min(others) and hurried > min(crowded) else 0
