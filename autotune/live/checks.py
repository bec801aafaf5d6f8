"""The preflight of a loader that is in training: run as its first epoch begins, and again whenever
its reads could do something that the last one did not see."""

import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from autotune.checks.clearance import Clearance
from autotune.checks.crossing import judge_profile
from autotune.checks.dataset_profile import DatasetProfile
from autotune.checks.file_writes import StopBeforeWrites, without_writes
from autotune.checks.preflight import Check, Preflight
from autotune.diagnosis.observed import FULL
from autotune.engine.stages import with_stages
from autotune.fast.calls.store import CallStore
from autotune.fast.survey import FAILED, HELD_BACK
from autotune.live.worker_side import STACKING_AS_WITHOUT_WORKERS
from autotune.loaders import rng
from autotune.loaders.index_plan import IndexPlan, epoch_samples
from autotune.loaders.patches import patched
from autotune.loaders.rebuild import settings_of, stock_copy
from autotune.loaders.source import Source
from autotune.loaders.torch_internals import set_worker_context
from autotune.machine.clock import Clock
from autotune.measure.child_tasks import Measured, TrialSetup, run_trial
from autotune.platform import system
from autotune.platform.signal_errors import suppress
from autotune.process.isolation import silence_output
from autotune.process.messages import MessageFile
from autotune.process.open_files import open_files
from autotune.process.stand_ins import inherited_channels
from autotune.process.supervisor import Supervisor
from autotune.schema.records import Effort, Limits, Shortcuts, Trial, Workload
from autotune.state.walk import ReadWalk
from autotune.state.writes import Unloaded

PROBE = Effort(min_seconds=0.0, max_seconds=0.1, precision=1.0, steps=3)


class Verdict(NamedTuple):
    check: Check
    profile: DatasetProfile
    probe: Trial
    shortcuts: Shortcuts | None = None  # if they were surveyed along with it

    @property
    def met_an_error(self) -> bool:
        """As it would if the program had removed a file meanwhile."""
        if failure := self.check.failure:
            return failure.state == "error" and not failure.cause
        return bool(self.shortcuts and self.shortcuts.why_no_cache.startswith(FAILED))

    @property
    def why_no_samples(self) -> str:
        return HELD_BACK * self.check.clearance.doubts_the_reads


class LiveChecks:
    def __init__(self, budget: float, clock: Clock) -> None:
        """`budget` scales the waits for a slow first read."""
        self._budget, self._clock = budget, clock
        self.clearance, self.profile = Clearance(), DatasetProfile()
        self.probe: Trial | None = None  # of one worker, with no step
        self.known_writes: tuple[str, ...] = ()  # paths that reads write
        self.loaded_once: Unloaded = {}
        self._covered: set[object] = set()

    def cover(self, walk: ReadWalk, has_workers: bool) -> bool:
        return self.probe is not None and _circumstances(walk, has_workers) <= self._covered

    def inline_seconds(self, per_sample: float | None = None) -> float:
        """To load a batch without workers, by the profile's single reads. 0 if unknown."""
        timing = self.probe.timing if self.probe else None
        if (
            timing
            and timing.reads
            and self.probe
            and not (per_sample or self.probe.settings.batch_size)
        ):
            # A batch sampler's batches may differ in kind, so whole ones say more.
            return fmean(map(sum, timing.reads))
        per_sample = per_sample or sum(part.seconds for part in self.profile.reads.parts)
        return per_sample * timing.samples_per_batch if timing else 0.0

    @property
    def new_workers_cpu(self) -> float:
        """Of an early batch in the probe's stock worker. 0 if unknown."""
        timing = self.probe.timing if self.probe else None
        return min((cpu for cpu, _ in timing.reads), default=0.0) if timing else 0.0

    def without_lock_waits(self, trial: Trial, cores: float) -> Trial:
        """Where the job fills its cores, a worker that sleeps for longer than the probe's did waits
        for a lock whose holder has no core. More workers would not hide that."""
        timing, alone = trial.timing, self.probe.timing if self.probe else None
        if not (timing and timing.reads and alone and alone.reads and trial.settings.num_workers):
            return trial
        own = fmean(cpu for cpu, _ in timing.reads) + timing.step_cpu + timing.receive_cpu
        if own / timing.period < FULL * cores:
            return trial
        most = 2 * max(blocked for _, blocked in alone.reads)
        reads = tuple((cpu, min(blocked, most)) for cpu, blocked in timing.reads)
        return replace(trial, timing=replace(timing, reads=reads))

    def task(
        self,
        loader: DataLoader,
        plan: Callable[[], IndexPlan],
        walk: ReadWalk,
        workload: Workload,
        limits: Limits,
        store: CallStore | None,
    ) -> Callable[[Callable[[], None]], Verdict]:
        """It changes nothing here, so a fork may run it. It calls its argument as soon as reads are
        known to leave nothing behind that would keep workers out."""
        self._covered |= _circumstances(walk, loader.num_workers > 0)
        return partial(self._run, stock_copy(loader), plan, workload, limits, store, os.getpid())

    def _run(
        self,
        loader: DataLoader,
        draw_plan: Callable[[], IndexPlan],
        workload: Workload,
        limits: Limits,
        store: CallStore | None,
        program: int,
        on_harmless: Callable[[], None],
    ) -> Verdict:
        given, began, plan = settings_of(loader), self._clock.now(), draw_plan()
        as_added_workers = []
        if system.FORKS and not given.num_workers:
            set_worker_context(loader, multiprocessing.get_context("fork"))
            as_added_workers.append(STACKING_AS_WITHOUT_WORKERS)

        is_a_fork = os.getpid() != program

        def look_at(profile: Any) -> None:
            if profile.leaves_no_trace and not judge_profile(profile, given).doubts_the_reads:
                on_harmless()
            if is_a_fork and profile.imported:  # once, for all the children that follow
                silence_output()
                _import(profile.imported)

        source = Source(loader, {})
        one = given.change(num_workers=1, prefetch_factor=1, pin_memory=False)
        setup = TrialSetup(source, one.change(persistent_workers=True), workload, plan, 1)
        with (
            patched(as_added_workers),
            closing(Supervisor(limits, began + self._budget / 2, self._clock)) as supervisor,
        ):
            supervisor.on_note = look_at
            preflight = Preflight(source, supervisor, self._budget)
            preflight.adopt(plan)
            check, probed = preflight.check_in_parallel(
                without_writes(partial(_probe, setup)), store, is_a_fork or not given.num_workers
            )
        probe = Trial(one, "probe", self._clock.now() - began, "none", failure=check.failure)
        if probed:
            probe = replace(probe, timing=probed.timing, footprint=probed.footprint)
        return Verdict(check, preflight.profile, probe)

    def import_for_the_reads(self) -> None:
        """As a read in this process would. Else each added worker pays for it, in every epoch."""
        _import(self.profile.imported)

    def adopt(self, verdict: Verdict) -> None:
        self.clearance, self.profile = verdict.check.clearance, verdict.profile
        self.probe = verdict.probe
        self.loaded_once |= self.profile.loaded_once
        self.known_writes = tuple(
            dict.fromkeys((*self.known_writes, *self.profile.effects.written))
        )


def _import(modules: Iterable[str]) -> None:
    with rng.keeping_states(rng.global_generators()):
        for name in modules:
            with suppress(Exception):  # the read will meet it, or does without
                importlib.import_module(name)


def _probe(setup: TrialSetup, messages: MessageFile) -> Measured:
    loader = setup.source.inner
    loader.worker_init_fn = with_stages(loader.worker_init_fn, StopBeforeWrites(messages))
    is_even = epoch_samples(loader) is not None  # else its batches may differ in kind
    return run_trial(setup, replace(PROBE, steps=2) if is_even else PROBE, None, None, messages)


def _circumstances(walk: ReadWalk, has_workers: bool) -> set[object]:
    """The code that reads run, and what workers would share. Added ones share no connection."""
    channels = inherited_channels().values() if has_workers else ()
    return {
        *walk.code.codes,
        *(file for file in open_files() if file.is_read),
        *(inode for inode, use in channels if use == "connection"),
    }
